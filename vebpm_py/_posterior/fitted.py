"""The posterior of counts under a fitted model, wherever those counts live."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Column, Derived, Floats, Integers
from vebpm_py._common.workers import Workers
from vebpm_py._data.checks import LENIENT, as_numbers, clean, is_dask
from vebpm_py._data.counts import Checked, Counts
from vebpm_py._data.design import Design
from vebpm_py._data.gate import Data
from vebpm_py._model.likelihoods import EXACT
from vebpm_py._model.model import Model
from vebpm_py._posterior.averaged import AveragedPosterior
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.blocks import DaskPosterior, MatrixPosterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.gaussian import VariationalPosterior
from vebpm_py._posterior.grouped import GroupedPosterior, variational_in_groups
from vebpm_py._posterior.levels import of_levels
from vebpm_py._posterior.observations import Observations, observed
from vebpm_py._posterior.ranged import RangePosterior
from vebpm_py._solve.averaging import Averaging
from vebpm_py._solve.nodes import Nodes
from vebpm_py._solve.solver import Solution, Solver


@dataclass(frozen=True, eq=False)
class Fitted:
    """A model's theta for each column, with its uncertainty if that is to be averaged over."""

    model: Model
    theta: Floats
    averaging: Averaging | Nodes | None = None
    known: Averaging | None = None
    """With groups, the one node at which the parameters are taken as known."""

    def of_data(self, data: Data) -> Posterior:
        """Return the posterior of the data that was fitted."""
        counts, is_matrix = data.counts, len(data.shape) == 2
        if is_dask(counts.x):
            return self._on_cluster(counts)[:, slice(None) if is_matrix else 0]
        if is_matrix:
            return MatrixPosterior(self.of_block, counts)
        weight = data.ranges.weight if data.ranges else counts.weights[:, 0]
        posterior = self.of_rows(observations_of(counts, self.model, self.theta), None, 0, weight)
        if data.ranges and data.ranges.upper is not None:
            assert isinstance(posterior, ExactPosterior | AveragedPosterior)
            return RangePosterior(posterior, data.ranges.upper)
        return posterior

    def of_block(self, block: Any, row: Integers, column: Integers, workers: Any) -> Posterior:
        """Return the posterior of checked entries at rows and columns, which all broadcast."""
        x, log_s, weight = block
        mean = self.theta[column, -2]
        if self.model.design:
            (rows, i), (columns, j) = (np.unique(k, return_inverse=True) for k in (row, column))
            means = self.model.prior_means(self.theta[columns], rows)
            mean = means[i.reshape(np.shape(row)), j.reshape(np.shape(column))]
        return self.of_rows(
            observed(x, log_s, mean, self.theta[column, -1], workers), row, column, weight
        )

    def of_rows(
        self, rows: Observations, row: Any, column: Any, weight: Any, new: Design | None = None
    ) -> Posterior:
        """Return the posterior of rows that are under the fitted prior.

        They stand at these rows of a design, or for None at all of them, and had these weights in
        the fit.
        """
        nodes, known = self.averaging, None
        if isinstance(nodes, Averaging) or self.known:
            columns, places = np.unique(column, return_inverse=True)
            column = places.reshape(np.shape(column))
            if isinstance(nodes, Averaging):
                nodes = nodes.reaching(new) if new else nodes
                nodes = nodes.for_rows(columns) if nodes.matters[columns].any() else None
            known = partial(self.known.for_rows, columns) if self.known else None
        is_exact = self.model.likelihood == EXACT
        if not (nodes or known) or 0 in rows.shape:
            return (ExactPosterior if is_exact else VariationalPosterior)(rows)
        if not self.model.design:
            row = 0
        elif row is None:
            row = np.arange(rows.shape[0])
        weight = 1.0 if np.min(weight, initial=1) >= 1 else weight
        rows = replace(rows, extra=tuple(np.asarray(v, float) for v in (row, column, weight)))
        if known is None:
            assert nodes is not None
            return AveragedPosterior(rows, nodes, new)
        if not is_exact:
            return variational_in_groups(rows, known(), new)
        return GroupedPosterior(rows, nodes or known(), new, known if nodes else None)

    def of_levels(self, shape: tuple[int, ...], workers: Workers) -> Posterior:
        """Return the posterior of the levels, and for a matrix levels x columns."""
        if len(shape) == 1:
            return self._of_levels(None, np.arange(shape[0]), np.zeros((), int), workers)
        nothing, one = np.broadcast_to(0.0, shape), np.ones((1, 1))
        return MatrixPosterior(self._of_levels, Checked(nothing, one, one, LENIENT, workers, {}))

    def _of_levels(self, _: Any, level: Integers, column: Integers, workers: Workers) -> Posterior:
        source = self.averaging.always if isinstance(self.averaging, Averaging) else self.known
        assert source is not None
        columns, places = np.unique(column, return_inverse=True)
        return of_levels(source.for_rows(columns), level, places.reshape(column.shape), workers)

    def _on_cluster(self, counts: Counts) -> DaskPosterior:
        import dask.array as da

        x, s = (_dense(values) if is_dask(values) else values for values in (counts.x, counts.s))
        row = da.arange(len(x), chunks=x.chunks[0])[:, None] if self.model.design else 0
        return DaskPosterior(self, x, s, counts.weights, row, np.arange(x.shape[1]))

    def for_workers(self) -> Any:
        """Return `of_block` in a form that holds no data."""
        nodes = self.averaging
        if isinstance(nodes, Averaging):
            nodes = nodes.for_rows(np.arange(len(self.theta))) if nodes.matters.any() else None
        return replace(self, averaging=nodes).of_block


def observations_of(counts: Counts, model: Model, theta: Floats) -> Observations:
    """Return the rows of one column. What can be computed as it is needed is not stored."""
    size = counts.x.shape[0]
    x: Column = counts.x[:, 0]
    log_s: Column = counts.s[:, 0]
    if not isinstance(counts, Checked):
        x, log_s = (Derived(size, partial(_read, counts, which)) for which in range(2))
    mean = Derived(size, partial(_means, model, theta)) if model.design else theta[0, -2, ...]
    return Observations(x, log_s, mean, theta[0, -1, ...], counts.workers)


def _read(counts: Counts, which: int, key: Any) -> Floats:
    x, s, weights = (v[:, 0][key] for v in np.broadcast_arrays(counts.x, counts.s, counts.weights))
    return clean(x, s, weights, counts.policy)[which]


def _means(model: Model, theta: Floats, key: Any) -> Floats:
    if isinstance(key, slice):
        return model.prior_means(theta, key)[:, 0]
    is_positions = isinstance(key, np.ndarray) and key.dtype.kind == "i"
    rows = key if is_positions else np.arange(model.design.values.shape[1])[key]
    return model.prior_means(theta, np.ravel(rows)).reshape(np.shape(rows))


def _dense(values: Any) -> Any:
    return values.map_blocks(partial(as_numbers, "x"), meta=np.empty((0, 0), values.dtype))


def plugged_in(model: Model, solver: Solver, solution: Solution) -> Fitted:
    """Return what gives posteriors under the estimates alone."""
    known = Averaging(model, solver, solution, averages=False) if model.sds else None
    return Fitted(model, solution.theta, known=known)
