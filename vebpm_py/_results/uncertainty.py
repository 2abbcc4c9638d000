"""How well the exact likelihood determines the prior."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Numbers, floats
from vebpm_py._common.display import Printable, number, table
from vebpm_py._data.checks import MAX_MEAN, MAX_VAR
from vebpm_py._kernels.ascent import BOUNDARY, MAX_ITER, UNBOUNDED
from vebpm_py._model.survival import survival_terms
from vebpm_py._results.status import has_converged
from vebpm_py._solve.columns import Problem
from vebpm_py._solve.solution import Solution
from vebpm_py._solve.vector import VectorProblem


@dataclass(frozen=True, eq=False)
class StandardErrors:
    """Standard errors from the observed information; NaN where one does not apply.

    None applies to a held parameter, to a fit that did not converge, or to var when it is 0.
    """

    mean: Numbers
    var: Numbers
    coef: Floats


@dataclass(frozen=True, eq=False, repr=False)
class ConfidenceIntervals(Printable):
    """Profile-likelihood intervals, each as (low, high) along its last axis."""

    mean: Numbers
    var: Numbers
    coef: Floats
    level: float
    coef_names: tuple[str, ...]

    def __repr__(self) -> str:
        title = f"{100 * self.level:g}% profile-likelihood intervals"
        if np.ndim(self.mean) > 1:
            first = [(j, *self.mean[j], *self.var[j]) for j in range(min(len(self.mean), 5))]
            header = "column", "mean low", "mean high", "var low", "var high"
            return f"{title} of {len(self.mean):,} columns\n{table([header, *first])}"
        names, ends = ("mean", *self.coef_names, "var"), (self.mean, *self.coef, self.var)
        rows = [(name, *pair) for name, pair in zip(names, ends, strict=True)]
        return f"{title}\n{table([('', 'low', 'high'), *rows])}"


@dataclass(frozen=True, eq=False)
class OverdispersionTest:
    """The likelihood-ratio test of var = 0, whose null is half 0 and half chi-squared(1)."""

    statistic: Numbers
    pvalue: Numbers


@dataclass(frozen=True, eq=False)
class Profile:
    """The log-likelihood and the ELBO at each variance, maximised over the other parameters."""

    var: Floats
    loglik: Floats
    elbo: Floats


@dataclass(frozen=True, repr=False)
class Unseen(Printable):
    """How many units, such as species, had a count of 0 and were never recorded."""

    observed: float
    unseen: float
    total: float
    standard_error: float
    interval: tuple[float, float]
    """For the total."""
    level: float

    def __repr__(self) -> str:
        observed, unseen, total, low, high = (
            number(v, 0) for v in (self.observed, self.unseen, self.total, *self.interval)
        )
        interval = f"{100 * self.level:g}% interval {low} to {high}"
        return f"{observed} observed + {unseen} unseen = {total} in all ({interval})"


def normal_quantile(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def covariance(solution: Solution, free: Booleans) -> Floats:
    """Return the inverse observed information of each column, with 0 for what was not estimated."""
    moving = np.tile(free, (len(solution.theta), 1))
    moving[:, -1] &= solution.status != BOUNDARY
    both, identity = moving[:, :, None] & moving[:, None, :], np.eye(free.size)
    information = np.where(both, -solution.expansion[:, 1:, 1:], identity)
    sound = has_converged(solution.status) & (np.linalg.slogdet(information)[0] > 0)
    inverse = np.linalg.inv(np.where(sound[:, None, None], information, identity)) * both
    inverse[~sound] = np.nan
    return solution.basis @ inverse @ solution.basis.transpose(0, 2, 1)


def standard_errors(solution: Solution, free: Booleans) -> Floats:
    variances = covariance(solution, free).diagonal(axis1=1, axis2=2)
    return np.sqrt(np.where(variances > 0, variances, np.nan))


def overdispersion(loglik: Floats, poisson_loglik: Floats, var: Floats) -> tuple[Floats, Floats]:
    statistic = np.where(var == 0, 0.0, np.maximum(2 * (loglik - poisson_loglik), 0))
    tail = 0.5 * np.vectorize(math.erfc)(np.sqrt(statistic / 2))
    return statistic, np.where(statistic == 0, 1.0, tail)


def profile_intervals(problem: Problem, best: Solution, held: Floats, level: float) -> Floats:
    """Return columns x parameters x (low, high), with NaN where there is no interval."""
    free, ends = np.isnan(held[0]), np.full((*best.theta.shape, 2), np.nan)
    z, errors = normal_quantile(level), standard_errors(best, free)
    for j in np.flatnonzero(free).tolist():
        # At var = 0 there is no standard error; the curvature's size still gives a scale.
        fallback = 1 / np.sqrt(np.maximum(abs(best.expansion[:, -1, -1]), 1e-6))
        reach = z * np.where(errors[:, j] > 0, errors[:, j], fallback)
        for k, side in enumerate((-1, 1)):
            ends[:, j, k] = _profile_end(problem, best, held, j, z, side, reach)
    return ends


@np.errstate(invalid="ignore", divide="ignore")
def _profile_end(
    problem: Problem, best: Solution, held: Floats, j: int, z: float, side: int, reach: Floats
) -> Floats:
    """Solve sqrt(2 drop in loglik) = z, which is nearly linear, by Newton's method in a bracket."""
    estimate, held = best.theta[:, j], np.broadcast_to(held, best.theta.shape).copy()
    if j == held.shape[1] - 1:
        limit = problem.tails.var_limit if isinstance(problem, VectorProblem) else MAX_VAR
        room, beyond = (estimate, 0.0) if side < 0 else (limit - estimate, np.inf)
    else:
        room, beyond = np.maximum(MAX_MEAN * best.basis[:, j, j], 100 * reach), side * np.inf
    pending = has_converged(best.status)
    end, near, far = np.array([np.nan, 0, np.inf])[:, None].repeat(estimate.size, axis=1)
    distance = reach
    for _ in range(100):
        if not pending.any():
            break
        distance = np.minimum(distance, room)
        held[:, j] = np.where(pending, estimate + side * distance, 0)
        found = problem.solve(True, held, only=pending)
        root = np.sqrt(np.maximum(2 * (best.value - found.value), 0))
        root[found.status == MAX_ITER] = np.inf  # Too far out to solve, so come back.
        near, far = np.where(root < z, (distance, far), (near, distance))
        slope = -side * found.expansion[:, 0, j + 1] / found.basis[:, j, j]
        newton = np.where(
            (slope > 0) & (root < np.inf), distance + (z - root) * root / slope, np.inf
        )
        # Where var runs off to its limit, the profile is higher than can be computed.
        is_open = ((root < z) & (distance == room)) | (found.status == UNBOUNDED)
        close = abs(newton - distance) < 1e-5 * distance
        end[pending] = np.where(
            is_open, beyond, estimate + side * np.where(close, newton, distance)
        )[pending]
        end[pending & (found.status == MAX_ITER)] = np.nan
        pending = pending & ~(is_open | close | (far - near < 1e-9 * distance))
        sound = (near < newton) & (newton < np.minimum(far, 4 * distance))
        distance = np.where(sound, newton, np.minimum((near + far) / 2, 4 * distance))
    return end  # type: ignore[no-any-return]


