"""Reading tables: piecewise polynomials on even pieces, and plain values by count."""

import math

from vebpm_py._kernels.jit import Cube, OutMatrix, OutVector, Vector, inlined, kernel
from vebpm_py._kernels.lanes import (
    WIDTH,
    Lanes,
    any_of,
    floor,
    gather,
    load,
    polynomials,
    store,
    where,
)

TERMS = 6
PIECES_PER_UNIT = 16


@inlined
def locate(table: Cube, origin: float, at: Lanes) -> tuple[Lanes, Lanes]:
    """Return where each point's piece starts, and the point within it: NaN outside the table.

    table[piece, power, curve] is a coefficient in a variable that runs from -1/2 to 1/2. There is
    at least one piece, and an even number of curves.
    """
    position = (at - origin) * PIECES_PER_UNIT
    inside = (position >= 0.0) & (position < len(table))
    piece = where(inside, floor(position), 0.0)
    return piece * (TERMS * table.shape[2]), where(inside, position - piece - 0.5, math.nan)


@inlined
def any_nan(value: Lanes) -> bool:
    return any_of(~(value >= -math.inf))  # type: ignore[no-any-return]


@kernel
def look_up(table: Cube, origin: float, at: Vector, out: OutMatrix) -> bool:
    """Fill a row of values for each curve, and return whether any is NaN."""
    missed = False
    for curve in range(0, table.shape[2], 2):
        one, other = out[curve], out[curve + 1]
        for i in range(0, at.size, WIDTH):
            start, u = locate(table, origin, load(at, i))
            first, second = polynomials(table, start + curve, u, table.shape[2], TERMS, 2)
            store(one, i, first)
            store(other, i, second)
            missed |= any_nan(first)
    return missed


@kernel
def look_up_pair(
    table: Cube,
    origin: float,
    both_locations: bool,
    x: Vector,
    log_s: Vector,
    mean: Vector,
    var: Vector,
    location: OutVector,
    other: OutVector,
) -> bool:
    """Read two curves at eta + var x, and return whether any is NaN.

    A location is tabulated as its distance from mean + var x.
    """
    missed = False
    for i in range(0, location.size, WIDTH):
        anchor = load(mean, i) + load(var, i) * load(x, i)
        start, u = locate(table, origin, anchor + load(log_s, i))
        first, second = polynomials(table, start, u, 2, TERMS, 2)
        store(location, i, anchor + first)
        store(other, i, anchor + second if both_locations else second)
        missed |= any_nan(first)
    return missed


@kernel
def take(table: Vector, counts: Vector, out: OutVector) -> None:
    """Fill table[counts], for whole counts inside the table."""
    for i in range(0, out.size, WIDTH):
        store(out, i, gather(table, load(counts, i)))
