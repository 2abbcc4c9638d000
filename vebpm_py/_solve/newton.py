"""Newton's step for the prior, and its variances, from an expansion (see `_kernels.sweep`).

var moves in log(var + resolution), where the resolution is the least variance that the largest
count could show. That scale is close to quadratic at any count, and reaches var = 0.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from vebpm_py._common.arrays import Booleans
from vebpm_py._kernels.jit import OutMatrix, OutVector, Vector, helper, inlined


class Rules(NamedTuple):
    """Where an ascent may go, and when it stops."""

    resolution: float
    flat: float
    """A coefficient with less curvature than this, and less to gain, has run off to infinity."""
    var_limit: float
    tol: float
    max_iter: int


@helper
def copy(source: Any, target: Any) -> None:
    for k in range(source.size):  # Slice assignment takes seconds to compile.
        target.flat[k] = source.flat[k]


@inlined
def _later(work: OutMatrix, j: int) -> range:
    """Return the columns of the parameters after j. Column c is that of row c + `_offset`."""
    return range(max(j + 1 - _offset(work), 2), work.shape[1] - 1)


@inlined
def _offset(work: OutMatrix) -> int:
    return len(work) - work.shape[1]  # type: ignore[no-any-return]


@inlined
def _unit(value: float) -> float:
    """Return the scale of a coefficient's steps, which is relative only for a huge one."""
    return max(1.0, 0.01 * abs(value))


@helper
def eliminate(work: OutMatrix, theta: Vector, free: Booleans, least: float) -> bool:
    """Maximise over the free coefficients, in place; return whether any is flat, and so stays."""
    offset, any_flat = _offset(work), False
    whole = np.empty(len(work))
    for j in range(len(work)):
        whole[j] = work[j, 0]
    for j in range(free.size - 1):
        if not free[j]:
            continue
        unit, slope = _unit(theta[j]), work[j, -1]
        # A truncated likelihood need not be concave; a negative pivot keeps steps uphill.
        pivot = max(abs(work[j, 0]), 1e-13 * abs(whole[j]) + 1e-300)
        faint = max(least / (unit * unit), 1e-12 * abs(whole[j]))
        if pivot < faint and slope * slope <= least * pivot:
            pivot, any_flat = math.inf, True
        work[j, 0] = -pivot
        work[-1, -1] += 0.5 * slope * (slope / pivot)
        for c in _later(work, j):
            ratio = work[j, c] / pivot
            work[c + offset, 0] += ratio * work[j, c]
            for other in range(c + 1, work.shape[1]):
                work[c + offset, other] += ratio * work[j, other]
    return any_flat


@helper
def follow(
    work: OutMatrix, theta: Vector, free: Booleans, var_step: float, step: OutVector
) -> float:
    """Fill the step in which the coefficients follow var, and return their largest move."""
    step[-1], largest = var_step, 0.0
    for j in range(free.size - 2, -1, -1):
        step[j] = 0.0
        if free[j]:
            pull = work[j, -1]
            for c in _later(work, j):
                pull += work[j, c] * step[c + _offset(work)]
            step[j] = -pull / work[j, 0]
            largest = max(abs(step[j]) / _unit(theta[j]), largest)
    return largest


@helper
def newton_step(
    work: OutMatrix, theta: Vector, free: Booleans, rules: Rules, step: OutVector
) -> tuple[float, float, bool]:
    """Fill the step, and leave the value that it promises in `work`.

    Return its size on the scale of the prior, its length in log rate, and `eliminate`'s answer.
    """
    flat = eliminate(work, theta, free, rules.flat)
    var, slope, var_step = theta[-1], work[-2, -1], 0.0
    scale = var + rules.resolution
    if free[-1] and not (flat and abs(slope) * scale < rules.flat):
        curvature = scale * work[-2, 0] + slope
        change = -slope / curvature if 1.5 * curvature < -abs(slope) else 1.5 if slope > 0 else -1.5
        target = min(var + scale * math.expm1(change), rules.var_limit)
        var_step = (target if target > 1e-10 * rules.resolution else 0.0) - var
        work[-1, -1] += var_step * (slope + 0.5 * var_step * work[-2, 0])
    length = follow(work, theta, free, var_step, step)
    finest = max(min(1.0, math.sqrt(scale)), 1e-14 * (1 + abs(theta[-2])) / rules.tol)
    return max(length / finest, abs(var_step) / scale), length, flat


@inlined
def steer_sd(work: OutMatrix, j: int, sd: float) -> None:
    """Mend the expansion in an effect's sd, in which the objective is even and not concave.

    The sd takes Newton's step with the coefficients, and so reaches a maximum at 0.
    """
    slope, curvature = work[j, -1], work[j, 0]
    faint = 1e-6 * math.sqrt(abs(curvature))
    if slope < -faint and curvature * sd > 0.5 * slope:
        work[j, 0] = 1.5 * slope / sd  # Far too large: go two thirds of the way to 0.
    elif curvature > 0:  # Too small. The slope vanishes at 0, even where that is a minimum.
        work[j, -1] = max(slope, faint)
        work[j, 0] = -work[j, -1] * max(math.sqrt(curvature), 2 / (1 + sd))


@helper
def move_var(work: OutMatrix, theta: OutVector, free: Booleans, target: float) -> None:
    """Set var, and move the coefficients from their optimum as an eliminated expansion expects."""
    step, reach = np.empty(theta.size), 2.0 + abs(target - theta[-1])
    for k in range(theta.size):
        work[k, -1] = 0.0  # The ascent has taken Newton's step already.
    follow(work, theta, free, target - theta[-1], step)
    for k in range(theta.size - 1):
        theta[k] += min(max(step[k], -reach), reach) if abs(step[k]) < math.inf else 0.0
    theta[-1] = target


@helper
def push(work: OutMatrix, j: int, distance: float) -> None:
    """Change the gradient to what it would be after parameter j had moved so far."""
    for k in range(j if j > _offset(work) + 1 else 0):
        work[k, -1] += distance * work[k, j - _offset(work)]
    for c in _later(work, j):
        work[c + _offset(work), -1] += distance * work[j, c]


@helper
def variance_of(work: OutMatrix, free: Booleans, contrast: OutVector) -> float:
    """Return the variance of contrast . theta, from an eliminated expansion; spoil `contrast`."""
    total = 0.0
    for j in range(free.size):
        if free[j] and contrast[j]:
            ratio = contrast[j] / work[j, 0]
            total -= ratio * contrast[j] if work[j, 0] < 0 else math.nan
            for c in _later(work, j):
                contrast[c + _offset(work)] -= ratio * work[j, c]
    return total
