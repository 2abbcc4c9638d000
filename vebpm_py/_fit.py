"""The two fits of a normal prior: one ascent with two row functions."""

from typing import Any, TypeVar

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers
from vebpm_py._common.workers import Workers
from vebpm_py._data.checks import NO_ROWS_LEFT, Policy, check_indexes, is_dask, prior_values
from vebpm_py._data.design import read_design
from vebpm_py._data.inputs import as_counts, is_on_disk, read_matrix, read_vector
from vebpm_py._model.priors import Prior
from vebpm_py._results.exact_fit import ExactFit
from vebpm_py._results.fits import Fit, VariationalFit
from vebpm_py._results.status import warn_of
from vebpm_py._solve.columns import ColumnsProblem, Problem, columns_problem
from vebpm_py._solve.solution import Effort
from vebpm_py._solve.vector import VectorProblem, vector_problem

F = TypeVar("F", bound=Fit)

Start = Prior | Fit | tuple[Numbers, Numbers] | None


def fit_variational(
    x: Numbers,
    s: Numbers = None,
    *,
    mean: Numbers = None,
    var: Numbers = None,
    weights: Numbers = None,
    covariates: Numbers = None,
    nan_policy: str = "raise",
    allow_fractional: bool = False,
    start: Start = None,
    tol: float | None = None,
    max_iter: int = 200,
    threads: int | None = None,
    progress: bool | None = None,
) -> VariationalFit:
    """Fit x_i ~ Poisson(s_i exp(mu_i)), mu_i ~ N(mean, var), with Gaussian q(mu_i) = N(m_i, v_i).

    This finds the global maximum of the ELBO. On low counts its var is too low however many rows
    there are; `check` says by how much, and `fit_exact` has no such bias.

    Parameters
    ----------
    x : array_like
        Counts: a vector, or a matrix with observations in rows, whose columns each get a prior.
        It may be a list, a NumPy, pandas, polars, SciPy sparse or Dask object, or a memory map.
    s : array_like, optional
        The exposure of each row, which multiplies its rate. The default is 1.
    mean, var : float, optional
        Hold that parameter at this value, or for a matrix at one value per column.
    weights : array_like, optional
        How many observations each row stands for.
    covariates : array_like or data frame, optional
        n x k, with no intercept column: mu_i ~ N(mean + z_i . coef, var). Text and categorical
        columns get an indicator for each level after the first.
    nan_policy : {"raise", "omit"}
        An omitted row keeps its place, and its posterior is the prior.
    allow_fractional : bool
        Accept counts that are not whole.
    start : Prior, Fit or (mean, var), optional
        Climb from here first. The search for a higher maximum still runs.
    tol : float, optional
        Stop when Newton's step, relative to the prior's scale, is below this. That step is taken,
        so about tol^2 of error remains. The default is 1e-7, or 1e-5 when each step costs a pass
        over more than 100,000 rows.
    max_iter : int
        The most Newton steps.
    threads : int, optional
        The default is every core. Results do not depend on it.
    progress : bool, optional
        Show a progress bar. The default shows one for long work in a terminal or notebook.

    Returns
    -------
    VariationalFit

    Examples
    --------
    >>> fit = fit_variational([0, 1, 0, 3, 12, 2, 0, 7])
    >>> round(fit.prior.var, 4), round(fit.elbo, 4)
    (1.8444, -18.364)
    >>> fit.posterior.mean[:3].round(3)
    array([-0.85 , -0.075, -0.85 ])
    """
    settings = (
        Policy(nan_policy, allow_fractional),
        Workers(threads, progress),
        Effort(tol, max_iter),
    )
    problem = read_problem(x, s, weights, covariates, mean is None, *settings)
    return _fit(VariationalFit, problem, mean, var, start)


def fit_exact(
    x: Numbers,
    s: Numbers = None,
    *,
    mean: Numbers = None,
    var: Numbers = None,
    weights: Numbers = None,
    covariates: Numbers = None,
    zero_truncated: bool = False,
    censored: Numbers = None,
    nan_policy: str = "raise",
    allow_fractional: bool = False,
    start: Start = None,
    tol: float | None = None,
    max_iter: int = 200,
    threads: int | None = None,
    progress: bool | None = None,
) -> ExactFit:
    """Fit x_i ~ Poisson(s_i exp(mu_i)), mu_i ~ N(mean, var), by maximum marginal likelihood.

    Parameters
    ----------
    x, s, mean, var, weights, covariates
        As for `fit_variational`.
    zero_truncated : bool
        Units with a count of 0 were never recorded, as with species. Vectors only.
    censored : array_like of bool, optional
        Where true, that row's count is "x or more". Vectors only.
    nan_policy, allow_fractional, start, tol, max_iter, threads, progress
        As for `fit_variational`.

    Returns
    -------
    ExactFit

    Examples
    --------
    >>> fit_exact([0, 1, 0, 3, 12, 2, 0, 7], s=[1, 2, 0.5, 1, 4, 1, 2, 2])
    Exact fit of 8 rows: converged
            estimate  std. error
      mean    0.1874      0.4866
      var     0.6818      0.7955
      loglik -16.5124
    """
    settings = (
        Policy(nan_policy, allow_fractional),
        Workers(threads, progress),
        Effort(tol, max_iter),
    )
    problem = read_problem(
        x, s, weights, covariates, mean is None, *settings, zero_truncated, censored
    )
    return _fit(ExactFit, problem, mean, var, start)


