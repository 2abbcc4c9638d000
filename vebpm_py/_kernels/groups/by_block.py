"""One pass over rows that are sorted by group. The first row of their design holds its codes."""

import math

import numpy as np

from vebpm_py._kernels.calls import call
from vebpm_py._kernels.elementary import exp
from vebpm_py._kernels.groups.sums import Block
from vebpm_py._kernels.jit import Matrix, OutIndices, OutMatrix, Vector, at, kernel, merged
from vebpm_py._kernels.lanes import WIDTH, at_most, load, store, where
from vebpm_py._kernels.row_terms import room_for_tables, room_for_terms
from vebpm_py._kernels.spans import Swept, between, counted_from
from vebpm_py._kernels.sweep import Compiled, add_rows, fill_eta

_BLOCK = 1 << 12
_IDLE_ETA = -40.0  # Of a row that takes no part, so that its terms are finite.


@merged
def _next_groups(codes: Vector, begin: int, edges: OutIndices) -> int:
    """Fill the edges of the groups that make up the next block, and count them."""
    count, i = 0, begin
    while i < min(codes.size, begin + _BLOCK):
        code = codes[i]
        while i < codes.size and codes[at(i)] == code:
            i += 1
        count += 1
        edges[count] = i - begin
    return count


@merged
def _block(rows: Swept, edges: OutIndices, scaling: Matrix, theta: Vector) -> Block:
    x, log_s, given, design = rows
    eta, weight, numbers = np.empty(x.size), np.empty(x.size), np.empty((scaling.shape[1], x.size))
    fill_eta(design[1:], scaling, theta, log_s, eta)
    for i in range(0, x.size, WIDTH):
        counted = counted_from(x, eta, given, i)
        own = where(counted, load(given, i), 0.0)
        store(weight, i, own)
        store(eta, i, where(counted, load(eta, i), _IDLE_ETA))
        for k in range(len(numbers)):
            value = (load(design[k - len(numbers)], i) - scaling[0, k]) * scaling[1, k]
            store(numbers[k], i, where(counted, own * value, 0.0))
    return edges, x, eta, weight, design[: len(design) - len(numbers)], numbers


@merged
def _pooled(block: Block, var: float) -> OutMatrix:
    """Return the x and eta of each group as one Poisson count, from which its search starts."""
    edges, x, eta, weight, _, _ = block
    pooled, rates = np.empty((2, edges.size - 1)), np.empty(x.size)
    for i in range(0, x.size, WIDTH):
        store(rates, i, exp(at_most(load(eta, i), 600.0)))
    for group in range(edges.size - 1):
        count = rate = 0.0
        for i in range(edges[group], edges[group + 1]):
            count += weight[at(i)] * x[at(i)]
            rate += weight[at(i)] * rates[at(i)]
        pooled[0, group] = max(count, 0.0)
        pooled[1, group] = math.log(max(rate, 1e-300)) + 0.5 * min(var, 2.0)
    return pooled


@kernel
def sweep_groups(rows: Swept, model: Compiled, theta: Vector, out: OutMatrix) -> None:
    """Add the groups' expansion at theta to `out`.

    The model ends with the address of a method, and a matrix in which that describes each level,
    unless it is empty. The method fills the rows' terms, and adds the rest of the expansion.
    """
    _, _, scaling, (method, _) = model
    tables, of_rows = room_for_tables(), np.zeros(out.shape)
    edges, begin = np.zeros(min(rows[0].size, _BLOCK) + 1, np.int64), 0
    while begin < rows[0].size:
        count = _next_groups(rows[3][0], begin, edges)
        own = between(rows, begin, begin + edges[count])
        block = _block(own, edges[: count + 1], scaling, theta)
        _, x, eta, weight, _, _ = block
        terms = room_for_terms(x.size)
        call(method, (block, _pooled(block, theta[-1]), model, tables, theta, terms, out))
        add_rows((x, eta, weight, own[3][1:]), scaling, eta, terms, of_rows)
        begin += x.size
    for j in range(len(out)):
        for k in range(out.shape[1]):
            out[j, k] += of_rows[j, k] if k != 1 else 0.0  # The method has the third derivatives.
