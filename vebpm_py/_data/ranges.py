"""Ranges of counts, and zero-truncation, as rows that each add log P(x <= X <= upper)."""

from dataclasses import dataclass, replace

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers, part
from vebpm_py._data.checks import (
    MAX_COUNT,
    Policy,
    as_numbers,
    check_length,
    fractional_fault,
    missing_fault,
)
from vebpm_py._data.errors import Fault, refuse_first
from vebpm_py._data.rows import Rows, concatenate


@dataclass(frozen=True, eq=False)
class Ranges:
    """How one column was observed, and the rows that account for it."""

    zero_truncated: bool
    upper: Floats | None
    """Each observation's upper end, if any is above its x."""
    weight: Floats
    """Each observation's own weight. Among the plain counts, one with a range has none."""
    parts: list[tuple[Rows, Floats]]
    """Rows with their upper ends. Those of a truncation come first, and have negative weights."""


def read_upper(x: Floats, upper: Numbers, censored: Numbers, policy: Policy) -> Floats | None:
    """Return each count's upper end from either argument, with NaN where it is missing."""
    if upper is not None:
        upper = _vector("upper", upper, x.size).astype(np.float64)
        faults = (
            Fault(upper < x, "is below the count, which is the lower end of its range"),
            Fault((upper > MAX_COUNT) & (upper < np.inf), "is over the limit of 2^53, but not inf"),
            fractional_fault(upper, policy),
        )
        refuse_first("upper", upper, *faults, missing_fault(upper, policy))
    if censored is not None:
        flags = _vector("censored", censored, x.size)
        upper = np.where(flags == 0, x if upper is None else upper, np.inf)
        if flags.dtype != bool:
            neither = Fault(
                (flags != 0) & (flags != 1) & (flags == flags), "is neither True nor False"
            )
            refuse_first("censored", flags, neither, missing_fault(flags, policy))
            upper[np.isnan(flags)] = np.nan
    return upper  # type: ignore[no-any-return]


def read_ranges(rows: Rows, upper: Floats | None, zero_truncated: bool) -> Ranges:
    """Split off the rows of a column that are not plain counts."""
    counted, parts = rows.counted, []
    if zero_truncated:
        reason, advice = "cannot have been observed", "drop the row, or drop zero_truncated=True"
        if (zeros := (rows.x == 0) & counted).any():
            refuse_first("x", rows.x.astype(int), Fault(zeros, reason, "zero_truncated", advice))
        # Dividing by P(X >= 1) is a range from 1 up, with the opposite weight.
        seen = replace(rows, x=np.ones(len(rows)), weight=-rows.weight)
        parts.append(_compressed(seen[counted] if len(rows.design) else seen, np.array([np.inf])))
    if upper is not None:
        # "0 or more" says nothing.
        places = np.flatnonzero((upper > rows.x) & counted & ((rows.x > 0) | (upper < np.inf)))
        if places.size:
            places = places[np.argsort(upper[places], kind="stable")]
            parts.append(_compressed(rows[places], upper[places]))
    return Ranges(zero_truncated, upper, rows.weight, parts)


def _compressed(rows: Rows, upper: Floats) -> tuple[Rows, Floats]:
    """Compress each run of rows with one upper end."""
    if len(rows.design):
        return concatenate([rows]), np.broadcast_to(upper, len(rows))
    firsts = np.flatnonzero(np.append(True, upper[1:] > upper[:-1]))
    # The probability steps over 1 / sqrt(x) in log s.
    top = max(rows.x.max(), upper.max(where=upper < np.inf, initial=1))
    rows = replace(rows, edges=np.append(firsts, len(rows))).compressed(top**-0.5)
    return replace(rows, edges=None), part(upper, firsts).repeat(np.diff(rows.bounds))


def _vector(name: str, value: Numbers, size: int) -> Numbers:
    values = as_numbers(name, value)
    if values.ndim != 1:
        raise ValueError(f"{name} must have one value per row of x, but has shape {values.shape}")
    check_length(name, values.size, size)
    return values
