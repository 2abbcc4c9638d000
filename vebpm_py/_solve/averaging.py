"""The posterior of the parameters: flat in the coefficients, and exponential in sd."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers, floats
from vebpm_py._data.design import Design
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, blank_expansion, over_batches
from vebpm_py._solve.collinearity import gram
from vebpm_py._solve.sd_nodes import refit_columns, spreads
from vebpm_py._solve.sd_posterior import SdPosterior, sd_posterior
from vebpm_py._solve.solver import Solution, Solver

NEGLIGIBLE = 0.002
"""Averaging that would move no row by this share of its sd is not done."""

_ROW_NODES = 8
_PIECES = 3
_SKEWS, _LEAST_SKEW = np.linspace(0, 1.5, 31), 0.1


@dataclass(frozen=True, eq=False)
class Nodes:
    """Columns x nodes of sd, each with a weight, and the coefficients' mode and expansion there."""

    model: Model
    weight: Floats
    theta: Floats
    expansion: Floats
    free: Booleans

    def __getitem__(self, columns: Any) -> "Nodes":
        arrays = self.weight, self.theta, self.expansion, self.free
        return Nodes(self.model, *(values[columns] for values in arrays))

    def of_rows(self, rows: Integers, columns: Integers, new: Design | None) -> tuple[Floats, ...]:
        """Describe the prior mean of each of some entries.

        Return nodes x entries of var and of that mean's mode; and pieces x nodes x entries of
        the weights, means and variances of the Gaussians that make up its posterior.
        """
        (rows, i), (columns, j) = (np.unique(k, return_inverse=True) for k in (rows, columns))
        own, model = self[columns], self.model
        modes = model.prior_means(own.theta.reshape(-1, model.size), rows, new)
        modes = modes.T.reshape(*own.weight.shape, -1)
        pieces = own.mixture(model.loads(rows, new), modes, 1)
        node = np.arange(own.weight.shape[1])[:, None]
        return own.theta[j, node, -1], modes[j, node, i], *(v[:, j, node, i] for v in pieces)

    def mixture(self, loads: Floats, modes: Floats, parts: int) -> tuple[Floats, Floats, Floats]:
        """Return the Gaussians of which the posteriors of loads . theta consist.

        Their weights, means and variances are pieces x columns x nodes x loads. So many `parts`
        of each are skewed, as a log rate is after few events.
        """
        model, free = self.model, self.free[:, None] & (self.weight > 0)[..., None]
        expansions = self.expansion.reshape(-1, *self.expansion.shape[2:])
        axes = (0, model.numbers.start) if model.categories else (model.size - 2, model.size - 1)
        out = np.empty((5, len(expansions), len(loads)))
        spreads(expansions, free.reshape(-1, model.size), axes, loads, out)
        variance, *rest = out.reshape(5, *modes.shape)
        scales, skews = np.array(rest[: 2 * parts : 2]), rest[1::2]
        scales *= np.sqrt(np.minimum(variance / np.maximum((scales**2).sum(axis=0), 1e-300), 1))
        # Each number's uncertainty lowers the intercept's mean, as its own does.
        second, third = self.expansion[..., -3, 0], self.expansion[..., -3, 1]
        drift = np.divide(
            third, 2 * second**2, np.zeros_like(third), where=self.free[:, -2:-1] & (second < 0)
        )
        mean = (modes + drift[..., None] * model.scaling.shape[1] * loads[:, -2])[None]
        weight, var = (
            self.weight[None, ..., None],
            (variance - (scales**2).sum(axis=0)).clip(0)[None],
        )
        for scale, skew in zip(scales, skews, strict=False):
            shares, centres, widths = _log_gamma(skew)
            weight, mean, var = (
                both.reshape(-1, *modes.shape)
                for both in (
                    weight[:, None] * shares,
                    mean[:, None] + scale * centres,
                    var[:, None] + scale**2 * widths,
                )
            )
        return weight, mean, var


