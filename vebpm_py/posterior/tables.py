"""Tables that replace an integral per row.

At a fixed var the exact posterior depends on log lam alone, up to a shift. So does anything
computed from its shape, and a few thousand integrals serve any number of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from vebpm_py.arrays import Floats, Integers, floats, part
from vebpm_py.kernels.lookup import PIECES_PER_UNIT, TERMS, look_up
from vebpm_py.posterior.rowwise import RowFunction, apply, rowwise
from vebpm_py.workers import SERIAL, Workers

Curve: TypeAlias = Callable[[Floats], Sequence[Floats]]
"""Gives some smooth quantities at each point."""

SAMPLE = 2048
"""So many rows set a table's range. Fewer rows than this never repay one."""

_PLACES = chebyshev.chebpts2(TERMS) / 2  # With both ends, so that no kink can hide near one.
_TO_POWERS = np.linalg.inv(polynomial.polyvander(_PLACES, TERMS - 1))
_MARGIN = 1.0
# The last term of a piece is about 100 times its error, if the curve is smooth there.
_LAST_TERM = 1e-9 * 2 ** (2 * TERMS - 3)
_ROWS_PER_UNIT = 4 * TERMS * PIECES_PER_UNIT  # A table should serve four rows for each node.
_MOST_COUNTS = 1000
_STRETCH = 4  # A function of one count turns over 1 / sqrt(x), so its pieces are narrower.


@dataclass(frozen=True, eq=False)
class Table:
    """A curve in polynomial pieces. Points that no piece covers accurately go to the curve."""

    curve: Curve
    origin: float
    coefficients: Floats
    outputs: int

    def read(self, at: Floats) -> tuple[Floats, Integers]:
        """Return a row of values for each output, and the points that the table does not cover."""
        values = np.empty((self.coefficients.shape[2], at.size))
        gaps = look_up(self.coefficients, self.origin, at, values)
        return values[: self.outputs], np.flatnonzero(np.isnan(values[0]) if gaps else [])

    def __call__(self, at: Floats) -> list[Floats]:
        values, missed = self.read(at)
        if missed.size:
            values[:, missed] = self.curve(at[missed])
        return list(values)


def tabulated(curve: Curve, sample: Floats, rows: int) -> Curve:
    """Return the curve as a table over the range of a sample, if that is cheaper for the rows."""
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return curve
    origin = np.floor(sample.min() - _MARGIN)
    units = int(np.ceil(sample.max() + _MARGIN - origin))
    if units * _ROWS_PER_UNIT > rows:
        return curve
    return _build(curve, origin, units)


@np.errstate(invalid="ignore")
def _build(curve: Curve, origin: float, units: int) -> Table:
    pieces = units * PIECES_PER_UNIT
    nodes = origin + (np.arange(pieces)[:, None] + 0.5 + _PLACES) / PIECES_PER_UNIT
    values = np.array(curve(nodes.ravel())).reshape(-1, pieces, TERMS)
    coefficients = values @ _TO_POWERS.T
    smooth = abs(coefficients[..., -1]) <= _LAST_TERM * np.maximum(1, abs(coefficients[..., 0]))
    coefficients[:, ~(smooth & np.isfinite(values).all(axis=2)).all(axis=0)] = np.nan
    paired = np.concatenate([coefficients, coefficients[: len(values) % 2]])
    return Table(curve, origin, floats(paired.transpose(1, 2, 0)), len(values))


def tabulated_by_count(
    function: RowFunction, outputs: int, x: Floats, at: Floats, rows: int, workers: Workers = SERIAL
) -> RowFunction:
    """Return the row function of (x, at), with a table in `at` for each common count.

    This serves functions that do not reduce to one number, such as those of a mixture. `x` and
    `at` are a sample of the rows. The tables lie side by side along one axis.
    """
    usable = np.isfinite(at) & (x < _MOST_COUNTS) & (x == np.floor(x))
    if not usable.any():
        return function
    least, low = x[usable].min(), at[usable].min() - _MARGIN / 2
    span = int(np.ceil(_STRETCH * (at[usable].max() + _MARGIN / 2 - low)))
    served = np.bincount((x[usable] - least).astype(int)) * rows / x.size
    saved = np.cumsum(served - span * _ROWS_PER_UNIT / 2)
    if saved.max() <= 0:
        return function

    def curve(place: Floats) -> list[Floats]:
        count, offset = np.divmod(place, span)
        return rowwise(
            function, least + count, low + offset / _STRETCH, outputs=outputs, workers=workers
        )

    table = _build(curve, 0.0, span * (int(saved.argmax()) + 1))

    def read(x: Floats, at: Floats, *out: Floats) -> None:
        offset = _STRETCH * (at - low)
        inside = (offset >= 0) & (offset < span) & (x == np.floor(x))
        values, missed = table.read(np.where(inside, (x - least) * span + offset, -1.0))
        if missed.size:
            values[:, missed] = apply(function, part(x, missed), part(at, missed), outputs=outputs)
        for target, found in zip(out, values, strict=True):
            target[:] = found

    return read
