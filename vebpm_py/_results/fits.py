"""The results of fitting a normal prior."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers, frozen
from vebpm_py._common.display import Printable
from vebpm_py._data.checks import Policy
from vebpm_py._data.design import read_design
from vebpm_py._model.priors import Prior
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.distribution import PoissonLogNormal
from vebpm_py._posterior.exact import exact_posterior
from vebpm_py._posterior.gaussian import variational_posterior
from vebpm_py._results.printing import describe_columns, describe_vector
from vebpm_py._results.status import BY_CODE, Status, has_converged
from vebpm_py._solve.columns import ColumnsProblem, Problem
from vebpm_py._solve.solution import Solution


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

    Examples
    --------
    >>> import vebpm_py as vb
    >>> vb.fit_exact([0, 1, 0, 3, 12, 2, 0, 7]).converged
    True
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
            per_fit(problem, values)
            for values in (
                *(theta[:, 0], theta[:, -1], theta[:, 1:-1], BY_CODE[codes], has_converged(codes)),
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
        if np.isnan(self.prior.mean).any():
            raise ValueError("some columns have no estimate; use fit.column(j) for the others")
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
        objective = {"loglik" if self.exact else "elbo": per_fit(self.problem, self.solution.value)}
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
        kind = "Exact" if self.exact else "Variational"
        if len(self.shape) == 2:
            return describe_columns(kind, self.shape, self.column_names, self.to_dict())
        return describe_vector(
            kind, self.shape[0], self.coef_names, ~np.isnan(self.held[0]), self.to_dict()
        )


def per_fit(problem: Problem, values: Any) -> Any:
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
        return per_fit(self.problem, self.solution.value)