def _log_gamma(skew: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the Gaussian pieces of a log-gamma variable with mode 0 and a curvature of 1 there."""
    shares, table = _log_gamma_table()
    found = np.array([[np.interp(abs(skew), _SKEWS, values) for values in kind] for kind in table])
    shares = shares.reshape(-1, *(1,) * skew.ndim)
    (centres, widths), mild = found, abs(skew) < _LEAST_SKEW
    mean = (shares * centres).sum(axis=0)
    var = (shares * (widths + (centres - mean) ** 2)).sum(axis=0)
    alone = np.arange(_PIECES).reshape(shares.shape) == 0
    pieces = (
        np.where(mild, alone, shares),
        np.where(mild, mean, centres),
        np.where(mild, var, widths),
    )
    return pieces[0], np.sign(skew) * pieces[1], pieces[2]


@cache
def _log_gamma_table() -> tuple[Floats, Floats]:
    """Split a normal variable into overlapping pieces, and carry each through the quantile map."""
    from scipy.special import gammaincinv, ndtr

    (outer, shares), (inner, weights) = map(np.polynomial.hermite_e.hermegauss, (_PIECES, 7))
    skew = np.maximum(_SKEWS, 1e-3)[:, None, None]
    z = (
        np.log(gammaincinv(skew**-2, ndtr(0.7**0.5 * outer[:, None] + 0.3**0.5 * inner)) * skew**2)
        / skew
    )
    centres = np.average(z, axis=2, weights=weights)
    widths = np.average((z - centres[..., None]) ** 2, axis=2, weights=weights)
    return shares / shares.sum(), np.array([centres.T, widths.T])


@dataclass(frozen=True, eq=False)
class Averaging:
    """A fit's uncertainty. Nothing is computed until it is asked for."""

    model: Model
    solver: Solver
    solution: Solution
    share: bool = False
    learnt: SdPosterior | None = None
    """The posterior of sd, if it was learnt with other columns."""
    extent: float = 1.0
    """How far the rows' scaled numbers go from their centres. Those of the fit go to 1."""

    def reaching(self, new: Design) -> "Averaging":
        """Allow for new rows whose numbers are beyond the fitted ones."""
        centre, scale = self.model.scaling
        extent = abs((new.extremes - centre) * scale).max(initial=0)
        if extent <= 1 or (self.matters == self.proper).all():
            return self
        learnt = self.sd if self.share else self.learnt
        return replace(self, extent=extent, learnt=learnt)

    def column(self, j: int, model: Model, solver: Solver) -> "Averaging":
        learnt = self.sd[j : j + 1] if self.share else None
        return Averaging(model, solver, self.solution[j : j + 1], learnt=learnt)

    @cached_property
    def proper(self) -> Booleans:
        """Which columns have a posterior at all."""
        return self.solution.converged

    @cached_property
    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def matters(self) -> Booleans:
        """In which columns averaging is not negligible, by a bound from the standard errors."""
        model, theta, errors = (
            self.model,
            self.solution.theta,
            np.sqrt(np.nan_to_num(self.solution.variances)),
        )
        reach = errors[:, model.numbers.start : -2].sum(axis=1) * self.extent
        reach += sum(errors[:, places].max(axis=1) for places in model.categories.values())
        of_var = (
            0
            if "var" in model.held
            else np.where(errors[:, -2] > 0, errors[:, -2] / theta[:, -1], np.inf)
        )
        move = (
            np.where(reach > 0, reach**2 / 2 / theta[:, -1], 0) + (3 + len(model.names)) * of_var**2
        )
        return self.proper & ((move > NEGLIGIBLE) | (theta == -np.inf).any(axis=1))  # type: ignore[no-any-return]

    @cached_property
    def sd(self) -> SdPosterior:
        """The posterior of sd in every column."""
        if self.learnt is not None:
            return self.learnt
        found = sd_posterior(self.model, self.solver, self.solution, self.proper)
        if not (self.share and self.proper.any()):
            return found
        observations, counts, _ = self.solver.data.totals
        return found.shared(
            (counts / np.maximum(observations, 1e-300)).astype(np.float32), self.proper
        )

    def for_rows(self, columns: Integers) -> Nodes:
        """Return the nodes for the rows of some columns: just one where that is enough."""
        return self._every_column if columns.size == self.proper.size else self._nodes(columns)

    @cached_property
    def _every_column(self) -> Nodes:
        return self._nodes(np.arange(self.proper.size))

    def _nodes(self, columns: Integers) -> Nodes:
        own = replace(self.solver, data=self.solver.data.columns(columns))
        solution, wanted = self.solution[columns], self.matters[columns]
        sd = None
        if "var" not in self.model.held:
            known = self.share or self.learnt or columns.size == self.proper.size
            sd = self.sd[columns] if known else sd_posterior(self.model, own, solution, wanted)
        job = partial(nodes_of, self.model, solution, wanted, sd, _ROW_NODES, self.tilts)
        parts = [vars(part).values() for part in over_batches(own.data, job)]
        return Nodes(self.model, *map(np.concatenate, list(zip(*parts, strict=True))[1:]))

    @cached_property
    def tilts(self) -> Floats:
        """Jeffreys's prior for a level with no counts: half an event at its average row."""
        tilts = np.zeros((self.model.size, self.model.size))
        if (self.solution.theta[self.proper] == -np.inf).any():
            products = gram(self.model)[:-1, :-1]
            tilts[:-1, :-1] = 0.5 * products / np.maximum(products.diagonal(), 1e-300)[:, None]
        return tilts


def nodes_of(
    model: Model,
    solution: Solution,
    wanted: Booleans,
    sd: SdPosterior | None,
    size: int,
    tilts: Floats,
    batch: Batch,
) -> Nodes:
    """Refit a batch at the nodes of a rule in sd. An unwanted column keeps its estimates."""
    best, wanted = solution[batch.columns], wanted[batch.columns, None]
    var, weight = (
        (best.theta[:, -1:], np.ones((len(wanted), 1)))
        if sd is None
        else sd[batch.columns].rule(size)
    )
    weight = np.where(wanted, weight, np.arange(weight.shape[1]) == 0)
    silent = (best.theta == -np.inf) & wanted
    start, free = np.where(silent, 0, best.theta), (best.free | silent) & wanted
    free[:, -1] = False
    theta = start[:, None].repeat(weight.shape[1], axis=1)
    theta[..., -1] = np.where(wanted & (weight > 0), var, np.nan)
    expansion = np.zeros((*weight.shape, *blank_expansion(model).shape))
    flat = expansion.reshape(-1, *expansion.shape[2:])
    batch.run(model, refit_columns, (start, free, best.scales), floats(silent @ tilts), theta, flat)
    theta[..., -1] = np.where(np.isnan(theta[..., -1]), best.theta[:, -1:], theta[..., -1])
    return Nodes(model, weight, theta, expansion, free)
