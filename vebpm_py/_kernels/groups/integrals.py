"""Each group's exact likelihood, by quadrature over its effect.

The Hessian of a log integral is the mean of the integrand's Hessian plus the covariance of its
gradient. In a large group those two nearly cancel. So the nodes move with theta as the posterior
does, at the slope J = c / A, where c is the mean mixed derivative and A the mean curvature in u.
That leaves c c' / A, and the covariance of a gradient that hardly varies.
"""

import math

import numpy as np

from vebpm_py._kernels.calls import call
from vebpm_py._kernels.groups.rules import HIGHEST_ETA, find_modes, place_nodes
from vebpm_py._kernels.groups.sums import (
    CUMULANTS,
    Block,
    add_entry,
    add_outer,
    chain,
    find_places,
    sd_place,
)
from vebpm_py._kernels.jit import (
    Indices,
    Matrix,
    OutIndices,
    OutMatrix,
    OutVector,
    Vector,
    at,
    kernel,
    merged,
)
from vebpm_py._kernels.row_terms import Tables, room_for_terms
from vebpm_py._kernels.sweep import Compiled

_RUN = 1 << 12  # About so many pairs of a row and a node are evaluated at once.
_MOST_NODES = 2048
_NO_SHARE = 1e-18
_MIXED, _WITH_SD, _THIRD = range(3)  # The columns that follow the nodes' among a group's sums.

Rules = tuple[OutVector, OutVector, OutIndices]
"""Some groups' nodes in u and the logs of their weights, end to end; and where each group's end."""


@merged
def _weigh(
    block: Block, group: int, answers: Matrix, first: int, shares: OutVector, sums: OutMatrix
) -> float:
    """Turn the nodes' log weights into their shares of the posterior, and return log p.

    Fill each node's gradient in the mean and var.
    """
    edges, weight, size = block[0], block[3], shares.size
    top, total = -math.inf, 0.0
    for k in range(size):
        value = by_mean = by_var = 0.0
        for i in range(edges[group], edges[group + 1]):
            own, pair = weight[at(i)], at(first + (i - edges[group]) * size + k)
            value += own * answers[0, pair]
            by_mean += own * answers[1, pair]
            by_var += own * answers[2, pair]
        shares[k], sums[-2, k], sums[-1, k] = shares[k] + value, by_mean, by_var
        top = max(top, shares[k])
    for k in range(size):
        shares[k] = math.exp(shares[k] - top)
        total += shares[k]
    for k in range(size):
        shares[k] = shares[k] / total if shares[k] > _NO_SHARE else 0.0
    return top + math.log(total)


@merged
def _average(
    block: Block,
    group: int,
    answers: Matrix,
    first: int,
    rule: tuple[Vector, Vector],
    terms: OutMatrix,
    extras: OutVector,
) -> tuple[float, float, float]:
    """Fill each row's mean terms, and its extras: the means of d_eta_eta, of u times it, and of
    the third derivative.

    Return the sums of the means of d_eta_var, of u times it, and of u^2 d_eta_eta.
    """
    (u, shares), edges, weight = rule, block[0], block[3]
    mixed = with_var = with_itself = 0.0
    for i in range(edges[group], edges[group + 1]):
        row = i - edges[group]
        d_e = d_v = d_ee = d_ev = d_vv = u_ee = u_ev = uu_ee = d_eee = 0.0
        for k in range(u.size):
            if shares[k]:
                pair, share = at(first + row * u.size + k), shares[k]
                slope, bend, twist = answers[1, pair], answers[3, pair], answers[4, pair]
                d_e += share * slope
                d_v += share * answers[2, pair]
                d_ee += share * bend
                d_ev += share * twist
                d_vv += share * answers[5, pair]
                d_eee += share * (twist - slope * bend)
                share *= u[k]
                u_ee += share * bend
                u_ev += share * twist
                uu_ee += share * u[k] * bend
        j, own = at(i), 3 * row
        terms[0, j], terms[1, j], terms[2, j] = 0.0, d_e, d_v
        terms[3, j], terms[4, j], terms[5, j] = d_ee, d_ev, d_vv
        extras[at(own)], extras[at(own + 1)], extras[at(own + 2)] = d_ee, u_ee, 2 * d_eee
        mixed += weight[at(i)] * d_ev
        with_var += weight[at(i)] * u_ev
        with_itself += weight[at(i)] * uu_ee
    return mixed, with_var, with_itself


@merged
def _describe(u: Vector, shares: Vector, sd: float, level: OutVector) -> None:
    """Fill the first four cumulants of b."""
    mean = second = third = fourth = 0.0
    for k in range(u.size):
        mean += shares[k] * u[k]
    for k in range(u.size):
        d = sd * (u[k] - mean)
        second += shares[k] * d * d
        third += shares[k] * d * d * d
        fourth += shares[k] * d * d * d * d
    level[0], level[1], level[2], level[3] = sd * mean, second, third, fourth - 3 * second * second


