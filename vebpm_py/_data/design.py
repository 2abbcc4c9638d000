"""Covariates: from an array or data frame to a matrix of numbers that remembers its coding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Numbers
from vebpm_py._data.checks import Policy, as_numbers, check_length, is_instance, missing_fault
from vebpm_py._data.errors import BadValueError, Fault, refuse_first

MAX_COVARIATES = 500


@dataclass(frozen=True)
class Coding:
    """The columns of a design. Each category has one indicator per level after its first."""

    levels: Mapping[Any, tuple[Any, ...] | None]
    """For each column that the user gave, its levels, or None if it holds numbers."""
    by_name: bool = False
    """Whether new rows are matched by the columns' names, and not their order."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            name
            for column, levels in self.levels.items()
            for name in (
                [str(column)] if levels is None else [f"{column}[{k}]" for k in levels[1:]]
            )
        )


NO_CODING = Coding({})


@dataclass(frozen=True, eq=False)
class Design:
    """A copy of the covariates. A missing entry is marked, and holds its column's average."""

    values: Floats
    coding: Coding
    incomplete: Booleans | None


def read_design(
    covariates: Numbers, rows: int | None, policy: Policy, coding: Coding | None = None
) -> Design:
    """Check and code covariates. New rows pass the `coding` of the fit."""
    columns = _named_columns(covariates)
    if columns is None:
        values = as_numbers("covariates", covariates)
        if values.ndim not in (1, 2) or not values.size:
            raise ValueError(f"covariates must be an n x k array, but have shape {values.shape}")
        values = values.reshape(len(values), -1)
        coding = coding or Coding(dict.fromkeys(f"z{j}" for j in range(values.shape[1])))
        _check_width(coding)
        if values.shape[1] != len(coding.names):
            raise ValueError(
                f"covariates have {values.shape[1]} columns; the fit has {coding.names}"
            )
        values = np.array(values, dtype=np.float64, order="C")
    else:
        coding = coding or Coding({name: _levels(c) for name, c in columns.items()}, by_name=True)
        _check_width(coding)
        if not coding.by_name:
            columns = dict(zip(coding.levels, columns.values(), strict=True))
        values = _coded(columns, coding)
    check_length("covariates", len(values), len(values) if rows is None else rows)
    if np.isfinite(values).all():
        return Design(values, coding, None)
    faulty = np.isinf(values) if policy.omits else ~np.isfinite(values)
    if faulty.any():
        j = int(faulty.argmax()) % values.shape[1]
        owners = [name for name, levels in coding.levels.items() for _ in range(width_of(levels))]
        name, column = (owners[j], values[:, j]) if columns else (None, values)
        refuse_first(
            "covariates",
            column,
            Fault(np.isinf(column), "is not finite"),
            missing_fault(column, policy),
            column=name,
        )
    missing = np.isnan(values)
    average = np.nansum(values, axis=0) / np.maximum((~missing).sum(axis=0), 1)
    return Design(np.where(missing, average, values), coding, np.asarray(missing.any(axis=1)))


def width_of(levels: tuple[Any, ...] | None) -> int:
    return 1 if levels is None else len(levels) - 1


def _check_width(coding: Coding) -> None:
    widths = {name: width_of(levels) for name, levels in coding.levels.items()}
    if not widths:
        raise ValueError("covariates have no columns; pass covariates=None for none")
    for name, width in widths.items():
        if not width:
            raise ValueError(f"covariate {name!r} has one level, so it is collinear with the mean")
    if sum(widths.values()) > MAX_COVARIATES:
        widest = max(widths, key=lambda name: widths[name])
        raise ValueError(
            f"covariates make {sum(widths.values())} columns, over the limit of {MAX_COVARIATES}; "
            f"{widest!r} alone makes {widths[widest]}"
        )


def _named_columns(covariates: Any) -> dict[Any, Any] | None:
    if isinstance(covariates, Mapping):
        return dict(covariates)
    for library in ("pandas", "polars"):
        if is_instance(covariates, library, "Series"):
            return {covariates.name or "z0": covariates}
        if is_instance(covariates, library, "DataFrame"):
            if len(set(covariates.columns)) < len(covariates.columns):
                raise ValueError(f"covariates repeat a column name: {list(covariates.columns)}")
            return {name: covariates[name] for name in covariates.columns}
    return None


def _categorical(column: Any) -> Any:
    import pandas as pd

    if is_instance(column, "polars", "Series"):
        order = getattr(column.dtype, "categories", None)
        declared = order.to_list() if is_instance(order, "polars", "Series") else None  # type: ignore[union-attr]
        return pd.Categorical(column.to_numpy(), categories=declared)
    return pd.Categorical(column)


def _levels(column: Any) -> tuple[Any, ...] | None:
    if str(getattr(column, "dtype", "")) != "category":
        values = np.asarray(column)
        if values.dtype.kind not in "OU" or not any(isinstance(item, str) for item in values):
            return None
    return tuple(_categorical(column).remove_unused_categories().categories)


def _coded(columns: dict[Any, Any], coding: Coding) -> Floats:
    absent = [name for name in coding.levels if name not in columns]
    if absent:
        raise ValueError(f"covariates lack the columns {absent} of the fit")
    values = np.empty((len(next(iter(columns.values()))), len(coding.names)))
    at = 0
    for name, levels in coding.levels.items():
        label = f"covariates[{name!r}]"
        check_length(label, len(columns[name]), len(values))
        if levels is None:
            block = as_numbers(label, columns[name])[:, None]
        else:
            given = _categorical(columns[name])
            codes = given.set_categories(levels).codes
            unseen = (codes < 0) & (given.codes >= 0)
            if unseen.any():
                row = int(unseen.argmax())
                raise BadValueError(
                    "covariates",
                    (row,),
                    given[row],
                    "is a level that the fit has not seen",
                    column=name,
                )
            block = np.where(
                codes[:, None] < 0, np.nan, codes[:, None] == np.arange(1, len(levels))
            )
        values[:, at : at + block.shape[1]] = block
        at += block.shape[1]
    return values
