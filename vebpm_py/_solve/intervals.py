"""The ends of profile-likelihood intervals."""

import math

import numpy as np

from vebpm_py._common.arrays import Booleans
from vebpm_py._kernels.jit import Matrix, OutFlags, OutMatrix, Vector, kernel, merged
from vebpm_py._kernels.spans import rows_of
from vebpm_py._solve.coordinate_ascent import MAX_ITER, MAX_SD, Objective, update_q
from vebpm_py._solve.newton import Rules, copy, newton_step, push
from vebpm_py._solve.peaks import Setup, is_wide, search


@merged
def _distance(
    objective: Objective,
    best: Vector,
    free: Booleans,
    rules: Rules,
    rivals: Vector,
    goal: tuple[int, float, float, float],
    bracket: tuple[float, float, float],
) -> float:
    """Solve sqrt(2 drop in loglik) = z, which is nearly linear, by Newton's method in a bracket.

    Parameter j moves from `best` to one side. The answer is infinite if it meets the end of its
    room first, and NaN if the others cannot be fitted there.
    """
    (j, side, peak, z), (near, reach, room) = goal, bracket
    update_q(objective, best.copy())
    known, at_known = best.copy(), objective.expansion.copy()
    theta, step, given = np.empty((3, best.size))
    expansion, trace, span = at_known.copy(), np.empty(rules.max_iter + 1), np.empty(2)
    far, distance, last_value, thorough = math.inf, reach, -math.inf, False
    for _ in range(100):
        distance = min(distance, room)
        # The others start where the last fit expects them.
        copy(at_known, expansion)
        push(expansion, j, best[j] + side * distance - known[j])
        newton_step(expansion, known, free, rules, step)
        for k in range(best.size):
            theta[k] = known[k] + step[k]
        theta[j] = best[j] + side * distance
        copy(theta, given)
        given[-1] = theta[-1] if thorough else math.nan
        span[0], span[1] = (rivals[0], rivals[1]) if thorough else (0.0, 0.0)
        # The others need only be as close as the next guess will be.
        tol = max(rules.tol, 0.01 * min(abs(theta[j] - known[j]), 1.0))
        rough = Rules(rules.resolution, rules.flat, rules.var_limit, tol, rules.max_iter)
        status, n_iter = search(objective, theta, given, free, rough, span, 0.0, expansion, trace)
        root, newton = math.inf, math.nan  # Too far out to solve, so come back.
        if status != MAX_ITER:
            root = math.sqrt(max(2 * (peak - trace[n_iter]), 0))
            change = (root - z) * root / expansion[j, -1]
            if j == best.size - 1:  # As in `newton`, var moves on a log scale.
                scale = theta[j] + rules.resolution
                change = scale * math.expm1(change / scale)
            newton = distance + side * change
        if root < 10 * z + 10:  # An expansion from further out would mislead the next start.
            copy(theta, known)
            copy(expansion, at_known)
        # Where var runs off to its limit, the profile is higher than can be computed.
        at_limit = free[-1] and theta[-1] >= rules.var_limit
        for k in range(*objective.sds):
            at_limit |= free[k] and theta[k] >= MAX_SD
        if (root < z and distance == room) or (
            at_limit and (root < z or theta[-1] < rules.var_limit)
        ):
            return math.inf
        if thorough and trace[n_iter] > last_value + 1e-6:
            far = math.inf  # Another peak is higher here.
        near, far = (distance, far) if root < z else (near, distance)
        close = abs(root - z) < 0.01 and abs(newton - distance) < 1e-5 * min(
            reach, abs(distance) or reach
        )
        # The objective of many groups is too rough to come any closer.
        close |= abs(root - z) < min(0.1 * objective.rounding * abs(peak), 0.01)
        if close or far - near < 1e-9 * abs(distance):
            copy(rivals, span)
            if thorough or not (free[-1] and is_wide(span, rules)):
                return newton if close else math.nan if status == MAX_ITER else distance
            last_value, thorough = trace[n_iter], True
            continue
        leap, thorough = 6 * max(abs(distance), reach), False
        low, high = max(near, distance - leap), min(far, distance + leap)
        distance = newton if low < newton < high else (low + high) / 2
    return math.nan


@kernel
def profile_columns(
    setup: Setup,
    limits: tuple[float, float, int],
    aim: tuple[int, float, float],
    solution: tuple[Matrix, OutFlags, Matrix, Vector],
    estimates: tuple[Vector, Vector],
    ends: OutMatrix,
) -> None:
    """Fill the ends for parameter j at z standard errors, looking no further than `room`.

    `estimates` holds its value, which theta may replace by a finite one, and a first guess at the
    distance to the ends. A column whose estimate is NaN is passed over.
    """
    (columns, rest), (j, z, room), (thetas, frees, scales, peaks) = setup, aim, solution
    for k in range(len(thetas)):
        theta, estimate, reach = thetas[k], estimates[0][k], estimates[1][k]
        objective = Objective(rows_of(columns, k), *rest)
        rules = Rules(scales[k, 0], scales[k, 1], *limits)
        for end in range(0 if math.isnan(estimate) else 2):
            side, own_room = 2.0 * end - 1, max(room, 100 * reach)
            if j == theta.size - 1:
                own_room = rules.var_limit - estimate if end else estimate
            elif objective.sds[0] <= j < objective.sds[1]:
                own_room = room - estimate if end else estimate
            near = side * estimate if math.isinf(estimate) else 0.0
            distance = math.inf
            if own_room > 0 and near < math.inf:
                goal, bracket = (j, side, peaks[k], z), (near, reach, own_room)
                distance = _distance(
                    objective, theta, frees[k], rules, scales[k, 2:], goal, bracket
                )
            ends[k, end] = theta[j] + side * distance
