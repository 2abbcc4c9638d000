"""Priors that are mixtures of normals, fitted by exact likelihood."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from vebpm_py.arrays import Floats, Numbers, frozen
from vebpm_py.data.checks import Policy, is_dask
from vebpm_py.data.gauss_rule import positive_rows
from vebpm_py.data.inputs import as_counts
from vebpm_py.data.rows import Rows
from vebpm_py.display import Printable, number
from vebpm_py.fitting.normal import read_problem
from vebpm_py.fitting.results import ExactFit
from vebpm_py.fitting.simplex import Weights, best_weights
from vebpm_py.fitting.solution import Effort
from vebpm_py.fitting.status import Status, warn_of
from vebpm_py.fitting.vector import VectorProblem
from vebpm_py.kernels.ascent import CONVERGED, MAX_ITER, NO_COUNTS
from vebpm_py.posterior.marginal import marginal_terms
from vebpm_py.posterior.mixture import MixturePosterior
from vebpm_py.priors import MixturePrior
from vebpm_py.workers import Workers

MAX_DISTINCT_ROWS = 2_000_000

_MOST_COMPONENTS = 120


@dataclass(frozen=True, eq=False, repr=False)
class MixtureFit(Printable):
    """The result of `fit_mixture`.

    Attributes
    ----------
    prior : MixturePrior
        The components with a weight above 0.
    posterior : MixturePosterior
        It also has ``prob_above`` and ``prob_below`` the prior's centre.
    loglik : float
    gap : float
        No other weights on the same grid gain more than this many nats.
    normal : ExactFit
        The best single normal, for comparison.
    family, status, n_iter, trace

    Examples
    --------
    >>> fit = fit_mixture([0] * 50 + [9, 12, 10, 11] * 10, family="nonparametric")
    >>> fit.converged, fit.loglik > fit.normal.loglik + 20
    (True, True)
    """

    prior: MixturePrior
    posterior: MixturePosterior
    loglik: float
    gap: float
    family: str
    status: Status
    n_iter: int
    trace: Floats
    normal: ExactFit
    coef: Floats = field(default_factory=lambda: np.empty(0))

    @property
    def converged(self) -> bool:
        """Whether the gap is within tolerance."""
        return self.status == Status.CONVERGED

    def to_dict(self) -> dict[str, Any]:
        """Return the estimates by name."""
        prior = {
            name: getattr(self.prior, name)
            for name in ("mean", "var", "centre", "weights", "means", "variances")
        }
        return prior | {
            name: getattr(self, name)
            for name in ("loglik", "gap", "family", "status", "converged", "n_iter")
        }

    def __repr__(self) -> str:
        return (
            f"Mixture fit ({self.family}) of {len(self.posterior):,} rows: {self.status}\n{self.prior!r}\n"
            f"  loglik {number(self.loglik)}, which is {self.loglik - self.normal.loglik:.2f} above one normal's"
        )


def fit_mixture(
    x: Numbers,
    s: Numbers = None,
    *,
    family: str = "scale",
    weights: Numbers = None,
    nan_policy: str = "raise",
    allow_fractional: bool = False,
    tol: float = 1e-10,
    max_iter: int = 200,
    threads: int | None = None,
    progress: bool | None = None,
) -> MixtureFit:
    """Fit x_i ~ Poisson(s_i exp(mu_i)) with a mixture of normals as the prior on mu.

    The grid of components comes from the data and includes the best single normal, so the
    log-likelihood is never below that of `fit_exact`.

    Parameters
    ----------
    x, s, weights, nan_policy, allow_fractional, max_iter, threads, progress
        As for `fit_variational`, but x is a vector that is not in Dask.
    family : {"scale", "nonparametric"}
        A point mass and normals around one estimated centre, or narrow normals along a grid,
        which can take any shape.
    tol : float
        The KKT gap at which to stop, in nats per observation.

    Returns
    -------
    MixtureFit

    Examples
    --------
    >>> fit = fit_mixture([5, 4, 6, 5, 3, 5, 7, 4, 60], family="scale")
    >>> fit.posterior.prob_above[[0, -1]].round(1)
    array([0., 1.])
    """
    if family not in ("scale", "nonparametric"):
        raise ValueError(f'family must be "scale" or "nonparametric", got {family!r}')
    if is_dask(x) or (np.ndim(x) == 2 and len(as_counts(x).shape) == 2):
        kind = (
            "a Dask array; pass x.compute()"
            if is_dask(x)
            else "a matrix; fit each column as a vector"
        )
        raise ValueError(f"fit_mixture is not supported with {kind}")
    effort, workers = Effort(tol, max_iter), Workers(threads, progress)
    problem = read_problem(
        x, s, weights, None, True, Policy(nan_policy, allow_fractional), workers, Effort()
    )
    assert isinstance(problem, VectorProblem) and problem.recorded
    normal = ExactFit.solve(problem, np.full((1, 2), np.nan))
    model, every = problem.model(normal.solution.theta[0]), problem.recorded.rows(slice(None))
    mean, var = normal.prior.mean, normal.prior.var
    single = MixturePrior(np.ones(1), np.array([mean]), np.array([var]), mean)
    prior, gap, trace, code = single, 0.0, np.zeros(1), NO_COUNTS
    if normal.status != Status.NO_COUNTS:
        solver = _Solver(positive_rows(every), mean, var, effort, workers)
        prior, found, trace = solver.scale() if family == "scale" else solver.nonparametric()
        gap, code = found.gap, CONVERGED if len(trace) <= max_iter else MAX_ITER
    posterior = MixturePosterior(model, prior)
    loglik = float(np.sum(every.weight * posterior.log_marginal))
    if loglik < normal.loglik:  # By rounding, where one normal is the best mixture.
        prior, posterior, loglik = single, MixturePosterior(model, single), normal.loglik
    warn_of(np.array([code]), columns=False, stacklevel=2)
    return MixtureFit(
        prior,
        posterior,
        loglik,
        gap,
        family,
        list(Status)[code],
        len(trace) - 1,
        frozen(trace),
        normal,
    )


@dataclass(frozen=True, eq=False)
class _Solver:
    """Chooses a family's grid around the best single normal, N(mean, var), and weighs it."""

    rows: Rows
    mean: float
    var: float
    effort: Effort
    workers: Workers

    def __post_init__(self) -> None:
        if len(self.rows) > MAX_DISTINCT_ROWS:
            raise ValueError(
                f"fit_mixture is limited to {MAX_DISTINCT_ROWS:,} rows after compression, and these "
                f"counts are so large and varied that {len(self.rows):,} remain; fit a sample"
            )

    def _seen(self) -> tuple[Floats, Floats, Floats]:
        """Return the raw log rate, the count and the weight of the rows with a count above 0."""
        rows = self.rows[self.rows.x > 0]
        return np.log(rows.x) - rows.log_s, rows.x, rows.weight

    def _weigh(
        self, means: Floats, variances: Floats, centre: float | None
    ) -> tuple[MixturePrior, Weights, Floats, float]:
        """Return the best prior on a grid, its weights, its trace and its slope in a shift."""
        rows = self.rows
        likelihood = np.empty((means.size, len(rows)))
        slopes = np.empty((means.size if centre is not None else 0, len(rows)))

        def fill(k: int) -> None:
            terms = marginal_terms(rows.x, means[k] + rows.log_s, variances[k])
            likelihood[k], slopes[k : k + 1] = terms[:2]

        self.workers.map(fill, range(means.size))
        top = likelihood.max(axis=0)
        likelihood -= top
        np.exp(np.maximum(likelihood, -300, out=likelihood), out=likelihood)
        found = best_weights(likelihood, rows.weight, self.effort.tolerance(), self.effort.max_iter)
        used = found.values > 0
        slope = (
            np.einsum("k,kr,kr,r->", found.values, likelihood, slopes, found.pull)
            if slopes.size
            else 0
        )
        centre = float(found.values @ means) if centre is None else centre
        prior = MixturePrior(
            frozen(found.values[used]), frozen(means[used]), frozen(variances[used]), centre
        )
        return prior, found, np.array(found.trace) + rows.weight @ top, float(slope)

    def nonparametric(self) -> tuple[MixturePrior, Weights, Floats]:
        rates, counts, weight = self._seen()
        # Zeros ask for mass below every raw rate.
        low = min(rates.min(), self.mean) - (2.0 if (self.rows.x == 0).any() else 0.0)
        high = max(rates.max(), self.mean)
        sharpest = np.quantile(counts, 0.9, weights=weight, method="inverted_cdf")
        spacing = max(min(0.2, 0.5 / np.sqrt(sharpest)), (high - low) / _MOST_COMPONENTS)
        means = np.arange(low - spacing, high + 1.5 * spacing, spacing)
        variances = np.full(means.size, (spacing / 2) ** 2)
        return self._weigh(np.append(means, self.mean), np.append(variances, self.var), None)[:3]

    def scale(self) -> tuple[MixturePrior, Weights, Floats]:
        from scipy.optimize import brentq

        rates, counts, weight = self._seen()
        widest = min(2 * max(abs(rates - self.mean).max(), np.sqrt(self.var), 0.5), 30.0)
        narrowest = max(0.2 / np.sqrt(1 + counts.max()), widest / 2**12)
        ladder = widest**2 / 2 ** np.arange(int(2 * np.log2(widest / narrowest)) + 1)
        variances = np.unique([0.0, self.var, *ladder])

        @cache
        def at(centre: float) -> tuple[MixturePrior, Weights, Floats, float]:
            tried.append(centre)
            return self._weigh(np.full(variances.size, centre), variances, centre)

        # The likelihood can have a peak wherever rates cluster, so look along them first.
        tried: list[float] = []
        spots = np.quantile(rates, np.arange(1, 8) / 8, weights=weight, method="inverted_cdf")
        pooled = (
            np.log(weight @ counts / (self.rows.weight @ np.exp(self.rows.log_s + self.mean)))
            + self.mean
        )
        centre = max([self.mean, float(pooled), *spots.tolist()], key=lambda spot: at(spot)[2][-1])
        direction, stride = np.sign(at(centre)[3]), max(narrowest, 0.1 * np.sqrt(self.var))
        for _ in range(12):
            ahead = centre + direction * stride
            if at(ahead)[3] * direction <= 0:
                brentq(lambda spot: at(spot)[3], centre, ahead, xtol=1e-8) if direction else None
                break
            centre, stride = ahead, 2 * stride
        return max((at(spot) for spot in tried), key=lambda result: result[2][-1])[:3]
