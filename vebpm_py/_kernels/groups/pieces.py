"""Four Gaussians that stand for a distribution, and match its first four cumulants.

A normal variable z is split into overlapping pieces. Each is carried through a map whose slope is
exp(2 a z + 3 c z^2), where a sets the skew and c the tails. On the posteriors of levels, the ends
of a 95% interval are then right to about 0.02 sd.
"""

import numpy as np

from vebpm_py._kernels.elementary import exp
from vebpm_py._kernels.jit import Matrix, OutMatrix, inlined, kernel
from vebpm_py._kernels.lanes import (
    WIDTH,
    Lanes,
    any_of,
    at_least,
    at_most,
    load,
    spread,
    sqrt,
    store,
    where,
)

_OVERLAP = 0.42  # The share of the variance that is inside the pieces.
_Z, _WEIGHTS = np.polynomial.hermite_e.hermegauss(4)
_CENTRES = _Z * np.sqrt(1 - _OVERLAP)
SHARES = _WEIGHTS / _WEIGHTS.sum()


@inlined
def _fill(a: Lanes, c: Lanes, means: OutMatrix, widths: OutMatrix) -> tuple[Lanes, Lanes]:
    """Fill the pieces, standardised, and return their skew and excess kurtosis."""
    mean = second = third = fourth = spread(0)
    for k in range(4):
        z = _CENTRES[k]
        midway, slope = exp(z * (a + 0.75 * z * c)), exp(z * (2.0 * a + 3.0 * z * c))
        centre = z / 6 * (1.0 + 4.0 * midway + slope)
        store(means[k], 0, centre)
        store(widths[k], 0, _OVERLAP * slope * slope)
        mean += SHARES[k] * centre
    for k in range(4):
        d, v = load(means[k], 0) - mean, load(widths[k], 0)
        second += SHARES[k] * (d * d + v)
        third += SHARES[k] * d * (d * d + 3.0 * v)
        fourth += SHARES[k] * (d * d * (d * d + 6.0 * v) + 3.0 * v * v)
    scale = 1.0 / sqrt(second)
    for k in range(4):
        store(means[k], 0, (load(means[k], 0) - mean) * scale)
        store(widths[k], 0, load(widths[k], 0) * scale * scale)
    return third * scale / second, fourth / (second * second) - 3.0


@kernel
def standard_pieces(shapes: Matrix, means: OutMatrix, widths: OutMatrix) -> None:
    """Fill the pieces' means and variances, for mean 0, sd 1, and a skew and kurtosis."""
    own_means, own_widths = np.empty((4, WIDTH)), np.empty((4, WIDTH))
    for i in range(0, shapes.shape[1], WIDTH):
        skew, kurtosis = load(shapes[0], i), load(shapes[1], i)
        a = c = spread(0)
        for _ in range(40):
            own_skew, own_kurtosis = _fill(a, c, own_means, own_widths)
            by_skew, by_kurtosis = skew - own_skew, kurtosis - own_kurtosis
            moving = abs(by_skew) + abs(by_kurtosis) > 1e-5
            if not any_of(moving):
                break
            # A lane that has settled stays, so that no result depends on its neighbours.
            by_skew, by_kurtosis = where(moving, by_skew, 0.0), where(moving, by_kurtosis, 0.0)
            a = at_most(at_least(a + by_skew / (4.9 + 1.5 * abs(kurtosis)), -0.35), 0.35)
            step = (by_kurtosis - 2.0 * own_skew * by_skew) / (21.0 + 18.0 * abs(kurtosis))
            c = at_most(at_least(c + step, -0.04), 0.1)
        for k in range(4):
            store(means[k], i, load(own_means[k], 0))
            store(widths[k], i, load(own_widths[k], 0))
