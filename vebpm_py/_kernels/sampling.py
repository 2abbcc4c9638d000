"""Exact draws from the posterior and along the path from q to it, by rejection.

The kernels turn uniform numbers into a draw, or into NaN for a rejection. They hold no random
state and use no quadrature.
"""

import math

from vebpm_py._kernels.elementary import log, log_from_zero
from vebpm_py._kernels.jit import OutVector, Vector, helper, kernel
from vebpm_py._kernels.lanes import WIDTH, Lanes, at_least, load, spread, store, where
from vebpm_py._kernels.shape import POINT_MASS, blend, drop, elbo_above_peak, reach


@helper
def _tangent(log_lam: Lanes, var: Lanes, side: float) -> tuple[Lanes, Lanes]:
    """Return where a tangent to drop(d), taken near drop = 1, meets 0; and 1 / its slope."""
    d = reach(log_lam, var, spread(1), spread(side))
    height, slope = drop(log_lam, var, d)
    return d - height / slope, 1.0 / abs(slope)


@helper
def _propose(log_lam: Lanes, var: Lanes, place: Lanes, test: Lanes) -> Lanes:
    """Draw d under an envelope that is flat between two exponential tails."""
    left, left_area = _tangent(log_lam, var, -1.0)
    right, right_area = _tangent(log_lam, var, 1.0)
    area = left_area + (right - left) + right_area
    below, above = place * area / left_area, (1.0 - place) * area / right_area
    log_envelope = log(where(below < 1.0, at_least(below, 1e-300), where(above < 1.0, above, 1.0)))
    flat = left + place * area - left_area
    d = where(above < 1.0, right - right_area * log_envelope, flat)
    d = where(below < 1.0, left + left_area * log_envelope, d)
    return where(log_from_zero(test) + log_envelope < -drop(log_lam, var, d)[0], d, math.nan)


@kernel
def posterior_draw(log_lam: Vector, var: Vector, place: Vector, test: Vector, d: OutVector) -> None:
    """Fill draws of mu - mode."""
    for i in range(0, d.size, WIDTH):
        prior_var = at_least(load(var, i), POINT_MASS)
        store(d, i, _propose(load(log_lam, i), prior_var, load(place, i), load(test, i)))


@kernel
def path_draw(
    log_lam: Vector,
    var: Vector,
    offset: Vector,
    v: Vector,
    time: Vector,
    place: Vector,
    test: Vector,
    estimate: OutVector,
) -> None:
    """Fill unbiased estimates of KL(q || p), for q = N(mode + offset, v).

    Each is log p(x, mu) - log q(mu) - ELBO(q), for mu drawn from q^(1 - T) p^T. Its variance can
    be huge near either end of the path, so T = 3 time^2 - 2 time^3 visits the ends more often and
    weighs them less.
    """
    for i in range(0, estimate.size, WIDTH):
        level, prior_var, m, spread_q = load(log_lam, i), load(var, i), load(offset, i), load(v, i)
        u = load(time, i)
        share = at_least(u * u * (3.0 - 2.0 * u), 1e-300)
        mode, blended_log_lam, blended_var = blend(level, prior_var, m, spread_q, share)
        d = mode + _propose(blended_log_lam, blended_var, load(place, i), load(test, i))
        log_q = -0.5 * ((d - m) * (d - m) / spread_q + log(spread_q / prior_var))
        gain = (
            -drop(level, prior_var, d)[0] - log_q - elbo_above_peak(level, prior_var, m, spread_q)
        )
        store(estimate, i, 6.0 * u * (1.0 - u) * gain)
