"""The results of fitting a normal prior."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from vebpm_py.arrays import Floats, Numbers, frozen
from vebpm_py.data.checks import MAX_VAR, Policy, check_level, prior_values
from vebpm_py.data.design import read_design
from vebpm_py.display import Printable, number, table
from vebpm_py.distribution import PoissonLogNormal
from vebpm_py.fitting import uncertainty
from vebpm_py.fitting.columns import ColumnsProblem, Problem
from vebpm_py.fitting.solution import Solution
from vebpm_py.fitting.status import BY_CODE, MEANING, Status
from vebpm_py.fitting.vector import VectorProblem
from vebpm_py.kernels.ascent import BOUNDARY
from vebpm_py.posterior.base import Posterior
from vebpm_py.posterior.exact import exact_posterior
from vebpm_py.posterior.gaussian import variational_posterior
from vebpm_py.priors import Prior

_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Printable):
    """What both fits return. For a matrix, each field gains a first axis, one entry per column.

    Attributes
    ----------
    prior : Prior
        With covariates, ``prior.mean`` is the intercept.
    posterior : Posterior
    coef : ndarray
        The covariates' coefficients, in the order of `coef_names`; empty without covariates.
    status : Status
    converged : bool
    n_iter : int
        Newton steps on all rows in the final climb. The search for its start is not counted.
    trace : ndarray
        The objective before the first step and after each; padded with NaN for a matrix.
    """

    prior: Prior
    posterior: Posterior
    coef: Floats
    status: Any
    converged: Numbers
    n_iter: Numbers
    trace: Floats
    # What follow-up work needs to solve the problem again. These are not a stable interface.
    problem: Problem = field(kw_only=True)
    solution: Solution = field(kw_only=True)
    held: Floats = field(kw_only=True)

    exact: ClassVar[bool]

    @classmethod
    def solve(cls, problem: Problem, held: Floats, start: Floats | None = None) -> Self:
        """Maximise this kind of fit's objective over the parameters that are NaN in `held`."""
        return cls._report(problem, problem.solve(cls.exact, held, start), held)

    @classmethod
    def _report(cls, problem: Problem, solution: Solution, held: Floats) -> Self:
        theta, codes, n_iter = solution.theta, solution.status, solution.n_iter
        mean, var, *fields = (
            _per_fit(problem, values)
            for values in (
                *(theta[:, 0], theta[:, -1], theta[:, 1:-1], BY_CODE[codes], codes <= BOUNDARY),
                *(n_iter, solution.trace[:, : n_iter.max() + 1]),
            )
        )
        posterior = problem.posterior(cls.exact, solution)
        return cls(
            Prior(mean, var), posterior, *fields, problem=problem, solution=solution, held=held
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of x."""
        return self.problem.shape

    @property
    def coef_names(self) -> tuple[str, ...]:
        """The names of the covariates; a category gives ``name[level]`` for each later level."""
        return self.problem.coding.names

    @property
    def column_names(self) -> list[Any]:
        """The names of a matrix's columns, or their positions."""
        problem = self.problem
        if not isinstance(problem, ColumnsProblem):
            return [0]
        return list(range(self.shape[1]) if problem.labels is None else problem.labels)

    def with_column_names(self, names: Sequence[Any]) -> Self:
        """Return the fit of a matrix with its columns named."""
        if not isinstance(self.problem, ColumnsProblem) or len(names) != self.shape[1]:
            raise ValueError(f"{len(names)} names do not match the columns of shape {self.shape}")
        return replace(self, problem=replace(self.problem, labels=list(names)))

    def column(self, j: int | str) -> Self:
        """Return the fit of one column of a matrix, by position or name, as that of a vector."""
        if not isinstance(self.problem, ColumnsProblem):
            raise TypeError("this is the fit of a vector, which has no columns")
        if isinstance(j, str) and self.column_names.count(j) != 1:
            raise ValueError(f"{self.column_names.count(j)} columns are called {j!r}")
        j = self.column_names.index(j) if isinstance(j, str) else range(self.shape[1])[j]
        held = np.broadcast_to(self.held, self.solution.theta.shape)[j : j + 1]
        return self._report(self.problem.column(j), self.solution[j : j + 1], held)

    def predictive(self, s: Numbers = 1, *, covariates: Numbers = None) -> PoissonLogNormal:
        """Return the distribution of the counts of new rows, under the fitted prior."""
        mean, s = self._new_rows(s, covariates)
        return PoissonLogNormal(mean, self.prior.var, s)

    def posterior_for(
        self, x: Numbers, s: Numbers = 1, *, covariates: Numbers = None, **options: Any
    ) -> Posterior:
        """Return the posterior of new rows under the fitted prior; options as `exact_posterior`."""
        mean, s = self._new_rows(s, covariates)
        build = exact_posterior if self.exact else variational_posterior
        return build(x, s, mean=mean, var=self.prior.var, **options)

    def _new_rows(self, s: Numbers, covariates: Numbers) -> tuple[Numbers, Numbers]:
        if (covariates is None) == bool(self.coef_names):
            expected = f"the covariates {self.coef_names}" if self.coef_names else "no covariates"
            raise ValueError(f"this fit has {expected}, and covariates= of new rows must match")
        if len(self.shape) == 2 and np.ndim(s) == 1:
            s = np.asarray(s)[:, None]
        if covariates is None:
            return self.prior.mean, s
        design = read_design(covariates, None, Policy(), self.problem.coding)
        return self.prior.mean + design.values @ self.coef.T, s

    def to_dict(self) -> dict[str, Any]:
        """Return the estimates by name: numbers for a vector, arrays for a matrix."""
        coefficients = {
            f"coef_{name}": self.coef[..., j][()] for j, name in enumerate(self.coef_names)
        }
        objective = {
            "loglik" if self.exact else "elbo": _per_fit(self.problem, self.solution.value)
        }
        ending = {"status": self.status, "converged": self.converged, "n_iter": self.n_iter}
        return {
            "mean": self.prior.mean,
            "var": self.prior.var,
            **coefficients,
            **self._errors(),
            **objective,
            **ending,
        }

    def _errors(self) -> dict[str, Any]:
        return {}

    def to_frame(self) -> Any:
        """Return `to_dict` as a pandas data frame, with a row for each column of x."""
        import pandas as pd

        frame = pd.DataFrame(self.to_dict(), index=self.column_names)
        frame["status"] = pd.Categorical(list(map(str, frame["status"])), list(map(str, Status)))
        return frame

    def __repr__(self) -> str:
        kind, fields = "Exact" if self.exact else "Variational", self.to_dict()
        objective = "loglik" if self.exact else "elbo"
        if len(self.shape) == 2:
            tally = ", ".join(
                f"{count:,} {status}" for status, count in Counter(self.status).most_common()
            )
            shown = [
                name for name in ("mean", "var", "se_var", objective, "status") if name in fields
            ]
            rows = zip(self.column_names[:_SHOWN], *(fields[name] for name in shown), strict=False)
            title = f"{kind} fit of {self.shape[0]:,} rows x {self.shape[1]:,} columns: {tally}"
            return f"{title}\n{table([('column', *shown), *rows])}" + "\n  ..." * (
                self.shape[1] > _SHOWN
            )
        names = ("mean", *self.coef_names, "var")
        errors = self._error_column()
        notes = ["held" if given else "" for given in ~np.isnan(self.held[0])]
        rows = zip(
            ["", *names], ["estimate", *self.solution.theta[0]], *errors, ["", *notes], strict=True
        )
        lines = [f"{kind} fit of {self.shape[0]:,} rows: {self.status}", table(list(rows))]
        lines.append(f"  {objective} {number(fields[objective])}")
        if self.status in MEANING:
            no_error = "; it has no standard error there" * (
                self.exact and self.status == "boundary"
            )
            lines.append(f"  Note: {MEANING[self.status]}{no_error}.")
        return "\n".join(lines)

    def _error_column(self) -> list[list[Any]]:
        return []


def _per_fit(problem: Problem, values: Any) -> Any:
    """Drop the axis of columns from the results of a vector."""
    if isinstance(problem, ColumnsProblem):
        return frozen(values)
    return frozen(values[0]) if values.ndim > 1 else values.item()


@dataclass(frozen=True, eq=False, repr=False)
class VariationalFit(Fit):
    """A `Fit` that maximises the ELBO. It has no standard errors, as its var is biased low.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> vb.fit_variational([0, 1, 0, 3, 12, 2, 0, 7])
    Variational fit of 8 rows: converged
            estimate
      mean    0.3486
      var     1.8444
      elbo -18.3640
    """

    exact = False

    @property
    def elbo(self) -> Numbers:
        """The lower bound on the log-likelihood, with every constant."""
        return _per_fit(self.problem, self.solution.value)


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
        return _per_fit(self.problem, self.solution.value)

    @cached_property
    def standard_error(self) -> uncertainty.StandardErrors:
        """Standard errors of `mean`, `var` and `coef`; NaN where one does not apply."""
        errors = uncertainty.standard_errors(self.solution, np.isnan(self.held[0]))
        parts = errors[:, 0], errors[:, -1], errors[:, 1:-1]
        return uncertainty.StandardErrors(*(_per_fit(self.problem, part) for part in parts))

    def confidence_interval(self, level: float = 0.95) -> uncertainty.ConfidenceIntervals:
        """Return profile-likelihood intervals of `mean`, `var` and `coef`.

        At var = 0 the interval for var starts at 0, and covers more often than `level`. A held
        parameter, and a fit that did not converge, get NaN.
        """
        check_level(level)
        ends = uncertainty.profile_intervals(self.problem, self.solution, self.held, level)
        parts = ends[:, 0], ends[:, -1], ends[:, 1:-1]
        mean, var, coef = (_per_fit(self.problem, part) for part in parts)
        if len(self.shape) == 1:
            mean, var = tuple(mean.tolist()), tuple(var.tolist())
        return uncertainty.ConfidenceIntervals(mean, var, coef, level, self.coef_names)

    def overdispersion_test(self) -> uncertainty.OverdispersionTest:
        """Test var = 0 by the likelihood ratio. At var = 0 the statistic is 0 and `pvalue` is 1."""
        if not np.isnan(self.held[0, -1]):
            raise ValueError("var was held fixed, so there is no estimate of it to test")
        poisson = self._at_var(True, 0.0)
        found = uncertainty.overdispersion(self.solution.value, poisson, self.solution.theta[:, -1])
        return uncertainty.OverdispersionTest(*(_per_fit(self.problem, part) for part in found))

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

    def _error_column(self) -> list[list[Any]]:
        errors = self.standard_error
        column = ["std. error", errors.mean, *errors.coef, errors.var]
        return (
            [column, ["z", "", *(f"{z:.2f}" for z in self.coef / errors.coef), ""]]
            if self.coef.size
            else [column]
        )
