"""Priors that are mixtures of normals, fitted by exact likelihood."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers, frozen
from vebpm_py._common.display import Printable, number
from vebpm_py._common.workers import Workers
from vebpm_py._data.checks import Policy, is_dask
from vebpm_py._data.gauss_rule import positive_rows
from vebpm_py._data.inputs import as_counts
from vebpm_py._fit import read_problem
from vebpm_py._kernels.ascent import CONVERGED, MAX_ITER, NO_COUNTS
from vebpm_py._model.priors import MixturePrior
from vebpm_py._posterior.mixture import MixturePosterior
from vebpm_py._results.exact_fit import ExactFit
from vebpm_py._results.status import BY_CODE, Status, warn_of
from vebpm_py._solve.grids import FAMILIES, Grids, Weighed
from vebpm_py._solve.solution import Effort
from vebpm_py._solve.vector import VectorProblem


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
        title = f"Mixture fit ({self.family}) of {len(self.posterior):,} rows: {self.status}"
        gain = f"{self.loglik - self.normal.loglik:.2f} above one normal's"
        return f"{title}\n{self.prior!r}\n  loglik {number(self.loglik)}, which is {gain}"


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
    if family not in FAMILIES:
        raise ValueError(f'family must be "scale" or "nonparametric", got {family!r}')
    if is_dask(x):
        raise ValueError("fit_mixture is not supported with a Dask array; pass x.compute()")
    if len(as_counts(x).shape) == 2:
        raise ValueError("fit_mixture is not supported with a matrix; fit each column as a vector")
    effort, workers = Effort(tol, max_iter), Workers(threads, progress)
    problem = read_problem(
        x, s, weights, None, True, Policy(nan_policy, allow_fractional), workers, Effort()
    )
    assert isinstance(problem, VectorProblem) and problem.recorded
    normal = ExactFit.solve(problem, np.full((1, 2), np.nan))
    model, every = problem.model(normal.solution.theta[0]), problem.recorded.rows(slice(None))
    mean, var = normal.prior.mean, normal.prior.var
    single = MixturePrior(np.ones(1), np.array([mean]), np.array([var]), mean)
    found, code = Weighed(single, 0.0, np.zeros(1)), NO_COUNTS
    if normal.status != Status.NO_COUNTS:
        found = FAMILIES[family](Grids(positive_rows(every), mean, var, effort, workers))
        code = CONVERGED if len(found.trace) <= max_iter else MAX_ITER
    prior, gap, trace = found.prior, found.gap, found.trace
    posterior = MixturePosterior(model, prior)
    loglik = float(np.sum(every.weight * posterior.log_marginal, where=every.counted))
    if loglik < normal.loglik:  # By rounding, where one normal is the best mixture.
        prior, posterior, loglik = single, MixturePosterior(model, single), normal.loglik
    warn_of(np.array([code]), columns=False, stacklevel=2)
    return MixtureFit(
        prior,
        posterior,
        loglik,
        gap,
        family,
        BY_CODE[code],
        len(trace) - 1,
        frozen(trace),
        normal,
    )
