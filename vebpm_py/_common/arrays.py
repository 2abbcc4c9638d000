"""Array types that every layer shares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]
Booleans: TypeAlias = NDArray[np.bool_]
Numbers: TypeAlias = Any
"""A number, or a sequence or array of numbers from NumPy, pandas, polars, SciPy or Dask."""
Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None


@dataclass(frozen=True, eq=False)
class Derived:
    """A vector that is computed for the rows that are indexed, and never stored."""

    size: int
    compute: Callable[[Any], Floats]

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    def __getitem__(self, key: Any) -> Floats:
        return self.compute(key)


Column: TypeAlias = NDArray[Any] | Derived


def floats(values: Any) -> Floats:
    """Return a contiguous float64 array of at least one dimension, as kernels need."""
    return np.ascontiguousarray(values, dtype=np.float64)


def frozen(values: NDArray[Any]) -> Any:
    """Return an array as read-only, or as a scalar if it has no dimensions."""
    values = np.asarray(values)
    values.flags.writeable = False
    return values if values.ndim else values[()]


def part(values: Column, rows: Any) -> Floats:
    """Return some rows of a vector, in which a single value stands for all rows."""
    return floats(values if values.size == 1 and isinstance(values, np.ndarray) else values[rows])


def add_up(places: Integers, values: Floats, size: int = 0) -> Floats:
    """Return the sum of the values at each of so many places."""
    return floats(np.bincount(places, values, size))


def end_to_end(sizes: Iterable[int], first: int = 0) -> list[slice]:
    """Return where parts of these sizes stand, when each follows the last."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=first))]
