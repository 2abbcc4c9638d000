"""The objective of the loop over sites, expanded in theta for the coordinate ascent.

Its gradient is exact. Its Hessian in the variances would need all of the covariance of u, so the
ascent gets the average information (Gilmour, Thompson and Cullis 1995), corrected by the last few
gradients as in BFGS. Standard errors come from differences of the gradient.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
_DIGITS = 10  # A difference's step, over the bound on its error, which is a loose one.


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
        error, step = 1e-2 * len(self.sites.rows), None
        if self._last is not None:
            step = np.nan_to_num(theta - self._last[0], posinf=0, neginf=0)
            error = min(5e-3 * step @ self._last[2] @ step, error)
        point = self._at(theta, error)
        value, gradient, (information, third) = (
            point.settled.value,
            point.gradient,
            self._information(point),
        )
        if np.isfinite(value):
            if self._last is not None and step is not None:
                if abs(step).max() > _LOCAL:
                    self._pairs.clear()
                else:
                    self._pairs.append((step, self._last[1] - gradient))
            for step, change in self._pairs:
                expected = information @ step
                curvature = expected @ step
                if curvature > 0 and (ratio := change @ step / curvature) < 100:
                    # Powell's damping keeps the information positive.
                    own = (
                        change + max(1 - 0.8 / (1 - ratio), 0) * (expected - change)
                        if ratio < 0.2
                        else change
                    )
                    information += np.outer(own, own / (own @ step)) - np.outer(
                        expected, expected / curvature
                    )
            self._last = theta.copy(), gradient, information.copy()
        for j in np.flatnonzero(point.bend > information.diagonal()):
            information[j, j] -= point.bend[j]
        return _packed(value, gradient, information, third)

    @np.errstate(all="ignore")
    def observed(self, theta: Floats) -> Floats:
        """Return an expansion whose Hessian is right for the variances that are inside their range."""
        model, least = self.model, self.sites.least_error
        point = self._at(theta, least)
        value, gradient, (information, third) = (
            point.settled.value,
            point.gradient,
            self._information(point),
        )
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
                changes.append(gradient - self._at(there, (size / _DIGITS) ** 2).gradient)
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

    def _at(self, given: Floats, error: float) -> "_Point":
        """Settle the sites, and find the gradient. At an end of its range, a parameter is moved in."""
        model, sites, theta = self.model, self.sites, given.copy()
        angles, own = self._angles[model.sds], given[model.sds]
        inside = np.where(angles, np.tan(own), own)
        theta[model.sds] += np.where(abs(inside) < _EDGE, _EDGE - inside, 0)
        settled, gradient = sites.settle(model, theta, error), np.zeros(theta.size)
        if np.isnan(settled.value):
            return _Point(theta, settled, gradient, gradient, gradient, gradient, [])
        u, pull, gradient[-1] = _one_step_on(sites, settled)
        weighted, (levels, numbers) = sites.weight * pull, model.regressors
        slopes = list(_slopes(sites.field, theta[model.sds]))
        gradient[model.sds] = _by_effects(sites, slopes, u, weighted)
        gradient[model.numbers], gradient[-2] = (
            np.einsum("ji,i->j", numbers, weighted),
            weighted.sum(),
        )
        for codes in levels:
            gradient[: model.sds.start] += np.bincount(codes, weighted, model.sds.start)
        gradient[self._idle(given)] = 0
        bend = np.zeros(theta.size)
        bend[model.sds] = gradient[model.sds] / np.where(
            angles, np.tan(theta[model.sds]), theta[model.sds]
        )
        gradient[model.sds] += bend[model.sds] * (own - theta[model.sds])
        return _Point(theta, settled, gradient, bend, u, pull, slopes)

    def _information(self, point: "_Point") -> tuple[Floats, Floats]:
        """Return the average information at the last point, and the third derivatives."""
        model, sites, size = self.model, self.sites, point.theta.size
        if np.isnan(point.settled.value):
            return np.eye(size), np.zeros(size)
        precision, shift = sites.weight * sites.sites[TAU], point.settled.found[SHIFT]
        working = _working(sites.field, point.slopes, point.u, sites.weight * point.pull)
        # The working vectors of the variances count half. var also moves each site, as the mean does.
        levels, numbers = model.regressors
        vectors = np.vstack([*working, numbers, np.ones(shift.size), shift, point.pull])
        apart, whole, _ = weighted_products(sites.field, precision, levels, vectors, size + 1)
        halves, information = [*model.sds, size], whole[:-1, :-1].copy()
        information[model.sds] = information[:, model.sds] = 0
        variances = list(model.variances.values())
        information[np.ix_(variances, variances)] += whole[np.ix_(halves, halves)] / 2
        # Near the end of its range a parameter has no average information, but its slope turns.
        ridge = np.where(self._angles, self._idle(point.theta) + 1e-6 + abs(point.gradient) / 2, 0)
        information += np.diag(np.maximum(-point.bend, 0) + ridge)
        # A level's rows have its third derivative, as far as the effects do not absorb it.
        third = -2 * np.nan_to_num(whole.diagonal() / apart.diagonal())[:-1] ** 3 * apart[:-1, -2]
        third[model.sds.start : -2] = third[-1] = 0
        return information, third


class _Point(NamedTuple):
    theta: Floats
    settled: Settled
    gradient: Floats
    bend: Floats
    """The part of the Hessian's diagonal that comes from an sd's being squared, or an angle's cosine."""
    u: Floats
    pull: Floats
    slopes: "list[_Slope]"


