"""Replacing many rows by a few weighted ones with the same objective.

For each count, the objective is analytic in log s within pi of the real line. So the rows that
share a count and a cell of log s, two units wide, can be replaced by 16 Chebyshev nodes whose
weights reproduce every polynomial of degree 15. The error is about 1e-13, and weights can be
negative. Compressing the result again changes nothing, so summaries merge by concatenation.
"""

import math

import numpy as np

from vebpm_py.kernels.jit import Indices, OutIndices, OutMatrix, Vector, helper, inlined, kernel
from vebpm_py.kernels.lanes import add_products

NODES = 16
CELL_WIDTH = 2.0
LARGE_COUNT = 1024
"""With unequal exposures, counts from here on stay as they are: rounding grows with the count."""
_HISTOGRAM_SIZE = 1 << 16

_ANGLES = np.pi * (np.arange(NODES) + 0.5) / NODES
_PLACES = np.cos(_ANGLES)
# Moments are of products of T1, T2, T4 and T8: as cheap as powers, and well conditioned.
_BASIS = [
    np.prod([np.cos(bit * _ANGLES) ** bool(k & bit) for bit in (1, 2, 4, 8)], axis=0)
    for k in range(NODES)
]
_WEIGHTS_FROM_MOMENTS = np.ascontiguousarray(np.linalg.inv(_BASIS))


@inlined
def _at(values: Vector, i: int) -> float:
    return values[i if values.size > 1 else 0]  # type: ignore[no-any-return]


@inlined
def cell_of(log_s: float) -> int:
    """Return the number of the cell that holds a finite log s."""
    return math.floor(log_s / CELL_WIDTH)


@inlined
def _emit(out: OutMatrix, at: int, x: float, log_s: float, weight: float) -> int:
    out[0, at], out[1, at], out[2, at] = x, log_s, weight
    return at + 1


@helper
def _histogram(x: Vector, log_s: Vector, weight: Vector, bins: int, out: OutMatrix, at: int) -> int:
    totals, shared = np.zeros(bins), 0.0
    for i in range(x.size):
        count, row_weight = x[i], _at(weight, i)
        if _at(log_s, i) > -math.inf:
            shared = _at(log_s, i)
            if count < bins and count == int(count):
                totals[np.uint64(int(count))] += row_weight
            elif row_weight != 0:
                at = _emit(out, at, count, shared, row_weight)
    for k in range(bins):
        if totals[k] != 0:
            at = _emit(out, at, float(k), shared, totals[k])
    return at


@helper
def _interpolate(
    x: Vector,
    log_s: Vector,
    weight: Vector,
    bins: int,
    first: int,
    cells: int,
    out: OutMatrix,
    at: int,
) -> int:
    spare = bins * cells  # The key of rows that belong to no cell.
    keys, slots = np.empty(x.size, np.uint32), np.zeros(spare + 1, np.int32)
    for i in range(x.size):
        count = x[i]
        fits = (count < bins) & (count == np.floor(count)) & (log_s[i] > -math.inf)
        key = count * cells + (np.floor(log_s[i] / CELL_WIDTH) - first)
        keys[i] = np.int32(key if fits & (_at(weight, i) != 0) else spare)
    for i in range(x.size):
        slots[keys[i]] += 1
    used = 0
    for key in range(spare + 1):
        crowded = slots[key] > NODES and key < spare
        slots[key] = used if crowded else -1
        used += NODES * crowded
    moments = np.zeros(used)
    for i in range(x.size):
        slot, row_weight = slots[keys[i]], _at(weight, i)
        if slot >= 0:
            position = log_s[i] / CELL_WIDTH
            t1 = 2 * (position - np.floor(position)) - 1
            t2 = 2 * t1 * t1 - 1
            t4 = 2 * t2 * t2 - 1
            add_products(moments, slot, row_weight, (t1, t2, t4, 2 * t4 * t4 - 1))
        elif row_weight != 0 and log_s[i] > -math.inf:
            at = _emit(out, at, x[i], log_s[i], row_weight)
    for key in range(spare):
        if slots[key] >= 0:
            for node in range(NODES):
                node_weight = 0.0
                for k in range(NODES):
                    node_weight += _WEIGHTS_FROM_MOMENTS[node, k] * moments[slots[key] + k]
                place = CELL_WIDTH * (first + key % cells + 0.5 * (1 + _PLACES[node]))
                at = _emit(out, at, float(key // cells), place, node_weight)
    return at


@kernel
def compress_columns(
    starts: Indices,
    x: Vector,
    log_s: Vector,
    weight: Vector,
    top: float,
    low: float,
    high: float,
    out_starts: OutIndices,
    out: OutMatrix,
) -> None:
    """Compress each column's rows into the three rows of `out`: x, log s and weight.

    `top` bounds x, and `low` and `high` bound the finite log s. Rows with no weight or exposure
    are dropped, and the output is never longer than the input.
    """
    out_starts[0] = 0
    for column in range(starts.size - 1):
        begin, end, at = starts[column], starts[column + 1], out_starts[column]
        counts = x[begin:end]
        exposures = log_s[begin:end] if log_s.size > 1 else log_s
        weights = weight[begin:end] if weight.size > 1 else weight
        bins = int(min(top + 1, end - begin))  # So that the table costs no more than the rows.
        if low == high:
            at = _histogram(counts, exposures, weights, min(bins, _HISTOGRAM_SIZE), out, at)
        else:
            first = cell_of(low)
            cells = cell_of(high) - first + 1
            at = _interpolate(
                counts, exposures, weights, min(bins, LARGE_COUNT), first, cells, out, at
            )
        out_starts[column + 1] = at


@kernel
def add_zeros(
    starts: Indices,
    observations: Indices,
    values: Vector,
    log_s: Vector,
    weight: Vector,
    cells: Indices,
    cell_sizes: Indices,
    nodes: Vector,
    node_weights: Vector,
    node_cells: Indices,
    out_starts: OutIndices,
    out: OutMatrix,
) -> None:
    """Write each sparse column as weighted rows, at a cost that grows with its stored entries.

    A column's zeros are the nodes that summarise every observation, minus its stored entries. A
    cell with no zeros is left out, so that its rounding cannot swamp large counts. NaN entries are
    subtracted and not added back. Observations in cell -1 carry no weight or exposure.
    """
    zeros = np.empty(cell_sizes.size, np.int64)
    at = out_starts[0] = 0
    for column in range(starts.size - 1):
        for cell in range(zeros.size):
            zeros[cell] = cell_sizes[cell]
        for k in range(starts[column], starts[column + 1]):
            if cells[observations[k]] >= 0:
                zeros[cells[observations[k]]] -= 1
        for k in range(nodes.size):
            if zeros[node_cells[k]] > 0:
                at = _emit(out, at, 0.0, nodes[k], node_weights[k])
        for k in range(starts[column], starts[column + 1]):
            i = observations[k]
            if cells[i] >= 0 and zeros[cells[i]] > 0:
                at = _emit(out, at, 0.0, log_s[i], -weight[i])
            if cells[i] >= 0 and not math.isnan(values[k]):
                at = _emit(out, at, values[k], log_s[i], weight[i])
        out_starts[column + 1] = at
