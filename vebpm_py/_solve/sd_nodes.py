"""The coefficients refitted at many values of sd, for averaging over the prior."""

import math

import numpy as np

from vebpm_py._common.arrays import Booleans
from vebpm_py._kernels.jit import (
    Cube,
    Matrix,
    OutCube,
    OutFlags,
    OutMatrix,
    OutVector,
    helper,
    kernel,
)
from vebpm_py._kernels.spans import rows_of
from vebpm_py._solve.coordinate_ascent import CONVERGED, Objective, ascend
from vebpm_py._solve.newton import Rules, copy, eliminate, move_var, variance_of
from vebpm_py._solve.peaks import Setup

SD_PRIOR_MEAN = 2.0
REACH = 24
"""The most steps of the walk on either side."""

_DEPTH = 14.0  # Nats below its peak at which the posterior of sd ends.
_TOL, _STEPS = 0.1, 60


@helper
def _refit(
    objective: Objective,
    theta: OutVector,
    free: Booleans,
    scales: OutVector,
    expansion: OutMatrix,
    work: OutMatrix,
) -> float:
    """Maximise over the coefficients, and return the log of Laplace's integral over them.

    `work` is left as the eliminated expansion.
    """
    trace, rules = np.empty(_STEPS + 1), Rules(scales[0], scales[1], math.inf, _TOL, _STEPS)
    status, n_iter = ascend(objective, theta, free, rules, expansion, trace)
    copy(expansion, work)
    eliminate(work, theta, free, rules.flat)
    value = trace[n_iter]
    for j in range(free.size - 1):
        value -= 0.5 * math.log(-work[j, 0]) if free[j] else 0.0
    return value if status == CONVERGED else -math.inf


@kernel
def walk_columns(
    setup: Setup,
    var_limit: float,
    solution: tuple[Matrix, OutFlags, OutMatrix],
    grids: OutMatrix,
    logs: OutMatrix,
) -> None:
    """Fill the log-likelihood of sd, in even steps of u = asinh(sd / sqrt(resolution)).

    The walk goes out from the estimate as far as the posterior reaches. A column's grid is its
    step and the number of its middle point. One whose var is NaN is passed over.
    """
    (columns, rest), (thetas, frees, scales) = setup, solution
    expansion, work, at_best = np.empty((3, *rest[-2].shape))
    theta = np.empty(thetas.shape[1])
    for k in range(len(thetas)):
        best, objective, unit = (
            thetas[k],
            Objective(rows_of(columns, k), *rest),
            math.sqrt(scales[k, 0]),
        )
        if math.isnan(best[-1]):
            continue
        copy(best, theta)
        _refit(objective, theta, frees[k], scales[k], expansion, at_best)
        error = 1 / (abs(at_best[-2, -1]) + math.sqrt(abs(at_best[-2, 0])))
        middle = math.asinh(math.sqrt(best[-1]) / unit)
        # Two standard errors suit a parabola. Near 0 the curve is a quartic, and needs less.
        step = 2 * (math.asinh(math.sqrt(best[-1] + error) / unit) - middle)
        step = min(step, 0.5 * min(math.asinh(math.sqrt(error) / unit), 1.0))
        finished = False
        while not finished:
            logs[k].fill(math.nan)
            grids[k, 0], grids[k, 1], peak, finished = step, np.rint(middle / step), -math.inf, True
            for side in (1, -1):
                copy(best, theta)
                copy(at_best, work)
                for at in range(REACH + min(side, 0), REACH + side * (REACH + 1), side):
                    u = step * (grids[k, 1] + at - REACH)
                    sd = unit * math.sinh(u)
                    if u < 0 or sd * sd > var_limit:
                        break
                    move_var(work, theta, frees[k], sd * sd)
                    value = _refit(objective, theta, frees[k], scales[k], expansion, work)
                    if not value > -math.inf:
                        break
                    logs[k, at], height = value, value + u - sd / SD_PRIOR_MEAN
                    peak, rivals = max(peak, height), scales[k, 2] <= sd * sd <= scales[k, 3]
                    if height < peak - _DEPTH and abs(at - REACH) > 2 and not rivals:
                        break
                else:
                    finished = step > 4
            step *= 2


@kernel
def refit_columns(
    setup: Setup,
    solution: tuple[Matrix, OutFlags, OutMatrix],
    tilts: Matrix,
    nodes: OutCube,
    expansions: OutCube,
) -> None:
    """Fill the coefficients and the expansion at each node whose var is not NaN."""
    (columns, rest), (thetas, frees, scales) = setup, solution
    work, theta = np.empty(rest[-2].shape), np.empty(thetas.shape[1])
    for k in range(len(thetas)):
        objective, started = Objective(rows_of(columns, k), *rest), False
        copy(tilts[k], objective.tilt)
        copy(thetas[k], theta)
        for node in range(nodes.shape[1]):
            if not math.isnan(nodes[k, node, -1]):
                if started:
                    move_var(work, theta, frees[k], nodes[k, node, -1])
                theta[-1], out = nodes[k, node, -1], expansions[k * nodes.shape[1] + node]
                started = _refit(objective, theta, frees[k], scales[k], out, work) > -math.inf
                copy(theta, nodes[k, node])


@kernel
def spreads(
    expansions: Cube, frees: OutFlags, axes: tuple[int, int], loads: Matrix, out: OutCube
) -> None:
    """Describe the posterior of each row of loads . theta, at each node.

    Fill its variance by Laplace, and then the scale and skew of its two widest parts along the
    `axes` of theta. Each part is log-gamma, with shape 1 / skew^2.
    """
    work, contrast = np.empty(expansions.shape[1:]), np.zeros(loads.shape[1])
    for node in range(len(expansions)):
        own, free = expansions[node], frees[node]
        copy(own, work)
        eliminate(work, contrast, free, 0.0)
        for i in range(len(loads)):
            copy(loads[i], contrast)
            first = second = first_skew = second_skew = 0.0
            for j in range(*axes):
                if contrast[j] and own[j, 0] < 0:
                    sd = 1 / math.sqrt(-own[j, 0])
                    scale, skew = contrast[j] * sd, own[j, 1] / own[j, 0] * sd
                    if abs(scale) > abs(first):
                        first, first_skew, scale, skew = scale, skew, first, first_skew
                    if abs(scale) > abs(second):
                        second, second_skew = scale, skew
            out[0, node, i] = variance_of(work, free, contrast)
            out[1, node, i], out[2, node, i] = first, first_skew
            out[3, node, i], out[4, node, i] = second, second_skew
