"""Sums over one group's rows, as vectors in theta, and their outer products."""

from vebpm_py._kernels.jit import (
    Indices,
    Matrix,
    OutIndices,
    OutMatrix,
    OutVector,
    Strided,
    Vector,
    at,
    inlined,
)

Block = tuple[Indices, Vector, Vector, Vector, Strided, Matrix]
"""Where each group begins; and the rows' x, eta, weight, codes and weighted numbers.

The codes are those of the group, and then the place of each category's level.
"""

CUMULANTS = 4
"""A level is described by so many cumulants of b, and then by the slope of its mean in theta."""


@inlined
def sd_place(block: Block, theta: Vector) -> int:
    return theta.size - 3 - len(block[5])


@inlined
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


@inlined
def chain(
    block: Block,
    group: int,
    given: tuple[Vector, int, int],
    column: int,
    mean: bool,
    sums: OutMatrix,
) -> None:
    """Sum the rows' values times the slope of their eta in theta, into some columns of `sums`.

    The values are given with where they start, and how many each row has. The mean is optional.
    """
    (edges, _, _, weight, codes, numbers), (values, start, width) = block, given
    first, last, row = edges[group], edges[group + 1], len(sums) - 2 - len(numbers)
    for k in range(width):
        own = start + k - first * width
        for j in range(len(numbers) + mean):
            total = 0.0
            for i in range(first, last):
                slope = numbers[j, at(i)] if j < len(numbers) else weight[at(i)]
                total += slope * values[at(own + i * width)]
            sums[row + j, column + k] = total
        for category in range(1, len(codes)):
            place, total = codes[category, first], 0.0  # Rows of one level are mostly neighbours.
            for i in range(first, last):
                if codes[category, at(i)] != place:
                    sums[int(place), column + k] += total
                    place, total = codes[category, at(i)], 0.0
                total += weight[at(i)] * values[at(own + i * width)]
            sums[int(place), column + k] += total


@inlined
def add_entry(out: OutMatrix, j: int, k: int, value: float) -> None:
    """Add to an entry of the Hessian."""
    out[at(min(j, k)), at(0 if j == k else 2 + max(j, k))] += value


@inlined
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
