"""The objective of the loop over sites, expanded in theta for the coordinate ascent.

Its gradient is exact. Its Hessian in the variances would need all of the covariance of u, so the
ascent gets the average information (Gilmour, Thompson and Cullis 1995), corrected by the last few
gradients as in BFGS. Standard errors come from differences of the gradient.
"""

from collections import deque
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, floats
from vebpm_py._kernels.sites.over_rows import SHIFT, TAU, project
from vebpm_py._model.model import Model
from vebpm_py._solve.field import Field, mixed
from vebpm_py._solve.sites import Settled, Sites

_EDGE = 1e-5  # So far inside 0, an sd's gradient still shows its curvature.
_NO_EFFECT = 3e-5  # Below this sd, an effect's angles stay where they are.
_TINY = 1e-30j
_LOCAL, _PAIRS = 0.5, 4


class SiteObjective:
    """One column's objective. It remembers its last few gradients."""

    def __init__(self, model: Model, sites: Sites) -> None:
        self.model, self.sites = model, sites
        self._last: tuple[Floats, Floats, Floats] | None = None
        self._pairs: deque[tuple[Floats, Floats]] = deque(maxlen=_PAIRS)
        self._angles = np.zeros(model.size, bool)
        self._angles[model.sds] = [own.sines > 0 for own in model.parameters]

    @np.errstate(all="ignore")
    def expansion(self, theta: Floats) -> Floats:
        """Return an expansion, with the sites settled as closely as the last step needs."""
        error, step = 1e-3 * len(self.sites.rows), None
        if self._last is not None:
            step = np.nan_to_num(theta - self._last[0], posinf=0, neginf=0)
            error = min(2e-4 * step @ self._last[2] @ step, error)
        value, gradient, information, third, convex = self._at(theta, error)
        if np.isfinite(value):
            if self._last is not None and step is not None:
                if abs(step).max() > _LOCAL:
                    self._pairs.clear()
                else:
                    self._pairs.append((step, self._last[1] - gradient))
            for step, change in self._pairs:
                expected = information @ step
                if 0.2 < (change @ step) / (expected @ step) < 5:
                    information += np.outer(change, change / (change @ step))
                    information -= np.outer(expected, expected / (expected @ step))
            self._last = theta.copy(), gradient, information.copy()
        for j in np.flatnonzero(convex > information.diagonal()):
            information[j, j] -= convex[j]
        return _packed(value, gradient, information, third)

    @np.errstate(all="ignore")
    def observed(self, theta: Floats) -> Floats:
        """Return an expansion whose Hessian is right for the variances that are inside their range."""
        model, least = self.model, self.sites.least_error
        value, gradient, information, third, _ = self._at(theta, least)
        idle = self._idle(theta)
        moved = [
            j
            for name, j in model.variances.items()
            if name not in model.held
            and theta[j] > 0
            and not (idle[j] or (self._angles[j] and theta[j] == np.pi))
        ]
        if moved and np.isfinite(value):
            # Directions of one standard error, in which the errors of differences do not grow.
            sizes, directions = np.linalg.eigh(information[np.ix_(moved, moved)])
            size = max(0.003, 50 * least**0.5)
            steps = directions.T * np.minimum(size / np.sqrt(abs(sizes)), 0.01)[:, None]
            changes = []
            for step in steps:
                step *= -1 if moved[-1] == theta.size - 1 and step[-1] < 0 else 1
                there = theta.copy()
                there[moved] += step
                changes.append(gradient - self._at(there, least)[1])
            rows = np.linalg.solve(steps, changes)
            rows[:, moved] = (rows[:, moved] + rows[:, moved].T) / 2
            information[moved], information[:, moved] = rows, rows.T
        return _packed(value, gradient, information, third)

    def _idle(self, theta: Floats) -> Any:
        """Return which entries of theta are the angles of an effect that is nothing."""
        idle = self._angles.copy()
        for span in self.model.effect_places:
            idle[span] &= abs(theta[span][~self._angles[span]]).max() < _NO_EFFECT
        return idle

    def _at(self, given: Floats, error: float) -> tuple[float, Floats, Floats, Floats, Floats]:
        """Return the value, gradient, information and third derivatives, and any upward curvature."""
        model, sites, theta = self.model, self.sites, given.copy()
        near = np.where(self._angles, np.sin(theta), theta)[model.sds]
        theta[model.sds] += np.where(
            abs(near) < _EDGE, _EDGE - near * np.where(self._angles, np.cos(theta), 1)[model.sds], 0
        )
        settled = sites.settle(model, theta, error)
        size, field, weight = theta.size, sites.field, sites.weight
        if np.isnan(settled.value):
            return np.nan, np.zeros(size), np.eye(size), np.zeros(size), np.zeros(size)
        precision, shift = weight * sites.sites[TAU], settled.found[SHIFT]
        u, pull, by_var = _one_step_on(field, weight, precision, settled)

        gradient, third = np.zeros((2, size))
        gradient[model.sds], working = _by_effects(
            field, theta[model.sds], u, weight * pull, precision
        )
        levels, numbers = model.regressors
        plain = np.vstack([numbers, np.ones(weight.size)])
        gradient[model.numbers.start :] = *np.einsum("ji,i->j", plain, weight * pull), by_var
        third[-2] = -2 * np.einsum("i,i", precision, shift)
        for own in levels:
            gradient[: model.sds.start] += np.bincount(own, weight * pull, model.sds.start)
            third[: model.sds.start] -= 2 * np.bincount(own, precision * shift, model.sds.start)

        # The working vectors of the variances count half. var also moves each site, as the mean does.
        vectors = np.vstack([working, plain, shift, pull])
        apart, whole, _ = weighted_products(field, precision, levels, vectors, size + 1)
        halves, information = [*model.sds, size], whole[:-1, :-1].copy()
        information[model.sds] = information[:, model.sds] = 0
        variances = list(model.variances.values())
        information[np.ix_(variances, variances)] += whole[np.ix_(halves, halves)] / 2
        third *= np.nan_to_num(whole.diagonal() / apart.diagonal())[:-1] ** 3

        # Near the end of its range a parameter has no average information, but its slope turns.
        bend, idle = np.zeros(size), self._idle(given)
        gradient[idle] = 0
        bend[model.sds] = (gradient / np.where(self._angles, np.tan(theta), theta))[model.sds]
        ridge = np.where(self._angles, idle + 1e-6 + abs(gradient) / 2, 0)
        information += np.diag(np.maximum(-bend, 0) + ridge)
        gradient[model.sds] += bend[model.sds] * (given - theta)[model.sds]
        return settled.value, gradient, information, third, bend