def unseen_units(problem: VectorProblem, best: Solution, free: Booleans, level: float) -> Unseen:
    """Weigh each observed unit by 1 / P(seen), with Chao's log-normal interval for the rest."""
    (theta,), (rows, *_) = best.theta, problem.tails.rows
    design = rows.design if rows.design.size else np.empty((len(rows), 0))
    weight = -np.broadcast_to(rows.weight, len(rows))
    observed = float(weight.sum())
    if not has_converged(best.status)[0]:
        return Unseen(observed, math.nan, math.nan, math.nan, (math.nan, math.nan), level)
    eta = theta[0] + design @ theta[1:-1] + rows.log_s
    log_seen, by_eta, by_var = survival_terms(floats(1), eta, theta[-1])[:3]
    odds = np.expm1(-log_seen)
    units = weight * (1 + odds)
    gradient = -np.array([units @ by_eta, *(units * by_eta) @ design, units @ by_var])
    # Which units were seen is random too, apart from the error in the prior.
    error = math.sqrt(units @ odds + gradient @ covariance(best, free)[0] @ gradient)
    unseen = float(weight @ odds)
    factor = (
        math.exp(normal_quantile(level) * math.sqrt(math.log1p((error / unseen) ** 2)))
        if unseen
        else 1
    )
    interval = observed + unseen / factor, observed + unseen * factor
    return Unseen(observed, unseen, observed + unseen, error, interval, level)
