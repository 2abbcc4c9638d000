"""Sums over one group's rows, as vectors in theta, and their outer products."""

import numpy as np

from vebpm_py._kernels.jit import (
    Indices,
    Matrix,
    OutIndices,
    OutMatrix,
    OutVector,
    Strided,
    Vector,
    helper,
    inlined,
)

Block = tuple[Indices, Vector, Vector, Vector, Strided, Matrix]
"""Where each group begins; and the rows' x, eta, weight, codes and weighted numbers.

The codes are those of the group, and then the place of each category's level.
"""

CUMULANTS = 4
"""A level is described by so many cumulants of b, and then by the slope of its mean in theta."""


@inlined
def at(index: int) -> int:
    """Return an index that numba need not test for being negative."""
    return np.uintp(index)  # type: ignore[return-value]


@inlined
def sd_place(block: Block, theta: Vector) -> int:
    return theta.size - 3 - len(block[5])


@helper
def find_places(block: Block, group: int, places: OutIndices, met: OutIndices) -> int:
    """List the places of theta that a group's rows move with, and count them.

    `met` holds the last group that met each place, counted from 1.
    """
    edges, _, _, _, codes, numbers = block
    count = len(numbers) + 3
    for k in range(count):
        places[k] = places.size - count + k
    for category in range(1, len(codes)):
        for i in range(edges[group], edges[group + 1]):
            place = int(codes[category, at(i)])
            if met[place] <= group:
                met[place], places[count] = group + 1, place
                count += 1
    return count


@helper
def chain(
    block: Block, group: int, values: Vector, width: int, column: int, sums: OutMatrix
) -> None:
    """Add each row's `width` values, times the slope of its eta in theta, to columns of `sums`."""
    edges, _, _, weight, codes, numbers = block
    first, mean = edges[group], len(sums) - 2
    for i in range(first, edges[group + 1]):
        own = (i - first) * width
        for term in range(len(numbers) + len(codes)):
            place, slope = mean - term, weight[at(i)]
            if term > len(numbers):
                place = int(codes[term - len(numbers), at(i)])
            elif term:
                slope = numbers[len(numbers) - term, at(i)]
            for k in range(width):
                sums[at(place), at(column + k)] += slope * values[at(own + k)]


@inlined
def add_entry(out: OutMatrix, j: int, k: int, value: float) -> None:
    """Add to an entry of the Hessian."""
    out[at(min(j, k)), at(0 if j == k else 2 + max(j, k))] += value


@helper
def add_outer(
    out: OutMatrix, places: Indices, count: int, vectors: Matrix, weights: OutVector, width: int
) -> None:
    """Add the weighted outer products of the first columns of `vectors` to the Hessian."""
    for a in range(count):
        for b in range(a + 1):
            j, k, total = places[a], places[b], 0.0
            for c in range(width):
                total += weights[c] * vectors[at(j), c] * vectors[at(k), c]
            add_entry(out, j, k, total)
