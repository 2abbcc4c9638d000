"""Each column's posterior of sd, under the default prior or one that the columns share."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats
from vebpm_py._data.gauss_rule import gauss_rules
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, over_batches
from vebpm_py._solve.sd_nodes import REACH, SD_PRIOR_MEAN, walk_columns
from vebpm_py._solve.solver import Solution, Solver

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

    def __getitem__(self, columns: Any) -> "SdPosterior":
        return SdPosterior(self.edges[columns], self.mass[columns])

    def rule(self, size: int) -> tuple[Floats, Floats]:
        """Return the variances and weights of a Gauss rule in sd. A narrow one has fewer nodes."""
        low, span = self.edges[:, :1], self.edges[:, -1:] - self.edges[:, :1]
        u = ((self.edges[:, 1:] + self.edges[:, :-1]) / 2 - low) / span
        nodes, weights = np.zeros((2, len(u), size))
        narrow = (span < 2 * low)[:, 0]
        for chosen, own in ((narrow, size // 2), (~narrow, size)):
            if count := np.count_nonzero(chosen):
                points = (
                    u[chosen].ravel(),
                    self.mass[chosen].ravel(),
                    np.arange(count).repeat(_CELLS),
                )
                nodes[chosen, :own], weights[chosen, :own] = gauss_rules(
                    *points, np.ones(count, bool), own
                )
        return (low + span * nodes) ** 2, weights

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
        return SdPosterior(self.edges, mass / mass.sum(axis=1, keepdims=True))


def _cumulative(mass: Floats) -> Floats:
    """Return the mass below each edge."""
    return np.column_stack([np.zeros(len(mass)), mass.cumsum(axis=1)])


def _interpolate(at: Floats, x: Floats, y: Floats) -> Floats:
    """Do `np.interp` in each row."""
    return np.array([np.interp(*row) for row in zip(at, x, y, strict=True)])


def sd_posterior(model: Model, solver: Solver, solution: Solution, wanted: Booleans) -> SdPosterior:
    """Return the wanted columns' posteriors under the default prior, and filler for the rest."""
    parts = over_batches(solver.data, partial(_cells, model, solution, wanted))
    edges, mass = map(np.concatenate, zip(*parts, strict=True))
    return SdPosterior(edges, mass)


def _cells(
    model: Model, solution: Solution, wanted: Booleans, batch: Batch
) -> tuple[Floats, Floats]:
    best = solution[batch.columns]
    theta, free, count = best.theta.copy(), best.free.copy(), len(best.theta)
    theta[~wanted[batch.columns], -1], free[:, -1] = np.nan, False
    grids, logs = np.ones((count, 2)), np.full((count, 2 * REACH + 1), np.nan)
    batch.run(model, walk_columns, model.var_limit, (theta, free, best.scales), grids, logs)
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
    edges = np.sqrt(best.scales[:, :1]) * np.sinh(grids[:, :1] * steps)
    fine += np.log(-np.expm1(-np.diff(edges) / SD_PRIOR_MEAN)) - edges[:, :-1] / SD_PRIOR_MEAN
    mass = np.exp(fine - fine.max(axis=1, keepdims=True))
    return edges, mass / mass.sum(axis=1, keepdims=True)
