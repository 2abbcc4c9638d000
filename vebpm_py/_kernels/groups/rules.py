"""Where each group's posterior lies, and a rule that integrates it to 1e-6 or so.

A group's log-likelihood f(b) is concave, and its curvature grows with b, at a `pace` from 0 to 1.
At 1 it is the likelihood of one Poisson count. A posterior that is close to normal takes a few
Gauss-Hermite nodes. Any other takes the trapezoid rule, which resolves a cliff.
"""

import math

import numpy as np

from vebpm_py._kernels.calls import call
from vebpm_py._kernels.elementary import exp, log
from vebpm_py._kernels.groups.sums import Block
from vebpm_py._kernels.jit import Matrix, OutMatrix, OutVector, at, inlined, merged
from vebpm_py._kernels.lanes import WIDTH, any_of, at_least, at_most, load, spread, store, where
from vebpm_py._kernels.q_step import centre
from vebpm_py._kernels.row_terms import Tables
from vebpm_py._kernels.sweep import Compiled

HIGHEST_ETA = 150.0
"""Any higher, and the terms of a Poisson count would overflow."""

_MOST_HERMITE = 20
_HERMITE = np.zeros((2, _MOST_HERMITE + 1, _MOST_HERMITE))
for _size in range(1, _MOST_HERMITE + 1):
    _z, _weights = np.polynomial.hermite_e.hermegauss(_size)
    _HERMITE[:, _size, :_size] = _z, np.log(_weights) + _z**2 / 2

_DEPTH = 18.0  # Nats below its peak at which a posterior ends.
_GAUSSIAN_BAND, _CLIFF_BAND = 6.2, 13.5  # As in `quadrature`, for that depth.
_EVEN = 16.0  # Nodes are evenly spaced this far from the mode, and then widen.
_LEAST_PACE, _BOLD_PASSES, _MOST_PASSES = 0.05, 6, 100
_USES = 3.0  # The rule's nodes will fall close to each row's place at the mode.


@merged
def find_modes(
    block: Block,
    pooled: Matrix,
    model: Compiled,
    tables: Tables,
    sd: float,
    var: float,
    terms: OutMatrix,
) -> OutMatrix:
    """Return each group's mode of b, the curvature and pace of its likelihood there, and a bound on
    that curvature anywhere.

    Each step solves exactly for the Poisson count that has f's first three derivatives.
    """
    edges, x, eta, weight, _, _ = block
    found, slopes, shifted = (
        np.empty((4, edges.size - 1)),
        np.empty(edges.size - 1),
        np.empty(x.size),
    )
    modes, curvatures, paces, prior = found[0], found[1], found[2], spread(sd * sd)
    for g in range(0, modes.size, WIDTH):
        store(modes, g, centre(load(pooled[0], g), load(pooled[1], g), prior, spread(0))[2])
    for attempt in range(_MOST_PASSES):
        for group in range(modes.size):
            for i in range(edges[group], edges[group + 1]):
                shifted[at(i)] = min(eta[at(i)] + modes[group], HIGHEST_ETA)
        call(model[1], (model[0], x, shifted, var, tables, _USES, terms))
        for group in range(modes.size):
            first = second = third = rows = 0.0
            for i in range(edges[group], edges[group + 1]):
                own, slope, bend = weight[at(i)], terms[1, at(i)], terms[3, at(i)]
                first += own * slope
                rows += own
                second += own * bend
                third += own * 2 * (terms[4, at(i)] - slope * bend)
            slopes[group], curvatures[group], paces[group] = first, -second, -third
            found[3, group] = rows / var
        settled = True
        for g in range(0, modes.size, WIDTH):
            mode, slope = load(modes, g), load(slopes, g)
            curvature = at_least(load(curvatures, g), 1e-280)
            pace = at_least(at_most(load(paces, g) / curvature, 1.0), _LEAST_PACE)
            store(paces, g, pace)
            if attempt >= _BOLD_PASSES:  # These steps cannot overshoot by much.
                pace = where(prior * slope > mode, 1.0, _LEAST_PACE)
            lam = curvature / (pace * pace)
            _, _, shift = centre(
                slope / pace + lam, log(lam) - pace * mode, prior * pace * pace, spread(0)
            )
            step = shift / pace - mode
            curvature *= exp(pace * step)
            store(modes, g, mode + step)
            store(curvatures, g, curvature)
            # A step leaves an error of its cube, which must be small beside the posterior's sd.
            cube = step * step * step
            settled &= not any_of(
                (abs(step) > 0.7) | (cube * cube * (1.0 + prior * curvature) > 16.0 * prior)
            )
        if settled:
            break
    return found


@inlined
def place_nodes(
    found: Matrix, group: int, sd: float, extra: int, nodes: OutVector, logs: OutVector
) -> int:
    """Fill the nodes in u, and the logs of their weights under its prior; return how many."""
    mode, curvature, pace = found[0, group], found[1, group], found[2, group]
    spread_u = 1 / math.sqrt(1 + sd * sd * curvature)
    width, middle = sd * spread_u, mode / sd if sd else 0.0
    # Fitted to simulated groups: the median error is 1e-8, and the largest 3e-6.
    needed = extra + 4.1 + width * (2 + 26 * pace**0.9 * (curvature * width * width) ** 0.7)
    if not (width > 1 or needed > _MOST_HERMITE):
        size = int(needed) if needed > 0 else 1  # NaN passes on to the objective.
        scale = math.log(spread_u / math.sqrt(2 * math.pi))
        for k in range(size):
            nodes[k] = u = middle + spread_u * _HERMITE[0, size, k]
            logs[k] = _HERMITE[1, size, k] + scale - 0.5 * u * u
        return size
    band, even = math.hypot(_GAUSSIAN_BAND / width, _CLIFF_BAND), _EVEN
    smooth = _GAUSSIAN_BAND * math.sqrt(abs(found[3, group]) + 1 / (sd * sd))
    if smooth < band:  # A large var leaves no cliff.
        band, even = smooth, max(_EVEN, 10 * width)
    step = 2 * math.pi / band / even
    # To the left the curvature falls no faster than a Poisson count's, and to the right it rises.
    ramp = (_DEPTH + math.sqrt(2 * _DEPTH * curvature)) / curvature
    reach, most = math.sqrt(2 * _DEPTH), nodes.size / 2 - 1
    left = int(min(most, math.asinh(min(reach * sd, ramp) / even) / step)) + 1
    size = left + int(min(most, math.asinh(reach * width / even) / step)) + 1
    scale = step * even / sd / math.sqrt(2 * math.pi)
    for k in range(size):
        growth = math.exp((k - left) * step)
        nodes[k] = u = middle + 0.5 * (growth - 1 / growth) * even / sd
        logs[k] = math.log(0.5 * (growth + 1 / growth) * scale) - 0.5 * u * u
    return size
