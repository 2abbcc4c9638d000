"""The ascent loop of every fit.

Each evaluation of the objective is a q-step for all rows, and each Newton step moves the prior.
The loop is compiled where the rows are few. The same source runs as Python around objectives
that need threads or a cluster. `sweep` defines theta and its expansion.

The variance moves in log(var + resolution), where the resolution is the least variance that the
largest count could show. That scale is close to quadratic at any count, and reaches var = 0.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from vebpm_py._kernels.jit import (
    Flags,
    Indices,
    Matrix,
    OutCube,
    OutIndices,
    OutMatrix,
    OutVector,
    Vector,
    helper,
    kernel,
    merged,
)
from vebpm_py._kernels.sweep import NO_TABLE, NO_TERMS, evaluate

CONVERGED, BOUNDARY, NO_COUNTS, UNBOUNDED, MAX_ITER = range(5)
MOST_STARTS = 5

_SCAN_RATIO = 3.0
_SCAN_TOP = 8.0  # Above this, the variance dwarfs every row's noise and the profile has one peak.
_SCAN_TOL, _SCAN_STEPS = 0.15, 60
_STALL = 1e-6  # Newton's steps shrink fast once they are this small, unless they are rounding.
_STUCK = 1e-3  # A step this large that no shortening makes good is a failure, and not rounding.
_ROUNDING = 1e-10  # Objectives this close, relatively, may differ by rounding alone.


class Rules(NamedTuple):
    """Where a climb may go, and when it stops."""

    resolution: float
    var_limit: float
    tol: float
    max_iter: int


@helper
def _copy(source: Any, target: Any) -> None:
    for k in range(source.size):  # Slice assignment takes seconds to compile.
        target.flat[k] = source.flat[k]


@helper
def _profile(expansion: OutMatrix, free: Flags, work: OutMatrix) -> None:
    """Eliminate the free mean parameters, which leaves an expansion in var alone."""
    last = free.size
    _copy(expansion, work)
    for j in range(1, last):
        if free[j - 1]:
            # A truncated likelihood need not be concave; a negative pivot keeps steps uphill.
            pivot = work[j, j] = -max(abs(work[j, j]), 1e-13 * abs(expansion[j, j]), 1e-300)
            work[0, 0] -= 0.5 * work[0, j] * (work[0, j] / pivot)
            for k in range(j + 1, last + 1):
                ratio = work[j, k] / pivot
                work[0, k] -= ratio * work[0, j]
                for i in range(k, last + 1):
                    work[k, i] -= ratio * work[j, i]


@helper
def _follow(work: OutMatrix, free: Flags, var_step: float, step: OutVector) -> float:
    """Fill the step in which the mean parameters follow var, and return their largest move."""
    last, largest = free.size, 0.0
    step[last - 1] = var_step
    for j in range(last - 1, 0, -1):
        pull = work[0, j]
        for k in range(j + 1, last + 1):
            pull += work[j, k] * step[k - 1]
        step[j - 1] = -pull / work[j, j] if free[j - 1] else 0.0
        largest = max(largest, abs(step[j - 1]))
    return largest


@helper
def _var_step(work: OutMatrix, var: float, rules: Rules) -> float:
    scale = var + rules.resolution
    slope = work[0, -1]
    curvature = scale * work[-1, -1] + slope
    change = 1.5 if slope > 0 else -1.5
    if 1.5 * curvature < -abs(slope):
        change = -slope / curvature
    target = min(var + scale * math.expm1(change), rules.var_limit)
    return (target if target > 1e-10 * rules.resolution else 0.0) - var


@helper
def climb(
    objective: Any,
    theta: OutVector,
    free: Flags,
    move_var: bool,
    rules: Rules,
    expansion: OutMatrix,
    trace: OutVector,
) -> tuple[int, int]:
    """Move theta to a local maximum by damped Newton steps; return a status and their number."""
    trial, step = np.empty(theta.size), np.empty(theta.size)
    work = np.empty(expansion.shape)
    evaluate(objective, theta, expansion)
    value = trace[0] = expansion[0, 0]
    radius, last_size = 4.0, math.inf
    for n_iter in range(1, rules.max_iter + 1):
        _profile(expansion, free, work)
        var, slope = theta[-1], work[0, -1]
        var_step = _var_step(work, var, rules) if move_var else 0.0
        largest = _follow(work, free, var_step, step)
        scale = var + rules.resolution
        finest = max(rules.tol * min(1.0, math.sqrt(scale)), 1e-14 * (1 + abs(theta[0])))
        size = max(largest / finest, abs(var_step) / (max(rules.tol, 1e-13) * scale))
        if not size + abs(value) + abs(step[0]) < math.inf:
            return MAX_ITER, n_iter - 1
        if 0.5 * last_size < size < _STALL / rules.tol:
            size = 0.0
        last_size = size
        fraction = radius / largest if largest > radius else 1.0
        while fraction * size > 1:
            for k in range(theta.size):
                trial[k] = theta[k] + fraction * step[k]
            evaluate(objective, trial, work)
            if work[0, 0] >= value - _ROUNDING * abs(value):
                break
            fraction *= 0.25
        if size <= 1:
            # A step this small is taken on trust: the error that it leaves is of order tol^2.
            for k in range(theta.size):
                theta[k] += step[k]
            value = max(value, work[0, 0] + var_step * (slope + 0.5 * var_step * work[-1, -1]))
        elif fraction * size > 1:
            _copy(trial, theta)
            _copy(work, expansion)
            value = max(value, work[0, 0])
            radius = max(4.0, 2 * fraction * largest)
        elif size * rules.tol > _STUCK:
            return MAX_ITER, n_iter - 1
        trace[n_iter] = value
        if fraction * size <= 1:
            if move_var and theta[-1] >= rules.var_limit:
                return UNBOUNDED, n_iter
            return (BOUNDARY if move_var and theta[-1] == 0 else CONVERGED), n_iter
    return MAX_ITER, rules.max_iter


@merged
def scan(objective: Any, theta: OutVector, free: Flags, rules: Rules, starts: OutMatrix) -> int:
    """Walk the profile up from var = 0, fill a start near each of its peaks, and count them.

    With unequal exposures there can be several peaks, and var = 0 can be a low one.
    """
    if not free[-1]:
        _copy(theta, starts[0])
        return 1
    size = theta.size
    expansion, work = np.empty((size + 1, size + 1)), np.empty((size + 1, size + 1))
    step, before, trace = np.empty(size), np.empty(size), np.empty(_SCAN_STEPS + 1)
    rough = Rules(rules.resolution, rules.var_limit, _SCAN_TOL, _SCAN_STEPS)
    found, last_value, was_rising = 0, -math.inf, True
    theta[-1] = 0.0
    _copy(theta, before)
    while found < len(starts):
        var = theta[-1]
        climb(objective, theta, free, False, rough, expansion, trace)
        _profile(expansion, free, work)
        value, slope = work[0, 0], work[0, -1]
        # A held mean far from the counts overflows the objective, until var is large enough.
        sound = abs(value) + abs(slope) < math.inf
        rising, higher = (
            (slope > 0 or not sound) and var < rules.var_limit,
            value > last_value or not sound,
        )
        # A peak lies behind if the profile has turned down, or has moved against both slopes.
        if (was_rising and not (rising and higher)) or (higher and not rising):
            _copy(theta if higher else before, starts[found])
            found += 1
        if var >= _SCAN_TOP and not rising:
            break
        _copy(theta, before)
        last_value, was_rising = value if sound else -math.inf, rising
        target = min(_SCAN_RATIO * (var + rules.resolution) - rules.resolution, rules.var_limit)
        for k in range(1, size):
            work[0, k] = 0.0  # The climb has taken Newton's step at this var already.
        _follow(work, free, target - var, step)
        reach = 2.0 + target - var
        for k in range(size - 1):
            theta[k] += min(max(step[k], -reach), reach) if sound else 0.0
        theta[-1] = target
    return found


@merged
def ascend(
    objective: Any,
    starts: OutMatrix,
    given: int,
    free: Flags,
    rules: Rules,
    theta: OutVector,
    expansion: OutMatrix,
    trace: OutVector,
) -> tuple[int, int]:
    """Climb from each start, in place, and fill the outputs from the highest summit.

    The first `given` starts are the user's. The others cover every peak, so must all finish.
    """
    path, local = np.empty(trace.size), np.empty(expansion.shape)
    status, n_iter, unfinished = MAX_ITER, 0, False
    for k in range(len(starts)):
        outcome, steps = climb(objective, starts[k], free, free[-1], rules, local, path)
        unfinished |= outcome == MAX_ITER and k >= given
        margin = -1e-13 if status == MAX_ITER else 1e-13  # A tie goes to a climb that finished.
        if k == 0 or not path[steps] <= trace[n_iter] + margin * abs(trace[n_iter]):
            status, n_iter = outcome, steps
            _copy(starts[k], theta)
            _copy(local, expansion)
            _copy(path[: steps + 1], trace)
    expansion[0, 0] = trace[n_iter]
    return (MAX_ITER if unfinished else status), n_iter


@kernel
def fit_columns(
    data: tuple[Indices, Vector, Vector, Vector, Matrix, Matrix],
    exact: bool,
    free: Flags,
    limits: tuple[Vector, float, float],
    starts: OutCube,
    solution: tuple[OutMatrix, OutCube, OutMatrix, OutIndices, OutIndices],
) -> None:
    """Fit each column whose status is not NO_COUNTS, scanning from its row of theta.

    `starts` holds NaN, but for an optional first start of each column, and receives the summits.
    """
    bounds, x, log_s, weight, design, scaling = data
    resolution, var_limit, tol = limits
    theta, expansion, trace, status, n_iter = solution
    for column in range(bounds.size - 1):
        if status[column] == NO_COUNTS:
            continue
        begin, end = bounds[column], bounds[column + 1]
        own = x[begin:end], log_s[begin:end], weight[begin:end]
        rows = *own, design, scaling, NO_TERMS, exact, NO_TABLE, 0.0
        rules = Rules(resolution[column], var_limit, tol, trace.shape[1] - 1)
        points = starts[column]
        given = 0 if math.isnan(points[0, 0]) else 1
        count = given + scan(rows, theta[column], free, rules, points[given:])
        status[column], n_iter[column] = ascend(
            rows,
            points[:count],
            given,
            free,
            rules,
            theta[column],
            expansion[column],
            trace[column],
        )
