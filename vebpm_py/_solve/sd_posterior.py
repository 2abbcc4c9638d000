"""Each column's posterior of an sd, under the default prior or one that the columns share."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers, floats
from vebpm_py._data.gauss_rule import gauss_rules
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, over_batches
from vebpm_py._solve.coordinate_ascent import MAX_SD
from vebpm_py._solve.sd_nodes import REACH, SD_PRIOR_MEAN, walk_columns
from vebpm_py._solve.solution import Solution
from vebpm_py._solve.solver import Solver

_CELLS = 64
_BIN_EDGES = np.concatenate([[0], np.geomspace(0.01, 20, 45), [2e3]])
_COLUMNS_TO_A_KNOT, _MOST_KNOTS, _ROUNDS = 500, 8, 100


def _default_mass(edges: Floats) -> Floats:
    """Return the default prior's mass between neighbouring edges."""
    return np.exp(-edges[..., :-1] / SD_PRIOR_MEAN) * -np.expm1(-np.diff(edges) / SD_PRIOR_MEAN)


@dataclass(frozen=True, eq=False)
class SdPosterior:
    """Columns x cells of sd, with the posterior's mass in each."""

    edges: Floats
    mass: Floats
    logs: Floats
    """The log-likelihood in the middle of each cell, maximised over any other variance."""

    def __getitem__(self, columns: Any) -> "SdPosterior":
        return SdPosterior(self.edges[columns], self.mass[columns], self.logs[columns])

    @property
    def middles(self) -> Floats:
        return (self.edges[:, 1:] + self.edges[:, :-1]) / 2

    def log_likelihood(self, sd: Floats) -> Floats:
        return _interpolate(sd, self.middles, self.logs)

    @property
    def narrowness(self) -> Integers:
        """0 for a wide posterior, 1 for a narrow one and 2 for a tight one."""
        return (self.edges[:, -1:] < self.edges[:, :1] * [3, 1.6]).sum(axis=1)  # type: ignore[no-any-return]

    def rule(self, sizes: Integers, room: int) -> tuple[Floats, Floats]:
        """Return the nodes and weights of Gauss rules in sd, of these sizes, padded to `room`."""
        low, span = self.edges[:, :1], self.edges[:, -1:] - self.edges[:, :1]
        u = (self.middles - low) / span
        nodes, weights = np.zeros((2, len(u), room))
        for own in set(sizes.tolist()):
            chosen = sizes == own
            count = np.count_nonzero(chosen)
            points = u[chosen].ravel(), self.mass[chosen].ravel(), np.arange(count).repeat(_CELLS)
            nodes[chosen, :own], weights[chosen, :own] = gauss_rules(
                *points, np.ones(count, bool), own
            )
        return low + span * nodes, weights

    def reweighted(self, weights: Floats, chosen: Booleans) -> "SdPosterior":
        """Tilt the chosen columns so that the nodes of their `rule` have these weights."""
        nodes, before = self.rule(np.full(len(weights), weights.shape[1]), weights.shape[1])
        ratios = np.log(np.maximum(weights, 1e-30) / np.maximum(before, 1e-30))
        tilts = _interpolate(self.middles, nodes, ratios) * chosen[:, None]
        mass = self.mass * np.exp(tilts - tilts.max(axis=1, keepdims=True))
        return SdPosterior(self.edges, mass / mass.sum(axis=1, keepdims=True), self.logs + tilts)

    def quantile(self, p: float) -> Floats:
        """Return each column's quantile of sd."""
        below = _cumulative(self.mass)
        return _interpolate(np.full((len(below), 1), p), below, self.edges)[:, 0]

    def shared(self, mean_counts: Floats, informs: Booleans) -> "SdPosterior":
        """Return the posteriors under a prior that some columns inform together.

        That prior multiplies the default one by a factor in each bin of sd. Its weights are a
        mixture's, fitted by EM at a few knots of the mean count. The default prior keeps a share,
        so that an unusual column can escape.
        """
        below = _cumulative(self.mass)
        edges = np.broadcast_to(_BIN_EDGES, (len(below), _BIN_EDGES.size))
        default = _default_mass(_BIN_EDGES)
        likelihood = np.diff(_interpolate(edges, self.edges, below)).clip(0)[informs] / default
        knots = int(np.clip(len(likelihood) // _COLUMNS_TO_A_KNOT, 1, _MOST_KNOTS))
        ranks = np.searchsorted(np.sort(mean_counts[informs]), mean_counts) / np.count_nonzero(
            informs
        )
        nearness = (
            1 - abs((ranks * knots - 0.5).clip(0, knots - 1)[:, None] - np.arange(knots))
        ).clip(0)
        weights, own = np.tile(default, (knots, 1)), nearness[informs]
        kept = 5 + 0.02 * own.sum(axis=0)[:, None]
        for _ in range(_ROUNDS):
            pull = own / (likelihood @ weights.T)
            weights = weights * (pull.T @ likelihood) + kept * default
            weights /= weights.sum(axis=1, keepdims=True)
        by_bin = nearness @ weights
        # Both priors' distribution functions, of which one is linear in the other within a bin.
        prior = _cumulative(by_bin)
        scale = np.broadcast_to(-np.expm1(-_BIN_EDGES / SD_PRIOR_MEAN), edges.shape)
        cells = _interpolate(-np.expm1(-self.edges / SD_PRIOR_MEAN), scale, prior)
        factor = np.diff(cells) / np.maximum(_default_mass(self.edges), 1e-300)
        mass = self.mass * np.where(
            self.edges[:, 1:] < _BIN_EDGES[-2], factor, by_bin[:, -1:] / default[-1]
        )
        return replace(self, mass=mass / mass.sum(axis=1, keepdims=True))


def _cumulative(mass: Floats) -> Floats:
    """Return the mass below each edge."""
    return np.column_stack([np.zeros(len(mass)), mass.cumsum(axis=1)])


def _interpolate(at: Floats, x: Floats, y: Floats) -> Floats:
    """Do `np.interp` in each row."""
    return np.array([np.interp(*row) for row in zip(at, x, y, strict=True)])


def sd_posterior(
    model: Model, solver: Solver, solution: Solution, wanted: Booleans, place: int
) -> SdPosterior:
    """Return the wanted columns' posteriors under the default prior, and filler for the rest."""
    guides = np.array([solution.scales[:, 0]] * 2)
    if place in model.sds:
        guides = np.array(level_errors(model, solver, solution, place))
    parts = over_batches(solver.data, partial(_cells, model, solution, wanted, place, guides))
    return SdPosterior(*map(np.concatenate, zip(*parts, strict=True)))


def level_errors(
    model: Model, solver: Solver, solution: Solution, place: int
) -> tuple[Floats, Floats]:
    """Return roughly the sampling variance of a level, and the error of the levels' variance."""
    assert model.design.groups is not None
    levels, (rows, counts, _) = len(model.design.groups.levels), solver.data.totals.clip(1e-9)
    noise = (np.nan_to_num(solution.theta[:, -1]) / rows + 1 / np.maximum(counts, 1)) * levels
    sd, error = solution.theta[:, place], np.sqrt(solution.variances[:, place])
    # The curvature in sd can vanish at 0, where the number of levels still bounds the error.
    return noise, np.fmin(error * (2 * sd + error), 4 * (sd * sd + noise) * np.sqrt(2 / levels))


def _cells(
    model: Model, solution: Solution, wanted: Booleans, place: int, guides: Floats, batch: Batch
) -> tuple[Floats, Floats, Floats]:
    best, (resolution, errors) = solution[batch.columns], floats(guides[:, batch.columns])
    theta, free, count = best.theta.copy(), best.free.copy(), len(best.theta)
    theta[~wanted[batch.columns], -1], free[:, place] = np.nan, False
    grids, logs = np.ones((count, 2)), np.full((count, 2 * REACH + 1), np.nan)
    axis = place, MAX_SD**2 if place in model.sds else model.var_limit, np.sqrt(resolution), errors
    batch.run(model, walk_columns, axis, (theta, free, best.scales), grids, logs)
    logs[np.isfinite(logs).sum(axis=1) < 4, REACH : REACH + 4] = 0
    # Cubics through the four nearest steps carry the walk to finer cells.
    first = np.isfinite(logs).argmax(axis=1, keepdims=True)
    last = first + np.isfinite(logs).sum(axis=1, keepdims=True) - 1
    places = first + (last - first) * np.linspace(0, 1, 2 * _CELLS + 1)
    left = np.clip(places[:, 1::2].astype(int) - 1, first, last - 3)
    t = places[:, 1::2] - left
    a, b, c, d = (np.take_along_axis(logs, left + k, axis=1) for k in range(4))
    fine = a + t * (b - a + (t - 1) / 2 * (c - 2 * b + a + (t - 2) / 3 * (d - 3 * c + 3 * b - a)))
    steps = grids[:, 1:] + places[:, ::2] - REACH
    edges = np.sqrt(resolution)[:, None] * np.sinh(grids[:, :1] * steps)
    mass = fine + np.log(-np.expm1(-np.diff(edges) / SD_PRIOR_MEAN)) - edges[:, :-1] / SD_PRIOR_MEAN
    mass = np.exp(mass - mass.max(axis=1, keepdims=True))
    return edges, mass / mass.sum(axis=1, keepdims=True), fine
