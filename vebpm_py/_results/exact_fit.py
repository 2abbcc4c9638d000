"""The result of the exact fit, with the uncertainty of its prior."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers
from vebpm_py._data.checks import MAX_VAR, check_level, prior_values
from vebpm_py._results import uncertainty
from vebpm_py._results.fits import Fit, per_fit
from vebpm_py._solve.vector import VectorProblem


@dataclass(frozen=True, eq=False, repr=False)
class ExactFit(Fit):
    """A `Fit` that maximises the marginal likelihood.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_exact([0, 1, 0, 3, 12, 2, 0, 7])
    >>> round(fit.standard_error.var, 3), round(fit.overdispersion_test().statistic, 2)
    (1.712, 18.56)
    """

    exact = True

    @property
    def loglik(self) -> Numbers:
        """The log-likelihood."""
        return per_fit(self.problem, self.solution.value)

    @cached_property
    def standard_error(self) -> uncertainty.StandardErrors:
        """Standard errors of `mean`, `var` and `coef`; NaN where one does not apply."""
        errors = uncertainty.standard_errors(self.solution, np.isnan(self.held[0]))
        parts = errors[:, 0], errors[:, -1], errors[:, 1:-1]
        return uncertainty.StandardErrors(*(per_fit(self.problem, part) for part in parts))

    def confidence_interval(self, level: float = 0.95) -> uncertainty.ConfidenceIntervals:
        """Return profile-likelihood intervals of `mean`, `var` and `coef`.

        At var = 0 the interval for var starts at 0, and covers more often than `level`. A held
        parameter, and a fit that did not converge, get NaN.
        """
        check_level(level)
        ends = uncertainty.profile_intervals(self.problem, self.solution, self.held, level)
        parts = ends[:, 0], ends[:, -1], ends[:, 1:-1]
        mean, var, coef = (per_fit(self.problem, part) for part in parts)
        if len(self.shape) == 1:
            mean, var = tuple(mean.tolist()), tuple(var.tolist())
        return uncertainty.ConfidenceIntervals(mean, var, coef, level, self.coef_names)

    def overdispersion_test(self) -> uncertainty.OverdispersionTest:
        """Test var = 0 by the likelihood ratio. At var = 0 the statistic is 0 and `pvalue` is 1."""
        if not np.isnan(self.held[0, -1]):
            raise ValueError("var was held fixed, so there is no estimate of it to test")
        poisson = self._at_var(True, 0.0)
        found = uncertainty.overdispersion(self.solution.value, poisson, self.solution.theta[:, -1])
        return uncertainty.OverdispersionTest(*(per_fit(self.problem, part) for part in found))

    def profile(self, var: Numbers = None) -> uncertainty.Profile:
        """Return the profile log-likelihood and ELBO at these variances, or around the estimate."""
        if not isinstance(self.problem, VectorProblem):
            raise TypeError("a matrix has a profile for each column; use fit.column(j).profile()")
        var = self._profile_grid(self.problem) if var is None else var
        grid = np.atleast_1d(prior_values("var", var))
        loglik = np.concatenate([self._at_var(True, value) for value in grid])
        if self.problem.tails.rows:
            return uncertainty.Profile(grid, loglik, np.full(grid.size, np.nan))
        return uncertainty.Profile(
            grid, loglik, np.concatenate([self._at_var(False, value) for value in grid])
        )

    def _profile_grid(self, problem: VectorProblem) -> Floats:
        """Span three standard errors around both fits' variances, and include those."""
        peaks = [self.prior.var]
        if not problem.tails.rows:
            peaks.append(problem.solve(False, self.held).theta[0, -1])
        reach = 3 * self.standard_error.var
        if not reach > 0:
            upper = np.nan_to_num(self.confidence_interval().var[1], posinf=0)
            reach = max(2 * upper, self.prior.var / 2) or 1.0
        reach = max(reach, np.ptp(peaks) / 2)
        low, high = max(min(peaks) - reach, min(peaks) / 3), min(max(peaks) + reach, MAX_VAR)
        return np.union1d(np.linspace(low, high, 31), peaks)

    def _at_var(self, exact: bool, var: float) -> Floats:
        held = self.held.copy()
        held[:, -1] = var
        return self.problem.solve(exact, held).value

    def unseen(self, level: float = 0.95) -> uncertainty.Unseen:
        """Estimate how many units, such as species, a zero-truncated sample missed."""
        check_level(level)
        if not (isinstance(self.problem, VectorProblem) and self.problem.tails.zero_truncated):
            raise ValueError("unseen units exist only in a fit with zero_truncated=True")
        return uncertainty.unseen_units(self.problem, self.solution, np.isnan(self.held[0]), level)

    def _errors(self) -> dict[str, Any]:
        errors = self.standard_error
        by_name = {
            f"se_coef_{name}": errors.coef[..., j][()] for j, name in enumerate(self.coef_names)
        }
        return {"se_mean": errors.mean, "se_var": errors.var, **by_name}
