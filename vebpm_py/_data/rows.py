"""Weighted rows, the form in which every kind of input reaches the ascent."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vebpm_py._common.arrays import Booleans, Floats, Integers, floats, part
from vebpm_py._data.checks import Policy, check_amounts, check_counts, check_exposed
from vebpm_py._data.errors import Locate
from vebpm_py._kernels.compress import LARGE_COUNT, compress_columns
from vebpm_py._kernels.elementary import logarithm

NO_DESIGN = np.empty((0, 0))

_JITTER = np.random.default_rng(0).random(4099)


@dataclass(frozen=True, eq=False)
class Rows:
    """Counts with their log exposures, weights and covariates.

    One `log_s` or `weight` stands for all rows. A row whose `log_s` is -inf adds nothing.
    """

    x: Floats
    log_s: Floats
    weight: Floats
    design: Floats = field(default_factory=lambda: NO_DESIGN)

    def __len__(self) -> int:
        return self.x.size

    def __getitem__(self, key: Any) -> Self:
        design = NO_DESIGN
        if self.design.size:  # `take` is several times faster than indexing rows by position.
            by_position = isinstance(key, np.ndarray) and key.dtype != bool
            design = floats(self.design.take(key, axis=0) if by_position else self.design[key])
        return type(self)(
            floats(self.x[key]), part(self.log_s, key), part(self.weight, key), design
        )

    @property
    def counted(self) -> Booleans:
        """Which rows take part in a fit."""
        # NumPy combines a mask with a single flag far more slowly than with another mask.
        has_weight, exposed = np.empty((2, len(self)), bool)
        has_weight[:], exposed[:] = self.weight != 0, self.log_s > -np.inf
        return has_weight & exposed

    @property
    def stubborn(self) -> Booleans:
        """Which rows do not compress. They keep their own weights, so they can be sampled."""
        return (self.x >= LARGE_COUNT) | (np.floor(self.x) != self.x)  # type: ignore[no-any-return]

    def compressed(self, scale: float | None = None) -> "Rows":
        """Return fewer rows with the same objective.

        Give the `scale` in log s on which it turns, if that is sharper than a Poisson term.
        """
        if scale is None:
            return compress(self, np.array([0, len(self)]))[0] if len(self) else NO_ROWS
        stretch = 2.0 ** np.ceil(np.log2(2 / np.clip(scale, 1e-3, 1)))
        packed = replace(self, log_s=self.log_s * stretch).compressed()
        return replace(packed, log_s=packed.log_s / stretch)

    def thinned(self, stride: int) -> "Rows":
        """Return a weighted sample of about one row in `stride`.

        Where counts above 0 are rare, they make up as much as half of it.
        """
        counted = self.counted
        positive = (self.x > 0) & counted
        if np.count_nonzero(positive) * 4 >= len(self):
            sample = self._one_in(stride)
            return sample if counted.all() else sample[sample.counted]
        rare, zeros = self[np.flatnonzero(positive)], np.flatnonzero(counted & ~positive)
        chosen = zeros[_scattered(zeros.size, stride)]
        own_stride = max(1, 2 * stride * len(rare) // len(self))
        return concatenate([rare._one_in(own_stride), self[chosen]._standing_for(zeros.size)])

    def _one_in(self, stride: int) -> "Rows":
        return self[_scattered(len(self), stride)]._standing_for(len(self))

    def _standing_for(self, count: int) -> "Rows":
        return replace(self, weight=self.weight * (count / max(len(self), 1)))


@lru_cache(maxsize=2)  # Chunks share their length.
def _scattered(size: int, stride: int) -> Integers:
    """Return one position in each run of `stride`. An even spacing could fall on closed Sundays."""
    firsts = np.arange(0, size, stride)
    return np.minimum(
        firsts + (np.resize(_JITTER, firsts.size) * stride).astype(np.int64), size - 1
    )


NO_ROWS = Rows(np.empty(0), np.empty(0), np.empty(0))


def concatenate(pieces: Sequence[Rows]) -> Rows:
    """Join rows, each with its own log s and weight."""
    pieces = [piece for piece in pieces if len(piece)]
    if len(pieces) == 1 and len(pieces[0]) == pieces[0].log_s.size == pieces[0].weight.size:
        return pieces[0]
    if not pieces:
        return NO_ROWS
    fields = [np.broadcast_arrays(piece.x, piece.log_s, piece.weight) for piece in pieces]
    x, log_s, weight = map(np.concatenate, zip(*fields, strict=True))
    return Rows(x, log_s, weight, np.concatenate([piece.design for piece in pieces]))


def compress(rows: Rows, starts: Integers) -> tuple[Rows, Integers]:
    """Compress each of the runs of rows that `starts` bounds; return the rows and their bounds."""
    low, high = rows.log_s.min(initial=np.inf), rows.log_s.max(initial=-np.inf)
    if high == -np.inf:
        return NO_ROWS, np.zeros_like(starts)
    if low == -np.inf:
        low = rows.log_s.min(where=rows.log_s > -np.inf, initial=high)
    out, bounds = np.empty((3, len(rows))), np.empty_like(starts)
    compress_columns(starts, rows.x, rows.log_s, rows.weight, rows.x.max(), low, high, bounds, out)
    return Rows(*out[:, : bounds[-1]].copy()), bounds


def clean(
    x: NDArray[Any],
    s: NDArray[Any],
    weights: NDArray[Any],
    policy: Policy,
    locate: Locate | None = None,
    log_s: Floats | None = None,
) -> tuple[NDArray[Any], Floats, Floats]:
    """Check some rows and return x, log s and weight, which may share memory with the input.

    An omitted row becomes a count of 0 with no exposure, whose posterior is the prior. The logs
    go into `log_s` if that has the shape of s.
    """
    s, weights = s.astype(np.float64, copy=False), weights.astype(np.float64, copy=False)
    gaps = check_counts(x, policy, locate)
    if check_amounts("s", s, policy, locate):
        check_exposed(x, s, locate)
        gaps = True
    if check_amounts("weights", weights, policy, locate) or gaps:
        missing = np.isnan(x) | np.isnan(s) | np.isnan(weights)
        if missing.any():
            x, s = np.where(missing, 0, x), np.where(missing, 0.0, s)
            weights = np.nan_to_num(weights)
    if log_s is None or log_s.shape != s.shape:
        log_s = np.empty(s.shape)
    logarithm(floats(s).reshape(-1), log_s.reshape(-1))
    return x, log_s, weights


def clean_rows(x: Any, s: Any, weights: Any, policy: Policy, start: int) -> Rows:
    """Check the rows of a vector that begin at position `start`."""
    return Rows(*map(floats, clean(x, s, weights, policy, lambda at: (start + at,))))