@merged
def _expand(
    sums: OutMatrix,
    places: tuple[Indices, int],
    rule: tuple[Vector, OutVector, OutVector],
    effect: tuple[int, float],
    level: OutVector,
    out: OutMatrix,
) -> None:
    """Add what a group's expansion has beyond its rows' mean terms.

    `sums` has a column for the gradient at each node, and then those of the three extras.
    """
    (own, count), (u, weights, by_u), (j_sd, sd), size = places, rule, effect, rule[0].size
    mixed, with_sd, third = size + _MIXED, size + _WITH_SD, size + _THIRD
    curvature, whole_third = 1 - sd * sd * sums[-2, mixed], sums[-2, third]
    sums[j_sd, mixed], slope = sums[-2, with_sd], 0.0
    for k in range(size):
        by_u[k] = sd * sums[-2, k] - u[k]
        sums[j_sd, k] = u[k] * sums[-2, k]
        out[j_sd, -1] += weights[k] * sums[j_sd, k]
        slope += weights[k] * sums[-2, k]
    for index in range(count):
        j = own[index]
        add_entry(out, j, j_sd, sums[j, with_sd])
        sums[j, mixed] = sd * sums[j, mixed] + (slope if j == j_sd else 0.0)
        moves, mean = sums[j, mixed] / curvature, 0.0
        for k in range(size):
            out[j, -1] += weights[k] * moves * by_u[k]
            sums[j, k] += moves * by_u[k]
            mean += weights[k] * sums[j, k]
        for k in range(size):
            sums[j, k] = sums[j, k] - mean if weights[k] else 0.0
        if level.size:
            level[CUMULANTS + j] = sd * moves
        if j < j_sd or j == len(sums) - 2:  # The rows at that place move by 1, and all with b.
            follows = sd * moves
            out[j, 1] += sums[j, third] * (1 + 3 * follows * (1 + follows))
            out[j, 1] += whole_third * follows * follows * follows
    weights[size] = 1 / curvature
    add_outer(out, own, count, sums, weights, size + 1)


@merged
def _place(
    edges: Indices, found: Matrix, begin: int, sd: float, extra: int, rules: Rules
) -> tuple[int, int]:
    """Place the nodes of as many groups as fill a run; return the next group, and the pairs."""
    (nodes, logs, ends), end, pairs = rules, begin, 0
    ends[begin] = 0
    while end < edges.size - 1 and pairs < _RUN:
        room = slice(ends[end], ends[end] + _MOST_NODES)
        size = place_nodes(found, end, sd, extra, nodes[room], logs[room])
        pairs += size * (edges[end + 1] - edges[end])
        end += 1
        ends[end] = ends[end - 1] + size
    return end, pairs


@merged
def _add_up(
    block: Block,
    span: tuple[int, int],
    rules: Rules,
    answers: Matrix,
    theta: Vector,
    scratch: tuple[OutIndices, OutIndices, OutMatrix, OutMatrix, OutVector],
    results: tuple[OutMatrix, OutMatrix, OutMatrix],
) -> None:
    """Turn the terms of a run's pairs into its rows' terms, its levels and the expansion."""
    (edges, _, _, _, codes, _), (nodes, logs, ends) = block, rules
    (places, met, sums, by_node, extras), (terms, levels, out) = scratch, results
    j_sd, pair = sd_place(block, theta), 0
    for group in range(*span):
        u, count = nodes[ends[group] : ends[group + 1]], find_places(block, group, places, met)
        shares = by_node[0, : u.size]
        for k in range(u.size):
            shares[k] = logs[ends[group] + k]
        for index in range(len(block[5]) + 3, count):
            for k in range(u.size + 3):
                sums[at(places[index]), k] = 0.0
        out[-1, -1] += _weigh(block, group, answers, pair, shares, sums)
        chain(block, group, (answers[1], pair, u.size), 0, False, sums)
        mixed, with_var, with_itself = _average(
            block, group, answers, pair, (u, shares), terms, extras
        )
        chain(block, group, (extras, 0, 3), u.size, True, sums)
        sums[-1, u.size + _MIXED], sums[-1, u.size + _WITH_SD] = mixed, with_var
        sums[j_sd, u.size + _WITH_SD], level = with_itself, extras[:0]
        if len(levels):
            level = levels[int(codes[0, edges[group]])]
            _describe(u, shares, theta[j_sd], level)
        _expand(sums, (places, count), (u, by_node[0], by_node[1]), (j_sd, theta[j_sd]), level, out)
        pair += u.size * (edges[group + 1] - edges[group])


@kernel
def exact_groups(
    block: Block,
    pooled: Matrix,
    model: Compiled,
    tables: Tables,
    theta: Vector,
    terms: OutMatrix,
    out: OutMatrix,
) -> None:
    """Integrate each group of a block; see `sweep_groups`."""
    (edges, x, eta, _, _, _), (likelihood, by_count, _, (_, levels)) = block, model
    sd, var = theta[sd_place(block, theta)], theta[-1]
    extra = 3 if len(levels) else 0  # Cumulants need more nodes than the likelihood does.
    found = find_modes(block, pooled, model, tables, sd, var, terms)
    nodes, logs = np.empty(_RUN + _MOST_NODES), np.empty(_RUN + _MOST_NODES)
    ends, places, met = (
        np.empty(edges.size, np.int64),
        np.empty(theta.size, np.int64),
        np.zeros(theta.size, np.int64),
    )
    begin, extras = 0, np.empty(3 * x.size)
    while begin < edges.size - 1:
        end, pairs = _place(edges, found, begin, sd, extra, (nodes, logs, ends))
        counts, shifted, answers = np.empty(pairs), np.empty(pairs), room_for_terms(pairs)
        pair, width = 0, 0
        for group in range(begin, end):
            width = max(width, ends[group + 1] - ends[group] + 3)
            for i in range(edges[group], edges[group + 1]):
                for k in range(ends[group], ends[group + 1]):
                    counts[at(pair)] = x[at(i)]
                    shifted[at(pair)] = min(eta[at(i)] + sd * nodes[at(k)], HIGHEST_ETA)
                    pair += 1
        call(by_count, (likelihood, counts, shifted, var, tables, 1.0, answers))
        scratch = places, met, np.empty((theta.size, width)), np.empty((2, width)), extras
        _add_up(
            block, (begin, end), (nodes, logs, ends), answers, theta, scratch, (terms, levels, out)
        )
        begin = end
