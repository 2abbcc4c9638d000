"""Reading tables: piecewise polynomials on even pieces, and plain values by count."""

import math

from vebpm_py.kernels.jit import Cube, OutMatrix, OutVector, Vector, inlined, kernel
from vebpm_py.kernels.lanes import WIDTH, Lanes, any_of, floor, gather, load, spread, store, where

TERMS = 6
PIECES_PER_UNIT = 16


@inlined
def interpolate(table: Cube, origin: float, curve: int, at: Lanes) -> Lanes:
    """Return one curve's values, or NaN outside the table, which must have a piece.

    table[curve, k] holds the coefficients of piece k, lowest power first, in a variable that runs
    from -1/2 to 1/2.
    """
    position, pieces = (at - origin) * PIECES_PER_UNIT, table.shape[1]
    inside = (position >= 0.0) & (position < pieces)
    piece = where(inside, floor(position), 0.0)
    u, start, value = position - piece - 0.5, piece * TERMS, spread(0)
    for power in range(TERMS - 1, -1, -1):
        value = value * u + gather(table, start, curve * pieces * TERMS + power)
    return where(inside, value, math.nan)


@inlined
def any_nan(value: Lanes) -> bool:
    return any_of(~(value >= -math.inf))  # type: ignore[no-any-return]


@kernel
def look_up(table: Cube, origin: float, at: Vector, out: OutMatrix) -> bool:
    """Fill a row of values for each curve, and return whether any is NaN."""
    missed = False
    for curve in range(len(table)):
        values = out[curve]
        for i in range(0, at.size, WIDTH):
            value = interpolate(table, origin, curve, load(at, i))
            store(values, i, value)
            missed |= any_nan(value)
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
        at = anchor + load(log_s, i)
        first, second = interpolate(table, origin, 0, at), interpolate(table, origin, 1, at)
        store(location, i, anchor + first)
        store(other, i, anchor + second if both_locations else second)
        missed |= any_nan(first)
    return missed


@kernel
def take(table: Vector, counts: Vector, out: OutVector) -> None:
    """Fill table[counts], for whole counts inside the table."""
    for i in range(0, out.size, WIDTH):
        store(out, i, gather(table, load(counts, i), 0))
