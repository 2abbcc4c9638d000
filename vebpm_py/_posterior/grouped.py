"""The posterior of rows that share an effect with their group."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vebpm_py._common.arrays import Floats, Integers, Numbers
from vebpm_py._data.design import Design
from vebpm_py._kernels.q_step import gaussian_moments
from vebpm_py._model.rowwise import apply
from vebpm_py._posterior.averaged import AveragedPosterior
from vebpm_py._posterior.components import Priors, known_share
from vebpm_py._posterior.gaussian import VariationalPosterior
from vebpm_py._posterior.levels import as_gaussians, cumulants_at_nodes
from vebpm_py._posterior.observations import Observations
from vebpm_py._solve.nodes import Nodes


class GroupedPosterior(AveragedPosterior):
    """The posterior of each row, over its group's effect.

    A fit's `posterior` also averages over the parameters, and its `plug_in_posterior` does not.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_exact([1, 2, 9, 14, 30, 21], effects={"site": vb.Groups(list("aabbcc"))})
    >>> fit.posterior.rate.round()
    array([ 2.,  2., 10., 13., 28., 22.])
    """

    _estimates: Callable[[], Nodes] | None

    def __init__(
        self,
        observations: Observations,
        nodes: Nodes,
        new: Design | None = None,
        estimates: Callable[[], Nodes] | None = None,
    ) -> None:
        """`estimates` gives the plug-in posterior's node, unless this is that posterior."""
        vars(self).update(observations=observations, _nodes=nodes, _new=new, _estimates=estimates)

    def __getitem__(self, key: Any) -> Self:
        return type(self)(self.observations[key], self._nodes, self._new, self._estimates)

    @cached_property
    def _plug_in(self) -> Self:
        if self._estimates is None:
            return self
        return type(self)(self.observations, self._estimates(), self._new)

    @cached_property
    def log_marginal(self) -> Numbers:
        """Each new row's log p(x) given the fit. The rows of the fit have none of their own."""
        if self._new is None:
            raise AttributeError("the rows of a group have one likelihood together; see fit.loglik")
        return self._plug_in._summary[2]

    def _prior_means(self, row: Integers, column: Integers) -> tuple[Floats, ...]:
        """Give each Gaussian its own mode. For one var, the nodes of the groups' sd can merge."""
        nodes, model = self._nodes, self._nodes.model
        design = self._new or model.design
        row = row if self._new else design.by_group.first_alike[row]
        (rows, i), (columns, j) = (np.unique(k, return_inverse=True) for k in (row, column))
        theta, weight = nodes.theta[columns], nodes.weight[columns]
        modes = model.prior_means(theta.reshape(-1, model.size), rows, self._new)
        modes, loads = modes.T.reshape(*weight.shape, -1), model.loads(rows, self._new)
        cumulants = cumulants_at_nodes(
            nodes, columns, _levels(model.design, design)[rows], loads, modes
        )
        # Nodes of the groups' sd x nodes of var x (columns and rows).
        split = columns.size, nodes.of_var, -1
        weight = weight.reshape(split).T.repeat(rows.size, axis=2)
        cumulants = cumulants.reshape(4, *split, rows.size).transpose(0, 3, 2, 1, 4)
        found = as_gaussians(weight, cumulants.reshape(4, *weight.shape))
        piece, node = np.nonzero(found[0].any(axis=2))
        share, mean, spread = (own[piece, node].take(j * rows.size + i, axis=1) for own in found)
        var = theta[..., -1].reshape(split)[..., 0].T[node].take(j, axis=1)
        return var, mean, share[None], mean[None], spread[None]


def _levels(fitted: Design, rows: Design) -> Integers:
    """Return each row's place among the nodes' levels, of which the last stands for any new one."""
    codes = rows.effects[0].codes
    return codes if rows is fitted else np.minimum(codes, len(fitted.effects[0].levels))


def variational_in_groups(
    rows: Observations, nodes: Nodes, new: Design | None
) -> VariationalPosterior:
    """Return each row's margin of the joint q. That is the best Gaussian under its cavity."""
    codes = _levels(nodes.model.design, new or nodes.model.design)

    @np.errstate(over="ignore")
    def cavity(x: Floats, log_s: Floats, mean: Floats, var: Floats, *rest: Floats) -> None:
        row, column, weight, prior_mean, prior_var = rest
        at = column.astype(np.intp), 0, codes[row.astype(np.intp)]
        level_mean, level_var = nodes.levels[*at, 0], nodes.levels[*at, 1]
        pull: Floats = 0.5 / (1 + var * x) ** 2
        for _ in range(100):  # Newton's method, as in `_kernels.groups.joint_gaussian`.
            raised = mean + level_mean + pull * level_var
            m, v = apply(gaussian_moments, x, log_s, raised, var, outputs=2)
            lam = np.exp(log_s + m + v / 2)
            a = 1 / (1 + var * lam)
            miss, slope = a * a / 2 - pull, lam / (1 + var * lam * (1 + a * a * var / 2))
            pull = (pull + miss / (1 + a**3 * var * slope * level_var)).clip(0, 0.5)
            if not (abs(miss) * level_var > 1e-12).any():
                break
        known = known_share(weight)
        spread = level_var / np.maximum(1 - known * a * lam * level_var, 1e-12)
        prior_mean[:] = mean + level_mean - known * spread * (x - lam)
        prior_var[:] = var + spread

    mean, var = rows.map(cavity, *rows.extra, outputs=2)
    return VariationalPosterior(replace(rows.with_prior(mean, var), extra=()))


class LevelPosterior(GroupedPosterior):
    """The posterior of each level's effect b. Its `rate` is exp(b), a ratio to the median level.

    The average of that over the parameters can be infinite, so `rate` uses their estimates.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_exact([1, 2, 9, 14, 30, 21], effects={"site": vb.Groups(list("aabbcc"))})
    >>> fit.effects["site"].plug_in_posterior.mean.round(1)
    array([-1.4,  0.3,  1.1])
    """

    def _priors(self, x: Floats, upper: Floats, log_s: Floats, *extra: Floats) -> Priors:
        level, column = np.broadcast_arrays(*(places.astype(np.int64) for places in extra[:2]))
        (levels, i), (columns, j) = (np.unique(k, return_inverse=True) for k in (level, column))
        nodes = self._nodes
        loads = np.zeros((levels.size, nodes.model.size))
        modes = np.zeros((columns.size, nodes.weight.shape[1], levels.size))
        cumulants = cumulants_at_nodes(nodes, columns, levels, loads, modes)[:, j, :, i]
        found = as_gaussians(
            nodes.weight[column].T[:, None], cumulants.transpose(1, 2, 0)[:, :, None]
        )
        return Priors(*(own[found[0].any(axis=(1, 2)), 0] for own in found))
