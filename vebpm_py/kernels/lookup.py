"""Reading tables: piecewise polynomials on even pieces, and plain values by count."""

import math

from vebpm_py.kernels.jit import Matrix, OutVector, Vector, kernel
from vebpm_py.kernels.lanes import WIDTH, any_of, floor, gather, load, store, where

TERMS = 6
PIECES_PER_UNIT = 16


@kernel
def look_up(coefficients: Matrix, origin: float, at: Vector, out: OutVector) -> bool:
    """Fill the values, with NaN outside the table, and return whether there is any NaN.

    Row k holds the coefficients of piece k, lowest power first, in a variable from -1/2 to 1/2.
    """
    missed = False
    for i in range(0, out.size, WIDTH):
        position = (load(at, i) - origin) * PIECES_PER_UNIT
        inside = (position >= 0.0) & (position < coefficients.shape[0])
        piece = where(inside, floor(position), 0.0)
        u, start = position - piece - 0.5, piece * TERMS
        value = gather(coefficients, start, TERMS - 1)
        for power in range(TERMS - 2, -1, -1):
            value = value * u + gather(coefficients, start, power)
        value = where(inside, value, math.nan)
        store(out, i, value)
        missed |= any_of(~(value == value))
    return missed


@kernel
def take(table: Vector, counts: Vector, out: OutVector) -> None:
    """Fill table[counts], for whole counts inside the table."""
    for i in range(0, out.size, WIDTH):
        store(out, i, gather(table, load(counts, i), 0))
