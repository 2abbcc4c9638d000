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
    coefficients: Sequence[Floats]

    def __call__(self, at: Floats) -> list[Floats]:
        values = [np.empty(at.size) for _ in self.coefficients]
        pairs = zip(self.coefficients, values, strict=True)
        if sum(look_up(pieces, self.origin, at, out) for pieces, out in pairs):
            missed = np.isnan(values[0])
            for out, direct in zip(values, self.curve(at[missed]), strict=True):
                out[missed] = direct
        return values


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
    coefficients[:, ~smooth.all(axis=0)] = np.nan
    return Table(curve, origin, list(coefficients))
