"""The derivatives in theta of the objective of the loop over sites.

The gradient is exact. The Hessian in the variances would need all of the covariance of u, so the
average information stands in for it (Gilmour, Thompson and Cullis 1995).
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, add_up
from vebpm_py._kernels.sites.over_rows import SHIFT, TAU
from vebpm_py._model.model import Model
from vebpm_py._solve.field import Field, mixed
from vebpm_py._solve.sites import Settled, Sites

_EDGE = 1e-5  # So far inside the end of its range, a parameter's gradient shows its curvature.
_NO_EFFECT = 3e-5  # Below this sd, an effect's angles stay where they are.
_TINY = 1e-30


def idle_angles(model: Model, theta: Floats) -> Booleans:
    """Return which angles stay: those of an effect that is nothing, and a rho of exactly 0."""
    idle = model.angles.copy()
    for effect, span in zip(model.design.effects, model.effect_places, strict=True):
        idle[span] &= abs(theta[span][~model.angles[span]]).max() < _NO_EFFECT
        for k in effect.in_precision:
            idle[span.start + k] |= theta[span.start + k] == np.pi
    return idle


class Point:
    """The objective at one theta, with the sites settled there to so many nats.

    `bend` is the part of the Hessian's diagonal that comes from squaring an sd, or from an angle's
    cosine. It is all that is left at the end of their ranges.
    """

    def __init__(self, model: Model, sites: Sites, theta: Floats, error: float) -> None:
        self._model, self._sites, self._idle = model, sites, idle_angles(model, theta)
        sds, angles, inside = model.sds, model.angles[model.sds], theta.copy()
        from_end = np.where(angles, np.tan(theta[sds]), theta[sds])
        inside[sds] += np.where((abs(from_end) < _EDGE) & ~self._idle[sds], _EDGE - from_end, 0)
        self._settled = sites.settle(model, inside, error)
        self.value = self._settled.value
        self.gradient, self.bend = gradient, bend = np.zeros((2, theta.size))
        if np.isnan(self.value):
            return
        self._u, self._pull, gradient[-1] = _one_step_on(sites, self._settled)
        self._slopes = list(_slopes(sites.field, inside[sds]))
        weighted, (levels, numbers) = sites.weight * self._pull, model.regressors
        gradient[sds] = _by_effects(sites, self._slopes, self._u, weighted)
        gradient[model.numbers] = np.einsum("ji,i->j", numbers, weighted)
        gradient[-2] = weighted.sum()
        for codes in levels:
            gradient[: sds.start] += add_up(codes, weighted, sds.start)
        gradient[self._idle] = 0
        bend[sds] = gradient[sds] / np.where(angles, np.tan(inside[sds]), inside[sds])
        bend[self._idle] = 0
        gradient[sds] += bend[sds] * (theta - inside)[sds]

    def information(self) -> tuple[Floats, Floats]:
        """Return the average information and the third derivatives, before the sites move on."""
        model, sites, size = self._model, self._sites, self.gradient.size
        if np.isnan(self.value):
            return np.eye(size), np.zeros(size)
        precision, shift = sites.weight * sites.sites[TAU], self._settled.found[SHIFT]
        working = _working(sites.field, self._slopes, self._u, sites.weight * self._pull)
        # var has two vectors: it moves each site as the mean does, and it has a working one.
        levels, numbers = model.regressors
        vectors = np.vstack([*working, numbers, np.ones(shift.size), shift, self._pull])
        apart, whole, _ = sites.field.products(precision, levels, vectors, size + 1)
        information = whole[:-1, :-1].copy()
        information[model.sds] = information[:, model.sds] = 0
        variances, halved = list(model.variances.values()), [*model.sds, size]
        information[np.ix_(variances, variances)] += whole[np.ix_(halved, halved)] / 2
        ridge = np.where(model.angles, self._idle + 1e-6 + abs(self.gradient) / 2, 0)
        information += np.diag(np.maximum(-self.bend, 0) + ridge)
        # A level has its rows' third derivative, as far as the effects do not absorb it.
        third = -2 * np.nan_to_num(whole.diagonal() / apart.diagonal())[:-1] ** 3 * apart[:-1, -2]
        third[model.sds.start : -2] = third[-1] = 0
        return information, third


def _one_step_on(sites: Sites, settled: Settled) -> tuple[Floats, Floats, float]:
    """Return the mean of u, each d1 and the gradient in var, once the new sites have pulled."""
    field, weight, (tau, _, by_var, shift) = sites.field, sites.weight, settled.found
    entries, _, loads = field.links[0]
    push = add_up(entries.ravel(), (loads * (weight * settled.miss)).ravel(), field.factor.size)
    change = field.factor.solve(push[None])
    lost = tau * field.seen(change)[0]
    pull = settled.pull + settled.miss - lost
    return field.mean + change[0], pull, np.einsum("i,i", weight, by_var - lost * (pull + shift))


class _Slope(NamedTuple):
    """How one parameter moves its effect: the k-th, which has these rows of the loads."""

    k: int
    rows: slice
    of_loads: Any = None
    of_precision: Floats | None = None
    """Halved on the diagonal, as the links are of one triangle."""
    of_log_det: float = 0.0


def _slopes(field: Field, theta: Floats) -> Iterator[_Slope]:
    """A tiny imaginary step gives derivatives to full precision."""
    first = 0
    for k, effect in enumerate(field.effects):
        rows, own = slice(first, first + effect.width), theta[field.parameters[k]]
        for p, there in enumerate(own + 1j * _TINY * np.eye(own.size)):
            if p in effect.in_precision:
                change = effect.precision(there).imag * field.priors[k].halves / _TINY
                yield _Slope(k, rows, None, change, effect.log_det(there).imag / _TINY)
            else:
                mixing = effect.mixing(there).imag / _TINY
                yield _Slope(k, rows, mixed(mixing, field.views[0][k].values))
        first = rows.stop


def _by_effects(sites: Sites, slopes: Sequence[_Slope], u: Floats, pull: Floats) -> list[float]:
    """Return the gradient in the effects' parameters."""
    field, precision = sites.field, sites.weight * sites.sites[TAU]
    entries, places, loads = field.links[0]
    by_load, gradient = pull * u[entries], []
    for (a, b), own in zip(zip(*np.tril_indices(len(loads)), strict=True), places, strict=True):
        covariance = precision * field.covariances[own]
        by_load[a] -= loads[b] * covariance
        if a != b:
            by_load[b] -= loads[a] * covariance
    for k, rows, of_loads, of_precision, of_log_det in slopes:
        if of_precision is None:
            gradient.append((of_loads * by_load[rows]).sum())
        else:
            (i, j), mean = field.priors[k].links, u[field.spans[k]]
            squares = field.covariances[field.prior_places[k]] + mean[i] * mean[j]
            gradient.append(of_log_det / 2 - np.einsum("k,k", of_precision, squares))
    return gradient


def _working(field: Field, slopes: Sequence[_Slope], u: Floats, pull: Floats) -> Iterator[Floats]:
    """Yield the derivative of the covariance of f in each parameter, times the rows' pulls."""
    entries, _, loads = field.links[0]
    for k, rows, of_loads, of_precision, _ in slopes:
        prior, span = field.priors[k], field.spans[k]
        local, mean = entries[rows] - span.start, u[span]
        if of_precision is None:
            direct = (of_loads * mean[local]).sum(axis=0)
            if len(local) == 1:  # The other half is the same.
                yield 2 * direct
                continue
            push = add_up(local.ravel(), (of_loads * pull).ravel(), mean.size)
        else:
            direct, (i, j) = 0, prior.links
            push = -add_up(i, of_precision * mean[j], mean.size) - add_up(
                j, of_precision * mean[i], mean.size
            )
        yield direct + (loads[rows] * prior.solve(field.precisions[k], push)[local]).sum(axis=0)
