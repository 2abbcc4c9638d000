"""Checked counts with a known prior: what every posterior is computed from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from vebpm_py._common.arrays import Column, Derived, Floats, Numbers, floats, part
from vebpm_py._common.workers import Workers
from vebpm_py._data.checks import Policy, as_numbers, clean, prior_values
from vebpm_py._data.errors import Fault, refuse_first
from vebpm_py._data.gate import read_counts
from vebpm_py._data.labels import axes_of, check_columns, check_indexes
from vebpm_py._kernels.lookup import look_up_pair, take
from vebpm_py._kernels.q_step import posterior_mode
from vebpm_py._model.rowwise import RowFunction, apply, rowwise, shape_of
from vebpm_py._model.tables import SAMPLE, Table, rowwise_by_count, tabulated

ShapeFunction: TypeAlias = Callable[..., Sequence[Floats]]
"""Gives smooth quantities of the exact posterior from log lam at its mode, and var."""

_FURTHEST = 200  # Beyond, adding var x to a tabulated distance would cost digits.


@dataclass(frozen=True, eq=False)
class Observations:
    """Four arrays that broadcast. Counts of an unsigned type are known to be whole."""

    x: Column
    log_s: Column
    mean: Column
    var: Column
    workers: Workers
    extra: tuple[Column, ...] = ()
    """Whatever else a posterior knows of each row."""

    @property
    def arrays(self) -> tuple[Column, Column, Column, Column]:
        return self.x, self.log_s, self.mean, self.var

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return shape_of(*self.arrays, *self.extra)

    def __getitem__(self, key: Any) -> "Observations":
        def pick(array: Column) -> Column:
            if array.shape == self.shape:
                return np.asarray(array[key])
            whole = array[:] if isinstance(array, Derived) else array
            return whole.reshape(()) if whole.size == 1 else np.broadcast_to(whole, self.shape)[key]

        log_s, mean, var, *extra = (np.asarray(pick(a)) for a in (*self.arrays[1:], *self.extra))
        x = self.x if isinstance(self.x, Derived) else np.broadcast_to(self.x, self.shape)
        return Observations(np.asarray(x[key]), log_s, mean, var, self.workers, tuple(extra))

    def transposed(self) -> "Observations":
        """Swap the two axes of a matrix."""
        x, log_s, mean, var, *extra = (np.atleast_2d(a[...]).T for a in (*self.arrays, *self.extra))
        return Observations(x, log_s, mean, var, self.workers, tuple(extra))

    def with_prior(self, mean: Numbers, var: Numbers) -> "Observations":
        return replace(self, mean=np.asarray(mean, float), var=np.asarray(var, float))

    def map(
        self, function: RowFunction, *extra: Column, outputs: int = 1, costly: bool = False
    ) -> list[Floats]:
        """Apply ``function(x, log_s, mean, var, *extra, *outputs)`` to every row."""
        others = (*self.arrays[1:], *extra)
        if self._top is None or any(array.size > 1 for array in others):
            return rowwise(
                function, self.x, *others, outputs=outputs, workers=self.workers, costly=costly
            )
        counts = np.arange(self._top + 1.0)
        shared = [np.reshape(array, ()) for array in others]  # type: ignore[arg-type]
        by_count = rowwise(function, counts, *shared, outputs=outputs, workers=self.workers)

        def spread(x: Floats, *out: Floats) -> None:
            for table, target in zip(by_count, out, strict=True):
                take(table, x, target)

        x = np.reshape(self.x, shape_of(self.x, *others))  # type: ignore[arg-type]
        return rowwise(spread, x, outputs=outputs, workers=self.workers)

    def map_pair(
        self, function: RowFunction, *extra: Column, both_locations: bool = False
    ) -> list[Floats]:
        """Do `map` for a location of mu, and a second location or a spread.

        At one var a count only tilts the prior, so both depend on eta + var x alone. Where that
        stays small for most rows, a table in it saves even the search for the mode.
        """
        sample = self._sample(extra)
        if sample is None:
            return self.map(function, *extra, outputs=2)
        x, log_s, mean, var = map(floats, sample.arrays)
        at = mean + log_s + var * x
        near = at[abs(at) < _FURTHEST]
        shared = [floats(array).reshape(1) for array in (var, *extra)]

        def curve(at: Floats) -> list[Floats]:
            return apply(function, 0, at, 0, *shared, outputs=2)

        table = tabulated(curve, near, self._distinct_rows) if near.size >= 0.8 * at.size else None
        if not isinstance(table, Table):
            return self.map(function, *extra, outputs=2)

        def read(*arrays: Floats) -> None:
            inputs, (first, second) = arrays[:-2], arrays[-2:]
            x, log_s, mean, var, *_ = inputs
            if look_up_pair(
                table.coefficients, table.origin, both_locations, x, log_s, mean, var, first, second
            ):
                missed = np.flatnonzero(np.isnan(first))
                first[missed], second[missed] = apply(
                    function, *(part(a, missed) for a in inputs), outputs=2
                )

        return self.map(read, *extra, outputs=2)

    def map_by_count(self, function: RowFunction, *extra: Column, outputs: int = 1) -> list[Floats]:
        """Do `map` for a costly function that is smooth in log s, with tables for common counts."""
        if self.log_s.size == 1 or any(array.size > 1 for array in (self.mean, self.var, *extra)):
            return self.map(function, *extra, outputs=outputs, costly=True)
        shared = [floats(array).reshape(1) for array in (self.mean, self.var, *extra)]

        def row(x: Floats, log_s: Floats, *out: Floats) -> None:
            function(x, log_s, *shared, *out)

        x = np.broadcast_to(self.x[...], shape_of(*self.arrays, *extra))
        return rowwise_by_count(row, x, self.log_s[...], outputs, self.workers)

    @cached_property
    def _top(self) -> int | None:
        """The largest count, if a result for each count up to it is less work than the rows."""
        if isinstance(self.x, Derived) or self.x.dtype.kind != "u" or self.log_s.size > 1:
            return None
        top = int(self.x.max(initial=0))
        return top if 4 * top < self.x.size else None

    @property
    def _distinct_rows(self) -> int:
        return (
            self._top + 1
            if self._top is not None and self.mean.size == 1
            else math.prod(self.shape)
        )

    def _sample(self, extra: Sequence[Column]) -> "Observations | None":
        """Return rows that set a table's range, if there are many and they share one var."""
        if self._distinct_rows < SAMPLE or any(array.size > 1 for array in (self.var, *extra)):
            return None
        places = np.unravel_index(np.arange(SAMPLE) * (math.prod(self.shape) // SAMPLE), self.shape)
        return self[places[0] if len(places) == 1 else places]

    def shape_function(self, function: ShapeFunction, *extra: Column) -> ShapeFunction:
        """Return ``function(log_lam, var, *extra)``, as a table if that pays for these rows."""
        sample = self._sample(extra)
        if sample is None:
            return function
        log_lam = apply(posterior_mode, *sample.arrays, outputs=2)[1]
        shared = [floats(array).reshape(1) for array in (self.var, *extra)]
        table = tabulated(lambda at: function(at, *shared), log_lam, self._distinct_rows)
        return lambda log_lam, *_: table(log_lam)


def observed(
    x: Numbers, log_s: Numbers, mean: Numbers, var: Numbers, workers: Workers
) -> Observations:
    """Return checked values, which may be plain numbers, with a copy of the counts."""
    return Observations(
        np.array(x, float), np.asarray(log_s), np.asarray(mean), np.asarray(var), workers
    )


def read_observations(
    x: Numbers, s: Numbers, mean: Numbers, var: Numbers, policy: Policy, workers: Workers
) -> Observations:
    """Check and copy counts, exposures and a prior that broadcast."""
    given = {"x": x, "s": s, "mean": mean, "var": var}
    check_indexes(**{name: value for name, value in given.items() if len(axes_of(value)) == 2})
    check_columns(None, **given)
    x, s = as_numbers("x", x), as_numbers("s", 1.0 if s is None else s)
    mean, var = prior_values("mean", mean), prior_values("var", var)
    try:
        shape = shape_of(x, s, mean, var)
    except ValueError:
        shapes = f"x {x.shape}, s {s.shape}, mean {mean.shape}, var {var.shape}"
        raise ValueError(f"the shapes do not broadcast: {shapes}") from None
    if 0 in shape:
        raise ValueError(f"the input is empty: its shape is {shape}")
    if mean.min() == -np.inf:
        impossible = np.broadcast_to((mean == -np.inf) & (x > 0), shape)
        refuse_first(
            "x", np.broadcast_to(x, shape), Fault(impossible, "is impossible at mean = -inf")
        )
    if x.ndim == 1 and x.size > SAMPLE and s.shape in (x.shape, ()):  # This copy is on threads.
        x, log_s, _ = read_counts(x, s, None, policy, workers).copied().block()
        return Observations(x[:, 0], log_s[:, 0], mean, var, workers)
    x, log_s, _ = clean(x, s, np.ones(()), policy)
    return observed(x, log_s, mean, var, workers)
