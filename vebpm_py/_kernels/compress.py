"""Replacing many rows by a few weighted ones with the same objective.

For each count, the objective is analytic in log s within pi of the real line. So the rows that
share a count and a cell of log s, two units wide, can be replaced by 16 Chebyshev nodes whose
weights reproduce every polynomial of degree 15. The error is about 1e-13, and weights can be
negative. Compressing the result again changes nothing, so summaries merge by concatenation.
"""

import math

import numpy as np

from vebpm_py._kernels.jit import (
    Indices,
    OutIndices,
    OutMatrix,
    OutVector,
    Vector,
    helper,
    inlined,
    kernel,
    merged,
)
from vebpm_py._kernels.lanes import (
    WIDTH,
    add_products,
    any_of,
    at_least,
    floor,
    gather,
    load,
    store,
    where,
)
from vebpm_py._kernels.spans import Columns, counted_from, rows_of

NODES = 16
CELL_WIDTH = 2.0
LARGE_COUNT = 1024
"""With unequal exposures, counts from here on stay as they are: rounding grows with the count."""
_HISTOGRAM_SIZE = 1 << 15
_TALLIES = 4  # So that equal counts in a row need not wait for each other's sums.
_TALLY = np.arange(float(WIDTH)) % _TALLIES

_ANGLES = np.pi * (np.arange(NODES) + 0.5) / NODES
_PLACES = np.cos(_ANGLES)
# Moments are of products of T1, T2, T4 and T8: as cheap as powers, and well conditioned.
_BASIS = [
    np.prod([np.cos(bit * _ANGLES) ** bool(k & bit) for bit in (1, 2, 4, 8)], axis=0)
    for k in range(NODES)
]
_WEIGHTS_FROM_MOMENTS = np.ascontiguousarray(np.linalg.inv(_BASIS))


@inlined
def _emit(out: OutMatrix, at: int, x: float, log_s: float, weight: float) -> int:
    out[0, at], out[1, at], out[2, at] = x, log_s, weight
    return at + 1


@helper
def _histogram(
    x: Vector, log_s: Vector, weight: Vector, shared: float, bins: int, out: OutMatrix, at: int
) -> int:
    totals, scratch = np.zeros((bins + 1, _TALLIES)), np.empty((2, WIDTH))
    for begin in range(0, x.size, WIDTH):
        count, counted = load(x, begin), counted_from(x, log_s, weight, begin)
        fits = counted & (count < bins) & (count == floor(count))
        store(scratch, 0, load(weight, begin))
        add_products(totals, where(fits, count, bins) * _TALLIES + load(_TALLY, 0), scratch, 0)
        if any_of(counted & ~fits):
            store(scratch, WIDTH, where(counted & ~fits, count, -1.0))
            for lane in range(WIDTH):
                if scratch[1, lane] >= 0:
                    at = _emit(out, at, scratch[1, lane], shared, scratch[0, lane])
    for k in range(bins):
        total = 0.0
        for tally in range(_TALLIES):
            total += totals[k, tally]
        if total != 0:
            at = _emit(out, at, float(k), shared, total)
    return at


@helper
def _absorb(
    x: Vector,
    log_s: Vector,
    weight: Vector,
    grid: tuple[int, int, int],
    slots: OutVector,
    moments: OutVector,
    may_open: bool,
    out: OutMatrix,
    at: int,
) -> int:
    """Add rows to the moments of their cells, and pass on those whose cell is not open.

    A cell's slot counts down from 0 as its rows pass. Once they outnumber its nodes it opens, and
    the slot holds the place of its moments. Place 0 takes what is not wanted.
    """
    bins, lowest, cells = grid
    spare, used = bins * cells, 0  # The key of rows that belong to no cell.
    scratch = np.empty((6, WIDTH))
    for begin in range(0, x.size, WIDTH):
        count, position = load(x, begin), load(log_s, begin) / CELL_WIDTH
        cell, counted = floor(position), counted_from(x, log_s, weight, begin)
        fits = counted & (count < bins) & (count == floor(count))
        key = where(fits, count * cells + cell - lowest, spare)
        place = at_least(gather(slots, key), 0.0)
        store(scratch, 0, load(weight, begin))
        chebyshev = 2.0 * (position - cell) - 1.0
        for k in range(1, 5):
            store(scratch, k * WIDTH, chebyshev)
            chebyshev = 2.0 * chebyshev * chebyshev - 1.0
        if any_of(place > 0.0):
            add_products(moments, place, scratch, 4)
        if any_of(counted & (place == 0.0)):
            store(scratch, 5 * WIDTH, where(counted & (place == 0.0), key, -1.0))
            for lane in range(WIDTH):
                own = int(scratch[5, lane])
                if own >= 0:
                    at = _emit(out, at, x[begin + lane], log_s[begin + lane], scratch[0, lane])
                    if may_open and own < spare and slots[own] <= 0:
                        opens = slots[own] == -NODES
                        used += NODES * opens
                        slots[own] = used if opens else slots[own] - 1
    return at


@merged
def _interpolate(
    x: Vector, log_s: Vector, weight: Vector, grid: tuple[int, int, int], out: OutMatrix, at: int
) -> int:
    bins, lowest, cells = grid
    slots, moments = (
        np.zeros(bins * cells + 1),
        np.zeros(min(x.size, NODES * bins * cells) + 2 * NODES),
    )
    moments = moments[8 - int(moments.ctypes.data & np.uint64(63)) // 8 :]  # On whole cache lines.
    for may_open in (True, False):
        end = _absorb(x, log_s, weight, grid, slots, moments, may_open, out, at)
        # The rows that passed before their cell opened belong in it too.
        x, log_s, weight = out[0, at:end], out[1, at:end], out[2, at:end]
    at = end
    for key in range(slots.size):
        if slots[key] > 0:
            for node in range(NODES):
                node_weight = 0.0
                for k in range(NODES):
                    node_weight += _WEIGHTS_FROM_MOMENTS[node, k] * moments[int(slots[key]) + k]
                place = CELL_WIDTH * (lowest + key % cells + 0.5 * (1 + _PLACES[node]))
                at = _emit(out, at, float(key // cells), place, node_weight)
    return at


@kernel
def tally_columns(
    columns: Columns, top: float, log_s: float, ends: OutIndices, out: OutMatrix
) -> None:
    """Do what `compress_columns` does, for rows that all have this log s or none."""
    for column in range(ends.size - 1):
        x, own_log_s, weight, _ = rows_of(columns, column)
        bins = min(min(int(top) + 1, x.size), _HISTOGRAM_SIZE)
        ends[column + 1] = _histogram(x, own_log_s, weight, log_s, bins, out, ends[column])


@kernel
def compress_columns(
    columns: Columns, top: float, lowest: int, cells: int, ends: OutIndices, out: OutMatrix
) -> None:
    """Compress each column's rows into the three rows of `out`: x, log s and weight.

    `top` bounds x, and the finite log s lie in so many cells from the lowest. Rows with no weight
    or exposure are dropped, and the output is never longer than the input.
    """
    for column in range(ends.size - 1):
        x, log_s, weight, _ = rows_of(columns, column)
        bins = min(min(int(top) + 1, x.size), LARGE_COUNT)  # The table costs no more than the rows.
        ends[column + 1] = _interpolate(x, log_s, weight, (bins, lowest, cells), out, ends[column])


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
