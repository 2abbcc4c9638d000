"""Labels: of levels, and of rows and columns, which must agree with their positions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vebpm_py._data.checks import is_instance
from vebpm_py._data.errors import plain


def axes_of(value: Any) -> list[Any]:
    """Return the labels along each axis of a pandas or polars object; None where it has none."""
    if not (hasattr(value, "axes") or hasattr(value, "columns")):
        return []
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame"):
        return list(value.axes)
    return [None, value.columns] if is_instance(value, "polars", "DataFrame") else []


def check_labels(kind: str, labelled: Mapping[str, Any]) -> None:
    """Refuse labels of one length that differ. Other lengths are left for the check of shapes."""
    firsts: dict[int, tuple[str, Any]] = {}
    for name, labels in labelled.items():
        if labels is None:
            continue
        first_name, first = firsts.setdefault(len(labels), (name, labels))
        if labels is first or (hasattr(labels, "equals") and labels.equals(first)):
            continue
        for at, pair in enumerate(zip(first, labels, strict=True)):
            expected, label = map(plain, pair)
            if repr(label) != repr(expected) and (label == expected) is not True:
                raise ValueError(
                    f"the {kind} of {first_name} and {name} differ, first at position {at}: "
                    f"{expected!r} against {label!r}; put them in one order, or pass plain arrays"
                )


def check_indexes(**arguments: Any) -> None:
    """Refuse pandas objects, alone or in a dict, whose rows carry different labels."""
    indexes = {}
    for name, value in arguments.items():
        for key, column in value.items() if isinstance(value, Mapping) else [(None, value)]:
            if axes := axes_of(column):
                indexes[name if key is None else f"{name}[{key!r}]"] = axes[0]
    check_labels("indexes", indexes)


def check_columns(names: Any, **arguments: Any) -> None:
    """Refuse arguments whose last axis is labelled otherwise than the columns of a matrix."""
    lasts = {name: axes[-1] for name, value in arguments.items() if (axes := axes_of(value))}
    check_labels("labels", {"the matrix's columns": names, **lasts})


def categorical(column: Any) -> Any:
    """Return a pandas Categorical of the levels in use: sorted, or in their declared order."""
    import pandas as pd

    if is_instance(column, "polars", "Series"):
        order = getattr(column.dtype, "categories", None)
        declared = list(order) if is_instance(order, "polars", "Series") else None  # type: ignore[arg-type]
        # NumPy would hold whole numbers with gaps as floats, and round large ones.
        gaps = column.dtype.is_integer() and column.null_count()
        values = pd.array(column.to_list()) if gaps else column.to_numpy()
        return pd.Categorical(values, categories=declared).remove_unused_categories()
    if isinstance(column, np.ndarray):
        kind = np.float32 if column.dtype == np.float16 else column.dtype.newbyteorder("=")
        given = pd.Categorical(np.ma.getdata(column).astype(kind, copy=False))
        if not np.ma.is_masked(column):
            return given
        given[np.ma.getmaskarray(column)] = np.nan
        return given.remove_unused_categories()
    given = pd.Categorical(column.to_flat_index() if isinstance(column, pd.MultiIndex) else column)
    return (
        given.remove_unused_categories()
        if str(getattr(column, "dtype", "")) == "category"
        else given
    )