def _one_step_on(sites: Sites, settled: Settled) -> tuple[Floats, Floats, float]:
    """Return the mean of u, each row's d1 and the gradient in var, once the new sites have pulled."""
    field, weight, (tau, _, by_var, shift) = sites.field, sites.weight, settled.found
    entries, _, loads = field.links[0]
    push = np.bincount(
        entries.ravel(), (loads * (weight * settled.miss)).ravel(), field.factor.size
    )
    change = field.factor.solve(push[None])
    lost = tau * field.seen(change)[0]
    pull = settled.pull + settled.miss - lost
    return field.mean + change[0], pull, np.einsum("i,i", weight, by_var - lost * (pull + shift))


class _Slope(NamedTuple):
    """How one parameter moves its effect: the k-th, which has these rows of the loads."""

    k: int
    rows: slice
    of_loads: Floats | None
    of_precision: Floats | None
    """Halved on the diagonal, as the links are of one triangle."""


def _slopes(field: Field, theta: Floats) -> Iterator[_Slope]:
    """A tiny imaginary step gives derivatives to full precision."""
    first = 0
    for k, effect in enumerate(field.effects):
        rows, own = slice(first, first + effect.width), theta[field.parameters[k]]
        for p, there in enumerate(own + _TINY * np.eye(own.size)):
            if p in effect.in_precision:
                yield _Slope(
                    k,
                    rows,
                    None,
                    effect.precision(there).imag * field.priors[k].halves / _TINY.imag,
                )
            else:
                yield _Slope(
                    k,
                    rows,
                    mixed(effect.mixing(there).imag / _TINY.imag, field.views[0][k].values),
                    None,
                )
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
    for k, rows, of_loads, of_precision in slopes:
        if of_precision is None:
            gradient.append((of_loads * by_load[rows]).sum())
        else:
            prior, (i, j), mean = field.priors[k].factor, field.priors[k].links, u[field.spans[k]]
            lost = prior.covariances()[prior.places]
            lost -= field.covariances[field.prior_places[k]] + mean[i] * mean[j]
            gradient.append(np.einsum("k,k", of_precision, lost))
    return gradient


def _working(field: Field, slopes: Sequence[_Slope], u: Floats, pull: Floats) -> Iterator[Floats]:
    """Yield the derivative of the covariance of f in each parameter, times the rows' pulls."""
    entries, _, loads = field.links[0]
    for k, rows, of_loads, of_precision in slopes:
        prior, span = field.priors[k], field.spans[k]
        local, mean = entries[rows] - span.start, u[span]
        if of_precision is None:
            direct = (of_loads * mean[local]).sum(axis=0)
            if len(local) == 1:  # The other half is the same.
                yield 2 * direct
                continue
            push = np.bincount(local.ravel(), (of_loads * pull).ravel(), mean.size)
        else:
            direct, (i, j) = 0, prior.links
            push = -np.bincount(i, of_precision * mean[j], mean.size) - np.bincount(
                j, of_precision * mean[i], mean.size
            )
        yield direct + (loads[rows] * prior.factor.solve(push[None])[0][local]).sum(axis=0)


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
