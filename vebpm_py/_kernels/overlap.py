"""Where a Gaussian q meets the exact posterior, and how much mass their geometric mean has."""

from vebpm_py._kernels.elementary import exp, log
from vebpm_py._kernels.jit import OutVector, Vector, helper, kernel
from vebpm_py._kernels.lanes import (
    WIDTH,
    Lanes,
    at_least,
    at_most,
    load,
    spread,
    sqrt,
    store,
    where,
)
from vebpm_py._kernels.quadrature import integrate
from vebpm_py._kernels.shape import blend, drop

_REACH = 8.5  # Standard deviations of q; min(q, p) has no mass beyond.
_HALVINGS = 30  # The overlap's error is quadratic in a crossing's.

_Pair = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]


@helper
def _log_ratio(pair: _Pair, d: Lanes, order: int) -> Lanes:
    """Return log p - log q at d, or its derivative."""
    log_lam, var, offset, v, constant = pair
    height, slope = drop(log_lam, var, d)
    pull = (d - offset) / v
    return pull - slope if order else 0.5 * pull * (d - offset) - height + constant


@helper
def _root(pair: _Pair, order: int, low: Lanes, high: Lanes, rising: float) -> Lanes:
    """Bisect where the function is monotone. With no root, end at the side nearest to one."""
    for _ in range(_HALVINGS):
        middle = 0.5 * (low + high)
        short = rising * _log_ratio(pair, middle, order) < 0.0
        low, high = where(short, middle, low), where(short, high, middle)
    return 0.5 * (low + high)


@kernel
def crossings(
    log_lam: Vector,
    var: Vector,
    offset: Vector,
    v: Vector,
    log_mass: Vector,
    first: OutVector,
    second: OutVector,
    third: OutVector,
) -> None:
    """Fill three values of d between which q - p keeps its sign.

    log p - log q is convex and then concave, so it falls, rises and falls, each at most once.
    """
    for i in range(0, first.size, WIDTH):
        level, prior_var, m, spread_q = load(log_lam, i), load(var, i), load(offset, i), load(v, i)
        pair = level, prior_var, m, spread_q, 0.5 * log(spread_q / prior_var) - load(log_mass, i)
        low, high = m - _REACH * sqrt(spread_q), m + _REACH * sqrt(spread_q)
        inflection = log(at_least(1.0 / spread_q - 1.0 / prior_var, 1e-300)) - level
        inflection = at_most(at_least(inflection, low), high)
        trough = _root(pair, 1, low, inflection, 1.0)
        crest = _root(pair, 1, inflection, high, -1.0)
        store(first, i, _root(pair, 0, low, trough, -1.0))
        store(second, i, _root(pair, 0, trough, crest, 1.0))
        store(third, i, _root(pair, 0, crest, high, -1.0))


@kernel
def affinity(
    log_lam: Vector, var: Vector, offset: Vector, v: Vector, log_mass: Vector, out: OutVector
) -> None:
    """Fill the integral of sqrt(q p)."""
    for i in range(0, out.size, WIDTH):
        level, prior_var, m, spread_q = load(log_lam, i), load(var, i), load(offset, i), load(v, i)
        mode, blended_log_lam, blended_var = blend(level, prior_var, m, spread_q, spread(0.5))
        depth = drop(level, prior_var, mode)[0] + 0.5 * (mode - m) * (mode - m) / spread_q
        widths = log((blended_var / prior_var) * (blended_var / spread_q))
        mass = integrate(blended_log_lam, blended_var, False)[0] - 0.5 * load(log_mass, i)
        store(out, i, exp(mass + 0.25 * widths - 0.5 * depth))
