"""Each group's best joint Gaussian, by coordinate ascent on its rows and on q(u) = N(m, v).

Let S = sd^2 v, and let row i's mu follow b with the slope a = 1 / (1 + var lam). The row is then an
independent one whose eta is raised by sd m + a^2 S / 2, and it tells b a precision t = a lam:

    m = sd sum(x - lam),    1 / v = 1 + sd^2 sum(t).

Newton's method solves those. The Hessian in theta allows for m and v moving with it.
"""

import math

import numpy as np

from vebpm_py._kernels.calls import call
from vebpm_py._kernels.groups.rules import HIGHEST_ETA
from vebpm_py._kernels.groups.sums import (
    Block,
    add_entry,
    add_outer,
    chain,
    find_places,
    sd_place,
)
from vebpm_py._kernels.jit import Matrix, OutMatrix, OutVector, Vector, at, inlined, kernel, merged
from vebpm_py._kernels.lanes import WIDTH, load, spread, store
from vebpm_py._kernels.q_step import centre
from vebpm_py._kernels.row_terms import Tables
from vebpm_py._kernels.sweep import Compiled

_TOL, _MOST_PASSES, _USES = 1e-9, 200, 4.0

Sums = tuple[float, float, float, float, float]
"""Over a group: x - lam, t, and the slope of lam in eta times 1, a^2 / 2 and the square of that."""


@inlined
def _row(lam: float, var: float, level_var: float) -> tuple[float, float, float]:
    """Return a, t, and the slope of lam in eta."""
    a = 1 / (1 + var * lam)
    return a, a * lam, lam / (1 + var * lam * (1 + a * a * (0.5 * var + a * level_var)))


@merged
def _sums(
    block: Block, group: int, terms: Matrix, var: float, level_var: float, pulls: OutVector
) -> tuple[Sums, float]:
    """Move each row's a^2 / 2 by Newton's step; return the sums there, and the largest move."""
    edges, x, _, weight, _, _ = block
    gap = precision = s0 = s1 = s2 = largest = 0.0
    for i in range(edges[group], edges[group + 1]):
        own, residual = weight[at(i)], terms[1, at(i)]
        a, t, slope = _row(max(x[at(i)] - residual, 0.0), var, level_var)
        pull = 0.5 * a * a
        miss = (pull - pulls[at(i)]) * level_var
        pulls[at(i)] = min(max(pull - a * a * a * var * slope * miss, 0.0), 0.5)
        largest = max(largest, abs(miss))
        miss = max(miss, -0.5)
        gap += own * (residual - slope * miss)
        precision += own * (t + a * a * slope * miss)
        s0 += own * slope
        s1 += own * slope * pull
        s2 += own * slope * pull * pull
    return (gap, max(precision, 0.0), s0, s1, s2), largest


@merged
def _step(sums: Sums, sd: float, m: float, v: float) -> tuple[float, float]:
    """Return Newton's step for m and v, shortened where it would raise the rates far."""
    gap, precision, s0, s1, s2 = sums
    square, target = sd * sd, 1 + sd * sd * precision
    by_m, by_v = sd * gap - m, 0.5 * (1 / v - target)
    # target / v stands for 1 / v^2, so that v alone would reach its optimum in one step.
    mm, mv, vv = 1 + square * s0, sd * square * s1, square * square * s2 + 0.5 * target / v
    dv = max((by_v - mv / mm * by_m) / (vv - mv * mv / mm), -0.9 * v)
    dv = min(dv, max(1 - v, 0.0))
    dm = (by_m - mv * dv) / mm
    rise = sd * dm + square * dv * s1 / max(s0, 1e-300)
    fraction = math.log1p(rise) / rise if rise > 0.1 else 1.0
    return fraction * dm, fraction * dv


@merged
def _finish_rows(
    block: Block, group: int, var: float, level_var: float, terms: OutMatrix, extras: OutVector
) -> tuple[float, float]:
    """Turn the terms of independent rows into those of the group's, at a fixed m and S.

    Fill each row's second derivatives in eta with eta and with S, and return the sums of the same
    with var.
    """
    edges, x, _, weight, _, _ = block
    with_eta = with_s = 0.0
    for i in range(edges[group], edges[group + 1]):
        gap, row = terms[1, at(i)], i - edges[group]
        a, t, slope = _row(max(x[at(i)] - gap, 0.0), var, level_var)
        pull = 0.5 * a * a
        lever = gap + pull - a * a * t * level_var
        terms[0, at(i)] -= level_var * (x[at(i)] * pull + 0.5 * var * t * t)
        terms[2, at(i)] += 0.5 * t * t * level_var
        terms[3, at(i)], terms[4, at(i)] = -slope, -slope * lever
        terms[5, at(i)] = t * t * (0.5 - t * level_var) - slope * lever * lever
        extras[at(2 * row)], extras[at(2 * row + 1)] = -slope, -slope * pull
        with_eta -= weight[at(i)] * slope * lever
        with_s += weight[at(i)] * (0.5 * t * t - slope * pull * lever)
    return with_eta, with_s


