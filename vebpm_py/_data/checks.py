"""Turning arguments into arrays of numbers, and refusing values that the model cannot take."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vebpm_py._common.arrays import Floats, Numbers, floats
from vebpm_py._data.errors import BadValueError, Fault, Locate, refuse_first
from vebpm_py._kernels.elementary import all_whole

MAX_COUNT = 2**53
MAX_VAR = 1e6
MAX_MEAN = 1e4

NO_ROWS_LEFT = "no row is left to fit: each is missing, or has a weight or an s of 0"


@dataclass(frozen=True)
class Policy:
    """What to do with missing and with fractional counts."""

    nan_policy: str = "raise"
    allow_fractional: bool = False

    def __post_init__(self) -> None:
        if self.nan_policy not in ("raise", "omit"):
            raise ValueError(f'nan_policy must be "raise" or "omit", got {self.nan_policy!r}')

    @property
    def omits(self) -> bool:
        return self.nan_policy == "omit"


LENIENT = Policy("omit", allow_fractional=True)
"""For values that have passed a stricter policy once."""


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class of an optional library, without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def is_sparse(value: object) -> bool:
    return any(is_instance(value, "scipy.sparse", name) for name in ("sparray", "spmatrix"))


def as_numbers(name: str, value: Numbers) -> NDArray[Any]:
    """Return an array of real numbers, with NaN for what is missing or masked. It may be a view."""
    if is_instance(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, as_numbers(name, value.data))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array of numbers") from error
    if array.dtype.kind in "OUS":
        return _from_objects(name, np.asarray(value, dtype=object))
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _from_objects(name: str, objects: NDArray[Any]) -> Floats:
    out = np.empty(objects.shape)
    for position, item in np.ndenumerate(objects):
        if item is None or is_instance(item, "pandas.api.typing", "NAType"):
            out[position] = np.nan
        elif hasattr(item, "__float__") and not isinstance(item, str | bytes):
            out[position] = item
        else:
            kind = "text" if isinstance(item, str | bytes) else f"of type {type(item).__name__}"
            raise BadValueError(name, position, item, f"is {kind}, not a number")
    return out


def missing_fault(values: NDArray[Any], policy: Policy) -> Fault:
    advice = 'pass nan_policy="omit" to leave such rows out'
    return Fault(np.isnan(values) & (not policy.omits), "is missing", "nan_policy", advice)


def check_counts(x: NDArray[Any], policy: Policy, locate: Locate | None = None) -> bool:
    """Refuse bad counts, and return whether any is missing."""
    if not x.size:
        return False
    may_be_fractional = x.dtype.kind == "f" and not policy.allow_fractional
    in_range = 0 <= x.min().item() <= x.max().item() <= MAX_COUNT
    if in_range and (not may_be_fractional or all_whole(floats(x).reshape(-1))):
        return False
    wide = x if x.dtype.kind in "iu" and x.itemsize == 8 else x.astype(np.float64)
    faults = [
        Fault((wide < 0) | (wide > MAX_COUNT), "is not a count from 0 to the limit of 2^53"),
        missing_fault(wide, policy),
    ]
    if may_be_fractional:
        reason = "is not a whole number: raw counts are expected"
        advice = "pass allow_fractional=True to accept fractions"
        faults.append(Fault(np.floor(wide) < wide, reason, "allow_fractional", advice))
    refuse_first("x", x, *faults, locate=locate)
    return True


def check_amounts(name: str, values: Floats, policy: Policy, locate: Locate | None = None) -> bool:
    """Refuse bad exposures or weights, and return whether any is 0 or missing."""
    if not values.size or 0 < values.min() <= values.max() < np.inf:
        return False
    hint = ": s multiplies the rate and is not its log" if name == "s" else ""
    faults = Fault(values < 0, f"is negative{hint}"), Fault(np.isinf(values), "is not finite")
    refuse_first(name, values, *faults, missing_fault(values, policy), locate=locate)
    return True


def check_exposed(x: NDArray[Any], s: Floats, locate: Locate | None = None) -> None:
    """Refuse a count without any exposure."""
    x, s = np.broadcast_arrays(x, s)
    reason = "but the count there is above 0, which is impossible without exposure"
    refuse_first("s", s, Fault((s == 0) & (x > 0), reason), locate=locate)


def prior_values(name: str, value: Numbers) -> Floats:
    """Return a checked copy of a prior's `mean` or `var`. A mean of -inf stands for a rate of 0."""
    values = np.array(as_numbers(name, value), dtype=np.float64)
    if name == "var":
        inside, span = (values >= 0) & (values <= MAX_VAR), f"0 to the limit of {MAX_VAR:g}"
    else:
        inside = (abs(values) <= MAX_MEAN) | (values == -np.inf)
        span = f"{-MAX_MEAN:g} to {MAX_MEAN:g}; it is the log of a rate"
    refuse_first(name, values, Fault(~inside, f"is not a number from {span}"))
    return values


def probabilities(name: str, value: Numbers) -> Floats:
    """Return checked probabilities."""
    values = as_numbers(name, value).astype(np.float64)
    refuse_first(name, values, Fault(~((values >= 0) & (values <= 1)), "is not between 0 and 1"))
    return values


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95; got {level!r}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def check_length(name: str, length: int, rows: int) -> None:
    if length != rows:
        raise ValueError(f"{name} has {length} rows but x has {rows}")


def per_row(name: str, value: Numbers, rows: int) -> Any:
    """Return one number for all rows, or one for each. Dask arrays stay lazy."""
    if value is None:
        return floats(1)
    array = value if is_dask(value) else as_numbers(name, value)
    if array.ndim == 0:
        return floats(array)
    if array.ndim == 2 and array.shape[1] == 1:  # As the row sums of a sparse matrix come.
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value per row of x, but has shape {array.shape}")
    check_length(name, array.shape[0], rows)
    return array


def check_indexes(**arguments: object) -> None:
    """Refuse pandas objects whose rows carry different labels, as rows are matched by position."""
    indexed: list[tuple[str, Any]] = [
        (name, value.index)  # type: ignore[attr-defined]
        for name, value in arguments.items()
        if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
    ]
    for name, index in indexed[1:]:
        first_name, first = indexed[0]
        if len(index) == len(first) and not index.equals(first):
            pairs = enumerate(zip(first, index, strict=True))
            for at, (expected, label) in pairs:
                if label != expected:
                    raise ValueError(
                        f"the indexes of {first_name} and {name} differ, first at position {at}: "
                        f"{expected!r} against {label!r}; align them, or pass plain arrays"
                    )
