"""Nodes for any number of variances and correlations, by adaptive Gauss-Hermite quadrature.

Each parameter goes on a scale where its posterior is close to normal. A small rule is moved and
stretched until it matches the mean and covariance that it finds there (Naylor and Smith 1982).
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, hessian
from vebpm_py._solve.nodes import Nodes, refitted
from vebpm_py._solve.sd_nodes import SD_PRIOR_MEAN
from vebpm_py._solve.solution import Solution

_POWER = 0.4  # Of an sd whose posterior reaches 0. It makes a half-normal nearly symmetric.
_CLEAR_OF_ZERO = 2.5  # In standard errors.
_ROUNDS, _SETTLED, _TIGHT = 7, 0.35, 0.12
_LEAST_WEIGHT = 1e-3
_DRAWS = 4000


@dataclass(frozen=True, eq=False)
class Scales:
    """The free variances of one column: the log or a power of an sd, and log tan(angle / 2)^2."""

    places: Integers
    sines: Integers
    is_var: Booleans
    is_log: Booleans

    @classmethod
    def of(cls, model: Model, best: Solution) -> "Scales":
        places = np.array(model.free_variances, int)
        sines = np.array([model.parameter(j).sines if j in model.sds else 0 for j in places], int)
        is_var = places == model.size - 1
        clear = (
            best.theta[0, places] * (1 + is_var) > _CLEAR_OF_ZERO * best.variances[0, places] ** 0.5
        )
        return cls(places, sines, is_var, clear)

    @property
    def is_unbounded(self) -> Booleans:
        return self.is_log | (self.sines > 0)

    def z(self, theta: Floats) -> Floats:
        sd = np.where(self.is_var, theta**0.5, theta)
        own = np.where(self.is_log, np.log(sd), sd**_POWER)
        return np.where(self.sines, np.log(np.tan(theta / 2) ** 2), own)

    def theta(self, z: Floats) -> Floats:
        sd = np.where(self.is_log, np.exp(z), z.clip(0) ** (1 / _POWER)).clip(0, 50)
        return np.where(self.sines, 2 * np.arctan(np.exp(z / 2)), np.where(self.is_var, sd**2, sd))

    def log_prior(self, z: Floats) -> Floats:
        theta = self.theta(z)
        sd = np.where(self.is_var, theta**0.5, theta)
        own = np.log(sd) * np.where(self.is_log, 1, 1 - _POWER) - sd / SD_PRIOR_MEAN
        return np.where(self.sines, (self.sines + 1) * np.log(abs(np.sin(theta))), own).sum(axis=-1)  # type: ignore[no-any-return]


@cache
def _rule(size: int, fine: bool) -> tuple[Floats, Floats]:
    """Return points and weights for a standard normal: a product, or INLA's composite design."""
    if size < 3 or (fine and size == 3):
        z, weights = np.polynomial.hermite_e.hermegauss(
            (9, 7, 3)[size - 1] if fine else (5, 4)[size - 1]
        )
        weights = np.prod(list(product(weights, repeat=size)), axis=1)
        return np.array(list(product(z, repeat=size))), weights / weights.sum()
    corners = np.array(list(product((-1.0, 1.0), repeat=min(size, 4))))
    if size > 4:  # Orthogonal columns, and their mirror image.
        from scipy.linalg import hadamard

        half = hadamard(1 << (size - 1).bit_length())[:, :size]
        corners = np.vstack([half, -half]).astype(float)
    sphere = np.vstack([corners / size**0.5, np.eye(size), -np.eye(size)]) * (size + 2) ** 0.5
    weights = np.append(2, np.full(len(sphere), size / len(sphere))) / (size + 2)
    return np.vstack([np.zeros(size), sphere]), weights


def _first_guess(
    model: Model, best: Solution, scales: Scales, batch: Batch
) -> tuple[Floats, Floats]:
    """Return a mean and covariance, from the observed information where that applies."""
    expansion, (theta,), places = batch.expansion(model, best.theta[0]), best.theta, scales.places
    moved = np.isfinite(best.variances[0, :-1])
    covariance = np.zeros((theta.size, theta.size))
    covariance[np.ix_(moved, moved)] = np.linalg.inv(-hessian(expansion)[np.ix_(moved, moved)])
    own, errors = theta[places], np.sqrt(best.variances[0, places])
    at_zero = 1 / (abs(expansion[-2, -1]) + abs(expansion[-2, 0]) ** 0.5)
    errors = np.fmin(np.where(scales.is_var & ~(errors > 0), at_zero, errors), 1 + own)
    errors = np.where(scales.sines, errors.clip(0, 1), errors)
    start = np.where(scales.sines, own.clip(errors, np.pi - errors), np.maximum(own, 0.6 * errors))
    mean = scales.z(start)
    slopes = (scales.z(start * (1 + 1e-6)) - mean) / (1e-6 * start)
    spread = np.minimum(errors * slopes, np.where(scales.is_unbounded, 1.3, 0.3 * mean))
    inside = np.where(start == own, 1 / errors, 0)
    correlation = 0.97 * np.nan_to_num(
        covariance[np.ix_(places, places)] * np.outer(inside, inside)
    )
    np.fill_diagonal(correlation, 1)
    if np.linalg.eigvalsh(correlation)[0] <= 0.01:
        correlation = np.eye(places.size)
    return mean, correlation * np.outer(spread, spread)


