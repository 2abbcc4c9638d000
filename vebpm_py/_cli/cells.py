"""From a column of cells to numbers, flags or categories. Nothing ambiguous is guessed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from vebpm_py._cli.layout import MISSING
from vebpm_py._cli.table_files import ROW, Table

_TRUE, _FALSE = ["true", "t", "yes", "y", "1", "1.0"], ["false", "f", "no", "n", "0", "0.0"]
# Reads as a thousand or more with one decimal mark, and as a fraction with the other.
_TWO_WAYS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_GROUPING = r"[\s'’]"


def _number_pattern(decimal: str, group: str) -> str:
    digits = (
        rf"(\d*|[1-9]\d{{0,2}}([{group}\s'’]\d{{3}})+|[1-9]\d?([{group}]\d{{2}})+[{group}]\d{{3}})"
    )
    return rf"^[-+]?{digits}([{decimal}]\d*)?([eE][-+]?\d+)?$"


_NUMBERS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


@dataclass(frozen=True, eq=False)
class Cells:
    """A table's rows of data, read column by column."""

    table: Table
    decimal: str | None
    spellings: str | None
    numeric: tuple[str, ...]
    """The columns in use, which together show the file's decimal mark."""

    def where(self, name: str, at: int) -> str:
        """Name a cell as the user would find it."""
        value, label = self.table.column(name)[at], self.table.name(name)
        shown = (
            "an empty cell"
            if value is None
            else repr(value if len(str(value)) < 60 else f"{value[:57]}...")
        )
        return f"row {self.table.cells[ROW][at]}, column {label!r}: {shown}"

    def _refuse(self, name: str, faults: pl.Series, reason: str) -> None:
        if faults.any():
            raise ValueError(f"{self.where(name, faults.arg_true()[0])} {reason}")

    def text(self, name: str) -> pl.Series:
        """Return trimmed text, with null for the usual marks of a missing value."""
        cell = pl.first().cast(pl.String).str.strip_chars()
        return (
            self.table.column(name)
            .to_frame()
            .select(pl.when(~cell.str.to_lowercase().is_in(MISSING)).then(cell))
            .to_series()
        )

    def category(self, name: str) -> pl.Series:
        """Return levels as text. "None" is a level, as in a dose."""
        column = self.table.column(name).cast(pl.String).str.normalize("NFKC")
        column = column.str.replace_all(r"\s+", " ").str.strip_chars()
        is_level = self.text(name).is_not_null() | (column.str.to_lowercase() == "none")
        column = column.set(~is_level.fill_null(False), None)
        if self.spellings == "keep":
            return column
        # "al" and "AL" are one state, but "Aa" and "AA" are two genotypes.
        key = pl.first().str.to_lowercase().str.strip_chars_end(".")
        merged = column.to_frame().select(pl.first().first().over(key)).to_series()
        if self.spellings is None:
            reason = (
                "is spelt almost like an earlier level; pass --spellings merge or --spellings keep"
            )
            self._refuse(name, merged != column, reason)
        return merged

    @cached_property
    def _mark(self) -> str | None:
        """The decimal mark, if some number can be read only one way."""
        if self.decimal:
            return self.decimal
        for name in self.numeric:
            if self.table.column(name).dtype.is_float():
                return "point"
            if self.table.column(name).dtype == pl.String:
                point, comma = (
                    self.text(name).str.contains(pattern) for pattern in _NUMBERS.values()
                )
                only = [(point & ~comma).sum(), (comma & ~point).sum()]
                if any(only):
                    return "point" if only[0] >= only[1] else "comma"
        return None

    def _parsed(self, name: str) -> tuple[pl.Series, pl.Series]:
        text, mark = self.text(name), self._mark or "point"
        digits = text.str.replace("−", "-", literal=True)
        sound = digits.str.contains(_NUMBERS[mark])
        digits = digits.str.replace_all(f"{_GROUPING}|[{',' if mark == 'point' else '.'}]", "")
        values = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        return values, text.is_not_null() & ~(sound & values.is_not_null())

    def numbers(self, name: str) -> Any:
        """Return a column as numbers, with NaN where a value is missing."""
        column = self.table.column(name)
        if column.dtype.is_integer() or column.dtype.is_float():
            return column.to_numpy()
        if column.dtype == pl.Boolean or column.dtype.is_decimal():
            return column.cast(pl.Float64).to_numpy()
        values, bad = self._parsed(name)
        self._refuse(name, bad, "is not a number")
        if self._mark is None:
            reason = "could be thousands or a fraction; pass --decimal point or --decimal comma"
            self._refuse(name, self.text(name).str.contains(_TWO_WAYS), reason)
        return values.to_numpy()

    def covariate(self, name: str) -> Any:
        """Return numbers if most of the column is numbers, and otherwise levels."""
        if self.table.column(name).dtype.is_numeric():
            return self.numbers(name)
        if self.table.column(name).dtype != pl.String:
            return self.category(name)
        bad = self._parsed(name)[1]
        return (
            self.category(name) if 2 * bad.sum() > self.text(name).count() else self.numbers(name)
        )

    def flags(self, name: str) -> Any:
        """Return a column of true and false, in any usual spelling."""
        words = self.text(name).str.to_lowercase().fill_null("")
        self._refuse(name, ~words.is_in(_TRUE + _FALSE), "is neither true nor false")
        return words.is_in(_TRUE).to_numpy()

    def without_blank_rows(self) -> "Cells":
        frame, first = self.table.cells, self.table.column(self.numeric[0])
        if first.dtype != pl.String and not first.has_nulls():
            return self
        cells = pl.exclude(ROW).cast(pl.String, strict=False).str.strip_chars().fill_null("")
        return self._keeping(frame.filter(pl.any_horizontal(cells != "")))

    def without_rows(self, rows: list[int]) -> "Cells":
        return self._keeping(self.table.cells.filter(~pl.col(ROW).is_in(rows))) if rows else self

    def _keeping(self, frame: pl.DataFrame) -> "Cells":
        return replace(self, table=replace(self.table, cells=frame))
