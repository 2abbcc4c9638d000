"""Plain-text tables for results."""

import html
import math
from collections.abc import Sequence


class Printable:
    """A result whose ``repr`` is a table, in notebooks too."""

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def number(value: float, decimals: int = 4) -> str:
    """Format a number to a fixed precision, or in scientific form where that would hide it."""
    if math.isnan(value):
        return "n/a"
    return f"{value:.{decimals}f}" if value == 0 or 1e-2 <= abs(value) < 1e12 else f"{value:.3e}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Align rows of equal length: the first column to the left, the others to the right."""
    cells = [
        [number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in cells
    )
