"""A vector of counts in memory or in a memory map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vebpm_py._common.arrays import Column, Derived, Floats, floats, part
from vebpm_py._common.workers import CHUNK, Workers, chunks
from vebpm_py._data.checks import LENIENT, Policy
from vebpm_py._data.design import Design
from vebpm_py._data.rows import NO_DESIGN, Rows, clean, clean_rows

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Counts:
    """A checked copy of a vector, so that what the caller does to it later changes nothing."""

    x: Column
    log_s: Column
    weight: Column
    workers: Workers
    design: Floats = field(default_factory=lambda: NO_DESIGN)

    @property
    def size(self) -> int:
        return self.x.size

    def rows(self, key: Any) -> Rows:
        design = floats(self.design[key]) if self.design.size else NO_DESIGN
        return Rows(floats(self.x[key]), part(self.log_s, key), part(self.weight, key), design)

    def with_design(self, design: Design) -> "Counts":
        """Attach covariates, omitting the rows where any is missing."""
        if design.incomplete is None:
            return replace(self, design=design.values)
        x = np.where(design.incomplete, 0, self.x[:])
        log_s = np.where(design.incomplete, -np.inf, self.log_s[:])
        return replace(self, x=x, log_s=log_s, design=design.values)

    def reduce(
        self,
        task: Callable[[Rows], T],
        merge: Callable[[Sequence[T]], T],
        only: Sequence[bool] | None = None,
    ) -> T:
        """Run the task on each chunk, or on those marked in `only`, and merge results in order."""
        # Rows with covariates cost more and never compress, so their tasks are shorter.
        pieces = chunks(self.size, CHUNK // 4 if self.design.size else CHUNK)
        pieces = pieces if only is None else list(compress(pieces, only))
        return merge(self.workers.map(lambda piece: task(self.rows(piece)), pieces))


@dataclass(frozen=True, eq=False)
class MappedCounts(Counts):
    """A vector that stays in its file, and is checked as it is read."""

    raw: tuple[NDArray[Any], ...] = ()
    policy: Policy = LENIENT

    def rows(self, key: Any) -> Rows:
        x, s, weights = self.raw
        start = key.start or 0 if isinstance(key, slice) else 0
        return clean_rows(x[key], part(s, key), part(weights, key), self.policy, start)


def mapped(
    x: NDArray[Any], s: NDArray[Any], weights: NDArray[Any], policy: Policy, workers: Workers
) -> MappedCounts:
    """Wrap a memory map without copying it."""
    raw = x, *(values if _is_mapped(values) else values.copy() for values in (s, weights))
    x_column, log_s, weight = (Derived(x.size, partial(_read, raw, k)) for k in range(3))
    return MappedCounts(x_column, log_s, weight, workers, raw=raw, policy=policy)


def _is_mapped(values: Any) -> bool:
    return values is not None and (
        isinstance(values, np.memmap) or _is_mapped(getattr(values, "base", None))
    )


def _read(raw: tuple[NDArray[Any], ...], which: int, key: Any) -> Floats:
    rows = [np.asarray(np.broadcast_to(values, raw[0].shape)[key]) for values in raw]
    return clean(rows[0], rows[1], rows[2], LENIENT)[which]


def snapshot(
    x: NDArray[Any], s: NDArray[Any], weights: NDArray[Any], policy: Policy, workers: Workers
) -> Counts:
    """Check and copy a vector. `s` and `weights` hold one value, or one for each count."""
    pieces = chunks(x.size)
    stored_x = np.empty(x.size, _storage(x, policy, workers))
    # With one s, the pages of this array are touched only if some row is omitted.
    log_s = np.empty(x.size if s.size > 1 or policy.omits else 1)
    weight = np.empty(weights.size)

    def copy(piece: slice) -> Floats:
        target = log_s[piece] if s.size > 1 else None
        counts, logs, row_weights = clean(
            x[piece], part(s, piece), part(weights, piece), policy, _from(piece.start), target
        )
        np.copyto(stored_x[piece], counts, casting="unsafe")
        weight[piece if weight.size > 1 else slice(1)] = row_weights
        return logs

    logs = workers.map(copy, pieces)
    if s.size == 1 and all(piece.size == 1 and piece[0] == logs[0][0] for piece in logs):
        log_s = logs[0]
    elif s.size == 1:
        for piece, values in zip(pieces, logs, strict=True):
            log_s[piece] = values
    return Counts(stored_x, log_s, weight, workers)


def _from(start: int) -> Callable[[int], tuple[int]]:
    return lambda at: (start + at,)


def _storage(x: NDArray[Any], policy: Policy, workers: Workers) -> np.dtype[Any]:
    """Return the narrowest type for the copy. An unsigned type also marks the counts as whole."""
    if x.size < 4096 or (x.dtype.kind == "f" and policy.allow_fractional):
        return np.dtype(np.float64)
    largest = np.fmax.reduce if policy.omits else np.max
    top = float(largest(workers.map(lambda piece: largest(x[piece]), chunks(x.size, 4 * CHUNK))))
    return np.min_scalar_type(int(top)) if 0 <= top < 2**32 else np.dtype(np.float64)
