"""The result of the exact fit, with the uncertainty of its prior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers
from vebpm_py._data.checks import MAX_VAR, check_level, prior_values
from vebpm_py._model.likelihoods import EXACT, VARIATIONAL, Likelihood
from vebpm_py._results import uncertainty
from vebpm_py._results.fits import Fit, by_name
from vebpm_py._solve.solver import Solution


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

    _likelihood = EXACT

    @property
    def loglik(self) -> Numbers:
        """The log-likelihood."""
        return self._per_column(self._solution.value)

    def _by_parameter(self, values: Floats) -> list[Any]:
        """Split values in the order of the model's names into those of mean, var and coef."""
        return [self._per_column(part) for part in (values[:, 0], values[:, -1], values[:, 1:-1])]

    @cached_property
    def standard_error(self) -> uncertainty.StandardErrors:
        """Standard errors of `mean`, `var` and `coef`; NaN where one does not apply."""
        model, solution = self._model, self._solution
        errors = (np.sqrt(solution.variances) * model.units)[:, model.places]
        errors[~np.isfinite(model.estimates(solution.theta))] = np.nan
        return uncertainty.StandardErrors(*self._by_parameter(errors))

    def confidence_interval(self, level: float = 0.95) -> uncertainty.ConfidenceIntervals:
        """Return profile-likelihood intervals of `mean`, `var` and `coef`.

        At var = 0 the interval for var starts at 0, and covers more often than `level`. A held
        parameter, and a fit that did not converge, get NaN.
        """
        check_level(level)
        ends = self._solver.intervals(self._model, self._solution, uncertainty.z_score(level))
        mean, var, coef = self._by_parameter(ends)
        if len(self.shape) == 1:
            mean, var = tuple(mean.tolist()), tuple(var.tolist())
        return uncertainty.ConfidenceIntervals(mean, var, coef, level, self.coef_names)

    def overdispersion_test(self) -> uncertainty.OverdispersionTest:
        """Test var = 0 by the likelihood ratio. At var = 0 the statistic is 0 and `pvalue` is 1."""
        if "var" in self._model.held:
            raise ValueError("var was held fixed, so there is no estimate of it to test")
        gain = self._solution.value - self._maximum(EXACT, var=0.0).value
        found = uncertainty.overdispersion(np.where(self._solution.theta[:, -1] > 0, gain, 0))
        return uncertainty.OverdispersionTest(*map(self._per_column, found))

    def profile(self, var: Numbers = None) -> uncertainty.Profile:
        """Return the profile log-likelihood and ELBO at these variances, or around the estimate."""
        if len(self.shape) == 2:
            raise TypeError("a matrix has a profile for each column; use fit.column(j).profile()")
        grid = np.atleast_1d(prior_values("var", self._profile_grid() if var is None else var))
        loglik, elbo = np.full((2, grid.size), np.nan)
        for k, value in enumerate(grid):
            (loglik[k],) = self._maximum(EXACT, var=value).value
            if not self._model.ranges:
                (elbo[k],) = self._maximum(VARIATIONAL, var=value).value
        return uncertainty.Profile(grid, loglik, elbo)

    def _profile_grid(self) -> Floats:
        """Span three standard errors around both fits' variances, and include those."""
        peaks = [self.prior.var]
        if not self._model.ranges:
            peaks.append(self._maximum(VARIATIONAL).theta[0, -1])
        reach = 3 * self.standard_error.var
        if not reach > 0:
            upper = np.nan_to_num(self.confidence_interval().var[1], posinf=0)
            reach = max(2 * upper, self.prior.var / 2) or 1.0
        reach = max(reach, np.ptp(peaks) / 2)
        low, high = max(min(peaks) - reach, min(peaks) / 3), min(max(peaks) + reach, MAX_VAR)
        return np.union1d(np.linspace(low, high, 31), peaks)

    def _maximum(self, likelihood: Likelihood, **held: float) -> Solution:
        return self._solver.maximise(replace(self._model, likelihood=likelihood).holding(**held))

    def unseen(self, level: float = 0.95) -> uncertainty.Unseen:
        """Estimate how many units, such as species, a zero-truncated sample missed."""
        check_level(level)
        if not (self._model.ranges and self._model.ranges.zero_truncated):
            raise ValueError("unseen units exist only in a fit with zero_truncated=True")
        return uncertainty.unseen_units(self._model, self._solver, self._solution, level)

    def _errors(self) -> dict[str, Any]:
        errors = self.standard_error
        return by_name("se_", errors.mean, errors.var, errors.coef, self.coef_names)