def _one_step_on(
    field: Field, weight: Floats, precision: Floats, settled: Settled
) -> tuple[Floats, Floats, float]:
    """Return the mean of u, each row's d1 and the gradient in var, once the new sites have pulled."""
    entries, _, loads = field.links[0]
    push = np.bincount(
        entries.ravel(), (loads * (weight * settled.miss)).ravel(), field.factor.size
    )
    change = field.factor.solve(push[None])
    moved, (tau, _, by_var, shift) = field.seen(change)[0], settled.found
    pull = settled.pull + settled.miss - tau * moved
    by_var = np.einsum("i,i", weight, by_var) - np.einsum("i,i,i", precision, pull + shift, moved)
    return field.mean + change[0], pull, by_var


def _by_effects(
    field: Field, theta: Floats, u: Floats, pull: Floats, precision: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient in the effects' parameters, and a working vector for each.

    That is the derivative of the covariance of f, times the rows' pulls.
    """
    (entries, places, loads), first = field.links[0], 0
    gradient, working = np.zeros(theta.size), np.empty((theta.size, pull.size))
    for k, (effect, prior) in enumerate(zip(field.effects, field.priors, strict=True)):
        own, span, values = (
            slice(first, first + effect.width),
            field.spans[k],
            field.views[0][k].values,
        )
        local, means, first = entries[own] - span.start, u[entries[own]], own.stop
        by_load = pull * means
        for a in range(own.start, own.stop):
            for b in range(len(loads)):
                pair = max(a, b) * (max(a, b) + 1) // 2 + min(a, b)
                by_load[a - own.start] -= precision * loads[b] * field.covariances[places[pair]]
        for p in range(field.parameters[k].start, field.parameters[k].stop):
            # A tiny imaginary step gives derivatives to full precision.
            there = (theta + _TINY * (np.arange(theta.size) == p))[field.parameters[k]]
            slopes = mixed(effect.mixing(there).imag / _TINY.imag, values)
            gradient[p] = (slopes * by_load).sum()
            push = np.bincount(local.ravel(), (slopes * pull).ravel(), effect.size)
            if p - field.parameters[k].start in effect.in_precision:
                change, (i, j), mean = (
                    effect.precision(there).imag / _TINY.imag,
                    prior.links,
                    u[span],
                )
                change *= np.where(i == j, 0.5, 1)
                lost = (
                    prior.factor.covariances()[prior.factor.places]
                    - field.covariances[field.prior_places[k]]
                )
                gradient[p] += np.einsum("k,k", change, lost - mean[i] * mean[j])
                push -= np.bincount(i, change * mean[j], effect.size) + np.bincount(
                    j, change * mean[i], effect.size
                )
            answer = prior.factor.solve(push[None])[0]
            working[p] = (slopes * means + loads[own] * answer[local]).sum(axis=0)
    return gradient, working


def weighted_products(
    field: Field, precision: Floats, levels: Any, vectors: Floats, size: int
) -> tuple[Floats, Floats, Floats]:
    """Return X' T X; the same with u integrated out; and how far u falls as each column of X rises.

    X has the categories' indicators, and ends with the vectors.
    """
    apart, cross = np.zeros((size, size)), np.zeros((size, field.factor.size))
    project(field.links[0], precision, levels, floats(vectors), apart, cross)
    apart += apart.T - np.diag(apart.diagonal())
    falls = field.factor.solve(cross)
    return apart, apart - np.einsum("am,bm->ab", cross, falls), falls


def _packed(value: float, gradient: Floats, information: Floats, third: Floats) -> Floats:
    """Lay out an expansion; see `_kernels.sweep`."""
    out = np.zeros((gradient.size + 1, gradient.size + 3))
    out[:-1, 0], out[:-1, 1], out[:-1, 2:-1] = (
        -information.diagonal(),
        third,
        -np.triu(information, 1),
    )
    out[:, -1] = *gradient, value
    return out
