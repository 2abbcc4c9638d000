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
    Vector,
    helper,
    kernel,
)
from vebpm_py._kernels.spans import rows_of
from vebpm_py._solve.coordinate_ascent import BOUNDARY, Objective, ascend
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

    A free variance is maximised over too. `work` is left as the eliminated expansion.
    """
    trace, rules = np.empty(_STEPS + 1), Rules(scales[0], scales[1], math.inf, _TOL, _STEPS)
    status, n_iter = ascend(objective, theta, free, rules, expansion, trace)
    value, coefficients, any_sd = trace[n_iter], free.copy(), False
    for j in range(*objective.sds):
        coefficients[j], any_sd = False, any_sd or free[j]
    copy(expansion, work)
    eliminate(work, theta, coefficients, rules.flat)
    for j in range(free.size - 1):
        value -= 0.5 * math.log(-work[j, 0]) if coefficients[j] else 0.0
    if any_sd:
        copy(expansion, work)
        eliminate(work, theta, free, rules.flat)
    return value if status <= BOUNDARY else -math.inf


@kernel
def walk_columns(
    setup: Setup,
    axis: tuple[int, float, Vector, Vector],
    solution: tuple[Matrix, OutFlags, OutMatrix],
    grids: OutMatrix,
    logs: OutMatrix,
) -> None:
    """Fill the log-likelihood of an sd, in even steps of u = asinh(sd / unit).

    The axis is its place in theta, the limit of its square, and each column's unit and, for an
    effect, the standard error of its variance. The walk goes out from the estimate as far as the
    posterior reaches. A column's grid is its step and the number of its middle point. One whose
    var is NaN is passed over.
    """
    (columns, rest), (thetas, frees, scales), (j, var_limit, units, errors) = setup, solution, axis
    is_var = j == thetas.shape[1] - 1
    expansion, work, at_best = np.empty((3, *rest[-2].shape))
    theta = np.empty(thetas.shape[1])
    for k in range(len(thetas)):
        best, objective, unit = (
            thetas[k],
            Objective(rows_of(columns, k), *rest),
            units[k],
        )
        if math.isnan(best[-1]):
            continue
        copy(best, theta)
        _refit(objective, theta, frees[k], scales[k], expansion, at_best)
        estimate, error = best[j] * best[j], errors[k]
        if is_var:
            estimate, error = best[j], 1 / (abs(at_best[-2, -1]) + math.sqrt(abs(at_best[-2, 0])))
        middle = math.asinh(math.sqrt(estimate) / unit)
        # Two standard errors suit a parabola. Near 0 the curve is a quartic, and needs less.
        step = 2 * (math.asinh(math.sqrt(estimate + error) / unit) - middle)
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
                    if is_var:
                        move_var(work, theta, frees[k], sd * sd)
                    else:
                        theta[j] = sd
                    value = _refit(objective, theta, frees[k], scales[k], expansion, work)
                    if not value > -math.inf:
                        break
                    logs[k, at], height = value, value + u - sd / SD_PRIOR_MEAN
                    peak, rivals = (
                        max(peak, height),
                        is_var and scales[k, 2] <= sd * sd <= scales[k, 3],
                    )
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
    logs: OutMatrix,
) -> None:
    """Fill the coefficients, expansion and log-likelihood of each node whose var is not NaN."""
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
                for j in range(*objective.sds):
                    theta[j] = nodes[k, node, j]
                logs[k, node] = _refit(objective, theta, frees[k], scales[k], out, work)
                started = logs[k, node] > -math.inf
                copy(theta, nodes[k, node])


@kernel
def spreads(
    expansions: Cube,
    frees: OutFlags,
    axes: tuple[int, int],
    loads: Matrix,
    slopes: Cube,
    out: OutCube,
) -> None:
    """Describe the posterior of each row of loads . theta, at each node.

    Fill its variance by Laplace, and then the scale and skew of its two widest parts along the
    `axes` of theta. Each part is log-gamma, with shape 1 / skew^2. Any `slopes` are added to the
    loads at each node.
    """
    work, contrast = np.empty(expansions.shape[1:]), np.zeros(loads.shape[1])
    for node in range(len(expansions)):
        own, free = expansions[node], frees[node]
        copy(own, work)
        eliminate(work, contrast, free, 0.0)
        for i in range(len(loads)):
            for j in range(contrast.size):
                contrast[j] = loads[i, j] + (slopes[node, i, j] if len(slopes) else 0.0)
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
