"""The probability of a count of x or more, which censoring and truncation are built on."""

import numpy as np

from vebpm_py._common.arrays import Floats, floats
from vebpm_py._kernels.tail_mass import count_tail
from vebpm_py._model.marginal import marginal_terms
from vebpm_py._model.rowwise import apply
from vebpm_py._model.tables import rowwise_by_count


@np.errstate(divide="ignore", invalid="ignore")
def fill_log_tail(x: Floats, eta: Floats, var: Floats, out: Floats, upper: bool = True) -> None:
    """Fill log P(X >= x), or log P(X < x), for x > 0."""
    log_outer, slope = apply(count_tail, x, eta, var, outputs=2)
    log_outer = np.where(eta == -np.inf, -np.inf, np.minimum(log_outer, 0))
    rest = np.where(log_outer > -0.7, np.log(-np.expm1(log_outer)), np.log1p(-np.exp(log_outer)))
    out[:] = np.where((slope > 0) == upper, log_outer, rest)


def log_at_least(x: Floats, eta: Floats, var: float) -> Floats:
    """Return log P(X >= x) for vectors with x > 0."""

    def row(x: Floats, eta: Floats, out: Floats) -> None:
        fill_log_tail(x, eta, floats(var), out)

    return rowwise_by_count(row, x, eta)[0]


@np.errstate(invalid="ignore", over="ignore")
def survival_terms(x: Floats, eta: Floats, var: float) -> Floats:
    """Return log P(X >= x) and its derivatives, laid out as `marginal_terms` does for log p(x).

    The derivative of P(X >= x) in eta is x p(x), and it obeys the same heat equation, so every
    derivative follows from those of log p(x).
    """
    log_p, slope, by_var, _, slope_by_var, _ = marginal_terms(x, eta, var)
    value = log_at_least(x, eta, var)
    hazard = x * np.exp(log_p - value)
    drift = 0.5 * hazard * slope
    hazard_by_var = hazard * (by_var - drift)
    var_var = 0.5 * (hazard_by_var * slope + hazard * slope_by_var)
    return np.array([value, hazard, drift, hazard * (slope - hazard), hazard_by_var, var_var])
