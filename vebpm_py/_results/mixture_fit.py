"""The fit of a prior that is a mixture of normals."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vebpm_py._common.arrays import frozen
from vebpm_py._common.display import number
from vebpm_py._data.gauss_rule import positive_rows
from vebpm_py._model.likelihoods import EXACT
from vebpm_py._model.priors import MixturePrior
from vebpm_py._posterior.fitted import observations_of
from vebpm_py._posterior.mixture import MixturePosterior
from vebpm_py._posterior.observations import Observations
from vebpm_py._results.exact_fit import ExactFit
from vebpm_py._results.fits import Fit
from vebpm_py._results.status import Status
from vebpm_py._solve.grids import FAMILIES, Grids, Weighed


@dataclass(frozen=True, eq=False, repr=False)
class MixtureFit(Fit):
    """The `Fit` that `fit_mixture` returns.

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
    family : str

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_mixture([0] * 50 + [9, 12, 10, 11] * 10, family="nonparametric")
    >>> fit.converged, fit.loglik > fit.normal.loglik + 20
    (True, True)
    """

    prior: MixturePrior  # type: ignore[assignment]
    loglik: float
    gap: float
    family: str
    normal: ExactFit

    _likelihood = EXACT

    @classmethod
    def _beside(cls, normal: ExactFit, family: str, tol: float, max_iter: int) -> Self:
        """Fit a mixture to the data of one normal."""
        mean, var, data = normal.prior.mean, normal.prior.var, normal._solver.data
        single = MixturePrior(np.ones(1), np.array([mean]), np.array([var]), mean)
        found, status, every = Weighed(single, 0.0, np.zeros(1)), normal.status, data.rows()
        if status != Status.NO_COUNTS:
            grids = Grids(positive_rows(every), mean, var, tol, max_iter, data.counts.workers)
            found = FAMILIES[family](grids)
            status = Status.CONVERGED if len(found.trace) <= max_iter else Status.MAX_ITER
        rows = observations_of(data.counts, normal._model, normal._solution.theta)
        posterior = MixturePosterior(rows, found.prior)
        loglik = float(np.sum(every.weight * posterior.log_marginal, where=every.counted))
        if 0 < normal.loglik - loglik <= found.gap + 1e-10 * abs(loglik):
            # One normal is the best mixture, and the weights stopped within their gap of it.
            posterior, loglik = MixturePosterior(rows, single), normal.loglik
        ending = status, status == Status.CONVERGED, len(found.trace) - 1, frozen(found.trace)
        hidden = {name: vars(normal)[name] for name in ("_model", "_solver", "_solution")}
        fit = cls(
            posterior.prior, normal.coef, *ending, loglik, found.gap, family, normal, **hidden
        )
        vars(fit)["posterior"] = posterior
        return fit

    def _posterior(self, rows: Observations, *_: Any) -> MixturePosterior:
        return MixturePosterior(rows, self.prior)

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
