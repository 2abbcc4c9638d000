"""Groups of rows: what the user gives, and its labels as codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Integers, Numbers
from vebpm_py._data.checks import Policy, check_length, is_dask, missing_fault
from vebpm_py._data.errors import Fault, refuse_first
from vebpm_py._data.labels import categorical

Labels = Mapping[Any, Any] | None
"""The labels of new rows, by the name of their effect."""


@dataclass(frozen=True, eq=False)
class Groups:
    """An effect that the rows of each group share: b ~ N(0, var), added to their mu.

    Parameters
    ----------
    labels : array_like
        Each row's group, as text, numbers, dates or a categorical.
    slopes, intercept
        Coefficients that vary by group are not supported yet, and are refused.
    var : float, optional
        Hold the groups' variance at this value, or for a matrix at one value per column.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> site = vb.Groups(["a", "a", "b", "b", "c", "c"])
    >>> round(vb.fit_exact([1, 2, 9, 14, 30, 21], effects={"site": site}).effects["site"].var, 2)
    1.25
    """

    labels: Numbers
    slopes: Numbers = None
    intercept: bool = True
    var: Numbers = None


@dataclass(frozen=True, eq=False)
class Grouping:
    """Each row's group, as its place among the levels. The place after the last is a new level."""

    name: Any
    levels: Any
    """A pandas Index."""
    codes: Integers
    labelled: Booleans


def labels_of(effects: Mapping[Any, Groups] | None) -> dict[Any, Any]:
    """Return the labels of the effects by name, and refuse effects that cannot be fitted."""
    if effects is None:
        return {}
    if not isinstance(effects, Mapping):
        kind = type(effects).__name__
        raise TypeError(f'effects must be a dict, as in {{"site": Groups(labels)}}, got {kind}')
    needs_ep = "need expectation propagation (fit_ep), which this version does not have"
    for name, effect in effects.items():
        if not isinstance(effect, Groups):
            kind = type(effect).__name__
            raise TypeError(f"effects[{name!r}] must be Groups(labels), got {kind}")
        if effect.slopes is not None:
            raise ValueError(f"effects[{name!r}] has slopes, which {needs_ep}")
        if not effect.intercept:
            raise ValueError(f"effects[{name!r}] has neither an intercept nor slopes")
    if len(effects) > 1:
        raise ValueError(f"one effect can be fitted; several, as in {list(effects)}, {needs_ep}")
    return {name: effect.labels for name, effect in effects.items()}


def read_groups(
    name: Any, labels: Numbers, rows: int | None, policy: Policy, fitted: Grouping | None = None
) -> Grouping:
    """Check and code labels. New rows pass the groups that were `fitted`."""
    argument = f"effects[{name!r}]"
    labels = labels.compute() if is_dask(labels) else labels
    listed = isinstance(labels, list | tuple | range)
    if not (listed or len(np.shape(labels)) == 1):
        got = repr(labels) if np.ndim(labels) == 0 else f"shape {np.shape(labels)}"
        raise ValueError(f"{argument} needs a label for each row, but got {got}")
    check_length(argument, len(labels), len(labels) if rows is None else rows)
    given = categorical(labels)
    levels, codes, labelled = given.categories, given.codes.astype(np.int64), given.codes >= 0
    if not (policy.omits or labelled.all()):
        missing = Fault(~labelled, *missing_fault(np.array(np.nan), policy)[1:])
        refuse_first("effects", np.asarray(given, object), missing, column=name)
    if fitted is not None:
        levels, known = fitted.levels, _positions(argument, given.categories, fitted.levels)
        codes = np.append(known, -1)[codes]
    codes[codes < 0] = len(levels)
    return Grouping(name, levels, codes, labelled)


def _positions(argument: str, labels: Any, levels: Any) -> Integers:
    """Find labels among the fitted levels. Another type would make them all new, in silence."""
    found: Integers = levels.get_indexer(labels)
    if labels.size and found.max() < 0:
        kinds = {isinstance(own[0], str) for own in (labels, levels)}
        if len(kinds) > 1 and levels.astype(str).isin(labels.astype(str)).any():
            raise TypeError(
                f"{argument} has labels such as {labels.tolist()[0]!r}, but the fit's are of "
                f"another type, such as {levels[:1].tolist()[0]!r}"
            )
    return found


def new_labels(effects: Labels, fitted: Grouping | None) -> Any:
    """Return the labels of new rows, or None if all are of a new level."""
    if not (effects is None or isinstance(effects, Mapping)):
        raise TypeError(f"effects must be a dict of labels by name, got {type(effects).__name__}")
    known = [] if fitted is None else [fitted.name]
    if unknown := [name for name in effects or () if name not in known]:
        raise ValueError(f"the fit has no effect {unknown[0]!r}; its effects are {known}")
    labels = next(iter((effects or {}).values()), None)
    return labels.labels if isinstance(labels, Groups) else labels
