"""Tables that replace an integral per row.

At a fixed var the exact posterior depends on log lam alone, up to a shift. So does anything
computed from its shape, and a few thousand integrals serve any number of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from vebpm_py.arrays import Floats
from vebpm_py.kernels.lookup import PIECES_PER_UNIT, TERMS, look_up

Curve: TypeAlias = Callable[[Floats], Sequence[Floats]]
"""Gives some smooth quantities at each point."""

SAMPLE = 2048
"""So many rows set a table's range. Fewer rows than this never repay one."""

_PLACES = chebyshev.chebpts1(TERMS) / 2
_TO_POWERS = np.linalg.inv(polynomial.polyvander(_PLACES, TERMS - 1))
_MARGIN = 1.0
# The last term of a piece is about 100 times its error, if the curve is smooth there.
_LAST_TERM = 1e-9 * 2 ** (2 * TERMS - 3)
_ROWS_PER_NODE = 4


@dataclass(frozen=True, eq=False)
class Table:
    """A curve in polynomial pieces. Points that no piece covers accurately go to the curve."""

    curve: Curve
    origin: float
    coefficients: Floats

    def __call__(self, at: Floats) -> list[Floats]:
        values = np.empty((len(self.coefficients), at.size))
        if look_up(self.coefficients, self.origin, at, values):
            missed = np.isnan(values[0])
            values[:, missed] = self.curve(at[missed])
        return list(values)


@np.errstate(invalid="ignore")
def tabulated(curve: Curve, sample: Floats, rows: int) -> Curve:
    """Return the curve as a table over the range of a sample, if that is cheaper for the rows."""
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return curve
    origin = np.floor(sample.min() - _MARGIN)
    pieces = int((sample.max() + _MARGIN - origin) * PIECES_PER_UNIT) + 1
    if pieces * TERMS * _ROWS_PER_NODE > rows:
        return curve
    nodes = origin + (np.arange(pieces)[:, None] + 0.5 + _PLACES) / PIECES_PER_UNIT
    values = np.array(curve(nodes.ravel())).reshape(-1, pieces, TERMS)
    coefficients = values @ _TO_POWERS.T
    smooth = abs(coefficients[..., -1]) <= _LAST_TERM * np.maximum(1, abs(coefficients[..., 0]))
    coefficients[:, ~(smooth & np.isfinite(values).all(axis=2)).all(axis=0)] = np.nan
    return Table(curve, origin, coefficients)