@np.errstate(all="ignore")
def joint_nodes(
    model: Model, solution: Solution, wanted: Booleans, tilts: Floats, batch: Batch
) -> Nodes:
    """Refit a batch of one column at its nodes. One that is not wanted keeps its estimates."""
    best, chosen = solution[batch.columns], wanted[batch.columns]
    scales, theta = Scales.of(model, best), best.theta[:, None]
    if not (chosen[0] and scales.places.size):
        return refitted(model, best, chosen, tilts, batch, theta, np.ones((1, 1)))[0]
    mean, covariance = _first_guess(model, best, scales, batch)
    weigh = partial(_weighed, model, best, tilts, batch, scales)
    if scales.is_unbounded.all() and (covariance.diagonal() < _TIGHT**2).all():
        nodes = weigh((mean, covariance), fine=False)[0]
    else:
        for _ in range(_ROUNDS):
            nodes, z = weigh((mean, covariance), fine=False)
            shift, whiten = (
                nodes.weight[0] @ z - mean,
                np.linalg.inv(np.linalg.cholesky(covariance)),
            )
            found = np.cov(z.T, aweights=nodes.weight[0], bias=True).reshape(covariance.shape)
            stretch = np.log(np.linalg.eigvalsh(whiten @ found @ whiten.T)) / 2
            # Some of the old covariance stays, or weight on a few nodes would collapse the rule.
            mean, covariance = mean + shift, 0.9 * found + 0.15 * covariance
            if np.linalg.norm(whiten @ shift) < _SETTLED and abs(stretch).max() < _SETTLED:
                break
        # On a log scale the tails are heavier than a normal's.
        widths = np.where(scales.is_unbounded, 1.1, 1)
        nodes = weigh((mean, covariance * np.outer(widths, widths)), fine=True)[0]
    weight = np.where(nodes.weight > _LEAST_WEIGHT / nodes.weight.size, nodes.weight, 0)
    return replace(nodes, weight=weight / weight.sum())


def _weighed(
    model: Model,
    best: Solution,
    tilts: Floats,
    batch: Batch,
    scales: Scales,
    normal: tuple[Floats, Floats],
    fine: bool,
) -> tuple[Nodes, Floats]:
    """Place a rule for a normal distribution, and weigh its nodes by the posterior over that."""
    (points, weight), root = _rule(scales.places.size, fine), np.linalg.cholesky(normal[1])
    z, theta = normal[0] + points @ root.T, best.theta[:, None].repeat(len(points), axis=1)
    theta[0, :, scales.places] = scales.theta(z).T
    logs = np.log(weight) + (points**2).sum(axis=1) / 2 + scales.log_prior(z)
    nodes, found = refitted(
        model, best, np.ones(1, bool), tilts, batch, theta, 1.0 * (logs > -np.inf)[None]
    )
    logs = logs + found[0]
    weight = np.exp(logs - logs.max()) if logs.max() > -np.inf else weight
    return replace(nodes, weight=weight[None] / weight.sum()), z


@np.errstate(all="ignore")
def draws_of(nodes: Nodes, solution: Solution) -> Floats:
    """Return columns x draws of theta, whose variances have the nodes' covariance and skew."""
    from scipy.special import ndtri

    draws, rng = solution.theta[:, None].repeat(_DRAWS, axis=1), np.random.default_rng(0)
    even = ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
    for column in np.flatnonzero(np.count_nonzero(nodes.weight, axis=1) > 1):
        scales, used = (
            Scales.of(nodes.model, solution[column : column + 1]),
            nodes.weight[column] > 0,
        )
        z, weight = (
            scales.z(nodes.theta[column, used][:, scales.places]),
            nodes.weight[column, used],
        )
        mean = weight @ z
        sd = np.sqrt(weight @ (z - mean) ** 2)
        apart = (z - mean) / sd
        ranks = (
            (rng.standard_normal((_DRAWS, weight.size)) * weight**0.5 @ apart)
            .argsort(axis=0)
            .argsort(axis=0)
        )
        normal, skew = even[ranks], (weight @ apart**3).clip(-1, 1)
        draws[column][:, scales.places] = 1e-12 + scales.theta(
            mean + sd * (normal + skew / 6 * (normal**2 - 1))
        )
    return draws