@kernel
def variational_groups(
    block: Block,
    pooled: Matrix,
    model: Compiled,
    tables: Tables,
    theta: Vector,
    terms: OutMatrix,
    out: OutMatrix,
) -> None:
    """Fit each group of a block; see `sweep_groups`."""
    (edges, x, eta, _, codes, _), levels, j_sd = block, model[3][1], sd_place(block, theta)
    sd, var, groups = theta[j_sd], theta[-1], edges.size - 1
    square, ms, vs = sd * sd, np.empty(groups), np.empty(groups)
    for g in range(0, groups, WIDTH):
        w, _, shift = centre(
            load(pooled[0], g), load(pooled[1], g), spread(square), spread(square / 2)
        )
        store(ms, g, shift / max(sd, 1e-300))
        store(vs, g, 1.0 / (1.0 + w))
    pulls, shifted, settled = np.empty(x.size), np.empty(x.size), False
    for i in range(x.size):
        pulls[i] = 0.5 / (1 + var * x[i]) ** 2
    for attempt in range(_MOST_PASSES):
        for g in range(groups):
            for i in range(edges[g], edges[g + 1]):
                raised = eta[at(i)] + sd * ms[g] + pulls[at(i)] * square * vs[g]
                shifted[at(i)] = min(raised, HIGHEST_ETA)
        call(model[1], (model[0], x, shifted, var, tables, _USES, terms))
        if settled:
            break
        settled = True
        for g in range(groups):
            sums, miss = _sums(block, g, terms, var, square * vs[g], pulls)
            dm, dv = _step(sums, sd, ms[g], vs[g])
            ms[g], vs[g] = ms[g] + dm, vs[g] + dv
            # The next error is about this step's square, and its share of the rows' lag.
            size = abs(sd * dm) + abs(dv) / vs[g] + miss
            settled &= not size * (size + min(var, 0.1) * square * vs[g]) > _TOL
        settled |= attempt == _MOST_PASSES - 2

    places, met = np.empty(theta.size, np.int64), np.zeros(theta.size, np.int64)
    vectors, weights, extras = np.empty((theta.size, 2)), np.empty(2), np.empty(2 * x.size)
    for g in range(groups):
        m, v, count = ms[g], vs[g], find_places(block, g, places, met)
        gap, precision, s0, s1, s2 = sums = _sums(block, g, terms, var, square * v, pulls)[0]
        for j in places[:count]:
            vectors[j, 0] = vectors[j, 1] = 0.0
        vectors[-1, 0], vectors[-1, 1] = _finish_rows(block, g, var, square * v, terms, extras)
        chain(block, g, (extras, 0, 2), 0, True, vectors)
        # The sd moves eta at the slope m, and S at this one.
        widens = 2 * sd * v
        vectors[j_sd, 0], vectors[j_sd, 1] = -(m * s0 + widens * s1), -(m * s1 + widens * s2)
        out[-1, -1] -= 0.5 * (m * m + v - 1 - math.log(v))
        out[j_sd, -1] += m * gap - 0.5 * widens * precision
        out[j_sd, 0] -= v * precision
        mm, mv = 1 + square * s0, sd * square * s1
        dm, dv = _step(sums, sd, m, v)  # Tiny, but the gradient of large counts feels it.
        for j in places[:count]:
            add_entry(out, j, j_sd, m * vectors[j, 0] + widens * vectors[j, 1])
            with_m = sd * vectors[j, 0] + (gap if j == j_sd else 0.0)
            with_v = square * vectors[j, 1] - (sd * precision if j == j_sd else 0.0)
            out[j, -1] += with_m * dm + with_v * dv
            vectors[j, 0], vectors[j, 1] = with_m, with_v - mv / mm * with_m
        weights[0], weights[1] = 1 / mm, 1 / (square * square * s2 + 0.5 / (v * v) - mv * mv / mm)
        add_outer(out, places, count, vectors, weights, 2)
        if len(levels):
            level = levels[int(codes[0, edges[g]])]
            level[0], level[1] = sd * m, square * v
