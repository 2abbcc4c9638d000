"""The highest of a column's peaks, for there can be several when exposures are unequal."""

import math

import numpy as np

from vebpm_py._common.arrays import Booleans
from vebpm_py._kernels.jit import (
    Matrix,
    OutFlags,
    OutIndices,
    OutMatrix,
    OutVector,
    Vector,
    helper,
    kernel,
    merged,
)
from vebpm_py._kernels.spans import Columns, rows_of
from vebpm_py._kernels.sweep import Compiled
from vebpm_py._solve.coordinate_ascent import BOUNDARY, MAX_ITER, NO_COUNTS, Objective, ascend
from vebpm_py._solve.newton import Rules, copy, eliminate, move_var, variance_of

Setup = tuple[
    Columns,
    tuple[int, Compiled, tuple[int, int], float, float, int, OutVector, OutMatrix, OutVector],
]
"""Some columns, and the rest of their `Objective`."""

WHOLE_SCAN = 0.0, 8.0  # Above this, var dwarfs every row's noise and the profile has one peak.

_RATIO = 3.0
_MOST_PEAKS, _MOST_POINTS = 6, 100
_SCAN_TOL, _SCAN_STEPS = 0.15, 60


@helper
def is_wide(span: OutVector, rules: Rules) -> bool:
    """Return whether these variances could hold two peaks: one step of a scan shows only one."""
    return span[1] + rules.resolution > 1.001 * _RATIO * (span[0] + rules.resolution)  # type: ignore[no-any-return]


@merged
def _scan(
    objective: Objective,
    theta: OutVector,
    free: Booleans,
    rules: Rules,
    span: OutVector,
    known: float,
    starts: OutMatrix,
    points: OutMatrix,
) -> int:
    """Walk the profile of var up the span, fill a start near each peak, and count them.

    The peak at the variance `known` has been climbed already.
    """
    work, trace = np.empty(objective.expansion.shape), np.empty(_SCAN_STEPS + 1)
    rough = Rules(rules.resolution, rules.flat, rules.var_limit, _SCAN_TOL, _SCAN_STEPS)
    others = free.copy()
    others[-1], theta[-1] = False, span[0]
    found, last_value, was_rising, before = 0, -math.inf, True, theta.copy()
    for point in range(_MOST_PEAKS, _MOST_POINTS):
        ascend(objective, theta, others, rough, work, trace)
        eliminate(work, theta, free, rules.flat)
        var, value, slope = theta[-1], work[-1, -1], work[-2, -1]
        points[0, point], points[1, point] = var, value
        # A held mean far from the counts overflows the objective, until var is large enough.
        sound = abs(value) + abs(slope) < math.inf
        rising = (slope > 0 or not sound) and var < rules.var_limit
        higher = value > last_value or not sound
        # A peak lies behind if the profile has turned down, or has moved against both slopes.
        turned = (was_rising and not (rising and higher)) or (higher and not rising)
        if turned and not before[-1] <= known <= var:
            copy(theta if higher else before, starts[found])
            found += 1
        if (var >= span[1] and not rising) or found == len(starts):
            break
        copy(theta, before)
        last_value, was_rising = value if sound else -math.inf, rising
        target = min(_RATIO * (var + rules.resolution) - rules.resolution, rules.var_limit)
        move_var(work, theta, free, target)
    return found


@merged
def search(
    objective: Objective,
    theta: OutVector,
    given: Vector,
    free: Booleans,
    rules: Rules,
    span: OutVector,
    margin: float,
    expansion: OutMatrix,
    trace: OutVector,
) -> tuple[int, int]:
    """Ascend from `given`, unless its var is NaN, and from each peak in a span of variances.

    The outputs are those of the highest summit. The span shrinks to the variances that came
    within `margin` of it.
    """
    starts, points = np.empty((_MOST_PEAKS, theta.size)), np.full((2, _MOST_POINTS), math.nan)
    path, local, walker = np.empty(trace.size), np.empty(expansion.shape), np.empty(theta.size)
    first = 0 if math.isnan(given[-1]) else 1
    copy(given, starts[0])
    copy(theta, starts[first])
    copy(theta, walker)
    status, n_iter, unfinished, count = MAX_ITER, 0, False, first + 1
    for k in range(_MOST_PEAKS):
        if k == first and free[-1] and is_wide(span, rules):
            known = theta[-1] if status <= BOUNDARY else math.nan
            count = k + _scan(objective, walker, free, rules, span, known, starts[k:], points)
        if k == count:
            break
        outcome, steps = ascend(objective, starts[k], free, rules, local, path)
        points[0, k], points[1, k] = starts[k, -1], path[steps]
        unfinished |= outcome == MAX_ITER and k >= first
        tie = -1e-13 if status == MAX_ITER else 1e-13  # It goes to an ascent that finished.
        if k == 0 or not path[steps] <= trace[n_iter] + tie * abs(trace[n_iter]):
            status, n_iter = outcome, steps
            copy(starts[k], theta)
            copy(local, expansion)
            copy(path[: steps + 1], trace)
    span[0] = span[1] = theta[-1]
    for k in range(_MOST_POINTS):
        if points[1, k] >= trace[n_iter] - margin:
            span[0], span[1] = min(span[0], points[0, k]), max(span[1], points[0, k])
    return (MAX_ITER if unfinished else status), n_iter


@kernel
def search_columns(
    setup: Setup,
    limits: tuple[float, float, float],
    given: Matrix,
    mean: Vector,
    solution: tuple[OutMatrix, OutFlags, OutMatrix, OutMatrix, OutMatrix, OutIndices, OutIndices],
) -> None:
    """Move each column's `Solution` to its highest peak. `mean` is that, as a contrast."""
    (columns, rest), (var_limit, tol, margin) = setup, limits
    thetas, frees, scales, variances, traces, status, n_iter = solution
    expansion, contrast = np.empty(rest[-2].shape), np.empty(mean.size)
    for k in range(len(thetas)):
        if status[k] == NO_COUNTS:
            continue
        theta, free, trace = thetas[k], frees[k].copy(), traces[k]
        objective = Objective(rows_of(columns, k), *rest)
        rules = Rules(scales[k, 0], scales[k, 1], var_limit, tol, trace.size - 1)
        status[k], n_iter[k] = search(
            objective, theta, given[k], free, rules, scales[k, 2:], margin, expansion, trace
        )
        trace[n_iter[k] + 1 :].fill(math.nan)
        eliminate(expansion, theta, free, rules.flat)
        free[-1] &= status[k] != BOUNDARY
        for j in range(free.size + 1):
            for other in range(free.size):
                contrast[other] = mean[other] if j == free.size else other == j
            known = free[j if j < free.size else -2] and status[k] <= BOUNDARY
            variances[k, j] = variance_of(expansion, free, contrast) if known else math.nan