def both_fits(fit: Fit) -> tuple[VariationalFit, ExactFit]:
    """Return the variational and the exact fit of the same data, one of which is given."""
    if not isinstance(fit, Fit):
        raise TypeError(
            f"expected the result of fit_variational or fit_exact, got {type(fit).__name__}"
        )
    if isinstance(fit.problem, VectorProblem) and fit.problem.tails.rows:
        raise ValueError("zero_truncated and censored fits have no variational counterpart")
    variational = (
        fit if isinstance(fit, VariationalFit) else VariationalFit.solve(fit.problem, fit.held)
    )
    return variational, fit if isinstance(fit, ExactFit) else ExactFit.solve(fit.problem, fit.held)


def read_problem(
    x: Numbers,
    s: Numbers,
    weights: Numbers,
    covariates: Numbers,
    intercept: bool,
    policy: Policy,
    workers: Workers,
    effort: Effort,
    zero_truncated: bool = False,
    censored: Numbers = None,
) -> Problem:
    """Check the data and summarise it."""
    check_indexes(x=x, s=s, weights=weights, covariates=covariates, censored=censored)
    labels, x = getattr(x, "columns", None), as_counts(x)
    given = {
        "zero_truncated": zero_truncated,
        "censored": censored is not None,
        "covariates": covariates is not None,
    }
    extras = [name for name, used in given.items() if used]
    if extras:
        _refuse_unsupported(x, extras)
    design = None if covariates is None else read_design(covariates, x.shape[0], policy)
    if len(x.shape) == 2:
        return columns_problem(
            read_matrix(x, s, weights, policy, workers), effort, design, intercept, labels
        )
    source = read_vector(x, s, weights, policy, workers, copy=bool(extras))
    problem = vector_problem(source, effort, design, intercept, zero_truncated, censored)
    if not (problem.summary.has_rows or problem.tails.rows):
        raise ValueError(NO_ROWS_LEFT)
    return problem


def _refuse_unsupported(x: Any, extras: list[str]) -> None:
    if is_dask(x):
        raise ValueError(f"{extras[0]} is not supported with a Dask array; pass x.compute()")
    if len(x.shape) == 2 and extras != ["covariates"]:
        raise ValueError(f"{extras[0]} is not supported with a matrix; fit each column as a vector")
    if len(x.shape) == 2 and is_on_disk(x):
        raise ValueError("covariates are not supported with a matrix on disk; read it into memory")


def _fit(
    kind: type[F],
    problem: Problem,
    mean: Numbers,
    var: Numbers,
    start: Start,
) -> F:
    held = _theta(problem, mean, var, "")
    if (held[:, 0] == -np.inf).any():
        raise ValueError("mean = -inf cannot be held: it makes every rate 0")
    fit = kind.solve(problem, held, _start(problem, start))
    warn_of(fit.solution.status, isinstance(problem, ColumnsProblem), stacklevel=3)
    return fit


def _theta(problem: Problem, mean: Numbers, var: Numbers, prefix: str) -> Floats:
    """Return theta for each column, with NaN for what was not given."""
    width = problem.shape[1] if len(problem.shape) == 2 else 1
    theta = np.full((width, len(problem.coding.names) + 2), np.nan)
    for j, name, value in ((0, "mean", mean), (-1, "var", var)):
        if value is not None:
            values = prior_values(name, value)
            if values.shape not in ((), (width,)):
                per_column = f" or one for each of the {width} columns" * (width > 1)
                raise ValueError(
                    f"{prefix}{name} must be one number{per_column}, but has shape {values.shape}"
                )
            theta[:, j] = values
    return theta


def _start(problem: Problem, start: Start) -> Floats | None:
    if start is None:
        return None
    if (
        isinstance(start, Fit)
        and start.coef_names == problem.coding.names
        and start.shape[1:] == problem.shape[1:]
    ):
        return start.solution.theta
    prior = start.prior if isinstance(start, Fit) else start
    if not isinstance(prior, Prior):
        if not isinstance(prior, tuple | list) or len(prior) != 2:
            raise TypeError(f"start must be a Prior, a fit or (mean, var), got {start!r}")
        prior = Prior(*prior)
    return _theta(problem, prior.mean, prior.var, "start's ")
