"""Censoring and zero-truncation, as extra rows that each add a weighted log P(X >= x)."""

from dataclasses import dataclass, replace

import numpy as np

from vebpm_py._common.arrays import Booleans, Numbers
from vebpm_py._data.checks import MAX_VAR, as_numbers, check_length
from vebpm_py._data.errors import Fault, refuse_first
from vebpm_py._data.rows import Rows
from vebpm_py._data.vector import Counts
from vebpm_py._kernels.compress import LARGE_COUNT


@dataclass(frozen=True, eq=False)
class Tails:
    """How a vector was observed, and the rows that account for it."""

    zero_truncated: bool = False
    censored: Booleans | None = None
    rows: tuple[Rows, ...] = ()
    runaway: float = 0.0
    """The infinite mean at which the likelihood is greatest, or 0 if there is none."""

    @property
    def var_limit(self) -> float:
        """A truncated likelihood is a ratio of tiny probabilities, and loses its digits sooner."""
        return 1e3 if self.zero_truncated else MAX_VAR


NO_TAILS = Tails()


def read_tails(counts: Counts, zero_truncated: bool, censored: Numbers) -> tuple[Counts, Tails]:
    """Return the counts with no weight on censored rows, and the tails."""
    rows = counts.rows(slice(None))
    counted, tails = rows.counted, []
    flags = np.zeros(len(rows), bool) if censored is None else _flags(censored, len(rows))
    if zero_truncated:
        reason = "cannot have been observed in zero_truncated counts"
        refuse_first(
            "x", rows.x.astype(np.int64), Fault((rows.x == 0) & counted, reason, "zero_truncated")
        )
        # Dividing by P(X >= 1) is censoring at 1 with the opposite weight.
        tails.append(replace(rows, x=np.ones(len(rows)), weight=-rows.weight)[counted])
    at_least = flags & counted & (rows.x > 0)
    if at_least.any():
        tails.append(rows[at_least])

    seen = counted & ~flags
    runaway = 0.0
    if not seen.any():
        runaway = np.inf
    elif zero_truncated and rows.x[counted].max() <= 1:
        runaway = -np.inf
    observed = replace(counts, weight=rows.weight * ~flags) if flags.any() else counts
    compressed = tuple(_compressed(tail) for tail in tails if len(tail))
    return observed, Tails(zero_truncated, flags if flags.any() else None, compressed, runaway)


def _compressed(tail: Rows) -> Rows:
    # P(X >= x) steps up over 1 / sqrt(x) in log s; large counts are not compressed at all.
    return tail if tail.design.size else tail.compressed(min(tail.x.max(), LARGE_COUNT) ** -0.5)


def _flags(censored: Numbers, size: int) -> Booleans:
    values = as_numbers("censored", censored)
    if values.ndim != 1:
        raise ValueError(
            f"censored must hold True or False for each row, but has shape {values.shape}"
        )
    check_length("censored", values.size, size)
    refuse_first(
        "censored", values, Fault((values != 0) & (values != 1), "is neither True nor False")
    )
    return values.astype(bool)
