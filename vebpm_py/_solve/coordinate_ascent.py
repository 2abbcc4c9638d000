"""The algorithm of every fit: update q(mu) = N(m, v), update the prior, stop.

With c_i the prior mean of row i, the textbook coordinate ascent on the ELBO alternates

    q:      v_i = 1 / (1 / var + lam_i),  m_i = c_i + var (x_i - lam_i),
            where lam_i = s_i exp(m_i + v_i / 2)
    prior:  mean = the average of m_i,  var = the average of (m_i - c_i)^2 + v_i.

That closed form for the prior is a step along the gradient, with the curvature that the objective
would have if every mu_i were seen. Counts show only a share of that information, so each step
covers only that share of the way. On sparse counts it takes thousands, and never reaches var = 0.

Here the prior takes Newton's step instead. The gradient is the same, and so is the optimum, but
the curvature allows for q moving with the prior, and about five steps are enough. The exact fit
is the same loop with the exact posterior in the place of q. With groups, q also covers each level.
"""

import math
from typing import NamedTuple

import numpy as np

from vebpm_py._common.arrays import Booleans
from vebpm_py._kernels.calls import call, call_python
from vebpm_py._kernels.jit import OutMatrix, OutVector, helper, merged
from vebpm_py._kernels.spans import Swept
from vebpm_py._kernels.sweep import Compiled
from vebpm_py._solve.newton import Rules, copy, newton_step, steer_sd

CONVERGED, BOUNDARY, NO_COUNTS, UNBOUNDED, MAX_ITER = range(5)

MAX_SD = 100.0
"""An effect whose sd reaches this has no finite maximum."""

_RADIUS = 4.0  # The longest first step, in log rate. It grows with each step that succeeds.
_STALL = 1e-6  # Newton's steps shrink fast once they are this small, unless they are rounding.
_STUCK = 1e-3  # A step this large that no shortening makes good is a failure, and not rounding.


class Objective(NamedTuple):
    """A column's rows under a model. `batches.Batch` builds it."""

    rows: Swept
    sweep: int
    model: Compiled
    sds: tuple[int, int]
    """Where the effects' standard deviations are in theta."""
    rounding: float
    """Objectives this close, relatively, may differ by rounding or quadrature alone."""
    least_gain: float
    """A long step that promises fewer nats is along a ridge, and is not taken."""
    python: int
    """If not 0, a function that sweeps on threads or a cluster, from `theta` to `expansion`."""
    theta: OutVector
    expansion: OutMatrix
    tilt: OutVector
    """The slope of a log prior on theta. It is 0 in a fit."""


@merged
def update_q(objective: Objective, theta: OutVector) -> float:
    """Solve for every row's q under this prior, expand the objective there, and return it."""
    objective.expansion.fill(0.0)
    _reflect(objective.sds, theta)
    if objective.python:
        copy(theta, objective.theta)
        call_python(objective.python)
    else:
        call(objective.sweep, (objective.rows, objective.model, theta, objective.expansion))
    for k in range(theta.size):
        if objective.tilt[k]:
            objective.expansion[k, -1] += objective.tilt[k]
            objective.expansion[-1, -1] += objective.tilt[k] * theta[k]
    return objective.expansion[-1, -1]  # type: ignore[no-any-return]


@helper
def ascend(
    objective: Objective,
    theta: OutVector,
    free: Booleans,
    rules: Rules,
    expansion: OutMatrix,
    trace: OutVector,
) -> tuple[int, int]:
    """Move the prior theta to a local maximum; return a status and the number of steps."""
    trial, step, work = np.empty(theta.size), np.empty(theta.size), objective.expansion
    copy(theta, trial)
    n_iter, fraction, radius, size, length, flat = -1, 1.0, _RADIUS, math.inf, 0.0, False
    while True:
        # 1. Update q.
        value = update_q(objective, trial)

        # 2. Update the prior: by Newton's step, or by less of the last one if that overshot.
        if n_iter < 0 or value >= trace[n_iter] - objective.rounding * abs(trace[n_iter]):
            n_iter, radius, last_size = n_iter + 1, max(_RADIUS, 2 * fraction * length), size
            trace[n_iter] = value
            copy(trial, theta)
            copy(work, expansion)
            for j in range(*objective.sds):
                if free[j] and theta[j] >= MAX_SD:
                    return UNBOUNDED, n_iter
                steer_sd(work, j, theta[j])
            size, length, flat = newton_step(work, theta, free, rules, step)
            if n_iter == rules.max_iter or not size + abs(value) < math.inf:
                return MAX_ITER, n_iter
            if (
                objective.least_gain
                and size > _STUCK
                and abs(work[-1, -1] - value) < objective.least_gain
            ):
                return _status(theta, free, rules, flat), n_iter
            fraction = radius / length if length > radius else 1.0
            size = 0.0 if 0.5 * last_size < size < _STALL else size
        elif size * fraction < min(4 * rules.tol, 0.1 * _STUCK):
            return (MAX_ITER if size > _STUCK else _status(theta, free, rules, flat)), n_iter
        else:
            fraction *= 0.25
        for k in range(theta.size):
            trial[k] = theta[k] + fraction * step[k]

        # 3. Stop. A step this small is taken on trust: it leaves an error of order tol^2.
        if size <= rules.tol:
            _reflect(objective.sds, trial)
            copy(trial, theta)
            trace[n_iter + 1] = work[-1, -1]
            return _status(theta, free, rules, flat), n_iter + 1


@helper
def _reflect(sds: tuple[int, int], theta: OutVector) -> None:
    """Bring back each sd that has stepped past 0, or past its limit."""
    for j in range(sds[0], sds[1]):
        theta[j] = min(abs(theta[j]), MAX_SD)


@merged
def _status(theta: OutVector, free: Booleans, rules: Rules, flat: bool) -> int:
    if flat or (free[-1] and theta[-1] >= rules.var_limit):
        return UNBOUNDED
    return BOUNDARY if free[-1] and theta[-1] == 0 else CONVERGED
