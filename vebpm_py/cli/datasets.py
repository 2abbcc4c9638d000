"""What a file contributes to a fit: one column of counts, or a matrix of genes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from vebpm_py.cli.cells import Cells
from vebpm_py.cli.request import Request
from vebpm_py.cli.tables import listed, position, read_table

Carried = list[tuple[str, pl.Series]]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Arguments for a fit, with what is needed to speak of them in the file's terms."""

    arguments: dict[str, Any]
    about: dict[str, Any]
    """What was read, for the user to confirm."""
    where: Callable[[str, tuple[int, ...]], str]
    """Names the cell behind a position in an argument."""
    carried: Callable[[], Carried]
    """The columns that an output file starts with."""


def read_column(request: Request) -> Dataset:
    """Read a table."""
    request.refuse("a table", "layer", "genes_in")
    table = read_table(request)
    if request.counts is None and len(table.names) != 1:
        raise ValueError(
            f"there are several columns ({listed(table.names)}); name one with --counts"
        )
    roles = {
        "x": request.counts or table.names[0],
        "s": request.exposure,
        "weights": request.weights,
    }
    used = {
        role: table.names[position(table.names, name)]
        for role, name in roles.items()
        if name is not None
    }
    measured, coded = (
        [table.names[position(table.names, name)] for name in names or []]
        for names in (request.covariate, request.category)
    )
    cells = (
        Cells(table, request.decimal, request.spellings, (*used.values(), *measured))
        .without_blank_rows()
        .without_totals(request.totals)
    )
    frame = cells.table.cells
    if frame.is_empty():
        raise ValueError("the table has no rows of data")

    arguments = {role: cells.numbers(name) for role, name in used.items()}
    numbers = {position(table.names, name): arguments[role] for role, name in used.items()}
    covariates = {name: cells.covariate(name) for name in measured} | {
        name: cells.category(name) for name in coded
    }
    if covariates:
        arguments["covariates"] = covariates
    if request.censored:
        used["censored"], arguments["censored"] = request.censored, cells.flags(request.censored)

    def where(argument: str, at: tuple[int, ...]) -> str:
        return cells.where(
            used.get(argument) or next(name for name in covariates if repr(name) in argument), at[0]
        )

    flags = {"x": "counts", "s": "exposure"}
    columns = {flags.get(role, role): name for role, name in used.items()} | (
        {"covariates": list(covariates)} if covariates else {}
    )

    def carried() -> Carried:
        return [
            (name, _tidy(numbers[k]) if k in numbers else frame[str(k)])
            for k, name in enumerate(table.names)
        ]

    return Dataset(arguments, {"rows": len(frame), "columns": columns}, where, carried)


def _tidy(values: Any) -> pl.Series:
    """Return numbers as they were understood, as integers where all are whole."""
    column = pl.Series(values, nan_to_null=True)
    whole = column.cast(pl.Int64, strict=False)
    return whole if whole.eq_missing(column).all() else column
