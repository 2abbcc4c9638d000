"""Refusing covariates and variances that no counts could tell apart."""

from itertools import compress
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers, Numbers, floats
from vebpm_py._data.checks import as_numbers
from vebpm_py._data.errors import Fault, refuse_first
from vebpm_py._data.rows import Rows
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import hessian, swept_apart

_SAMPLE = 4096
_RANK_TOLERANCE = 1e-12  # Newton's equations must keep some digits.


def refuse_collinear(model: Model) -> None:
    """Raise if some combination of the coefficients moves no row that takes part."""
    values, free = model.design.values, model.blank(slice(0, 1))[1][0]
    free[list(model.variances.values())] = False
    # A sample nearly always shows that there is none.
    for stride in sorted({max(1, values.shape[1] // _SAMPLE), 1}, reverse=True):
        involved = _null_space(gram(model, stride), free, model.widest)
        if involved is None:
            return
    assert involved is not None
    names = ", ".join(map(repr, compress(model.names[1:], involved[model.places[1:]])))
    raise ValueError(
        f"covariates are collinear: {names}. Drop a column that is constant or follows from the "
        "others; the mean is the intercept already"
    )


def refuse_confounded(model: Model, weights: Numbers) -> None:
    """Raise if an effect's variance is estimated, and is the same thing as another parameter."""
    counted, weights = model.design.counted, as_numbers("weights", weights)
    if model.on_sites:
        light = Fault(
            (weights > 0) & (weights < 1),
            "is below 1, which only one plain Groups in fit_exact or fit_variational supports",
        )
        refuse_first("weights", weights.ravel(), light)
    plain: list[tuple[Any, Integers]] = []
    for effect in model.design.effects:
        if (name := effect.parameters[0].name) in model.held:
            continue
        codes = effect.codes if counted.all() else effect.codes[counted]
        sizes, subject = np.bincount(codes), f"effects[{effect.name!r}]"
        if np.count_nonzero(sizes) == 1:
            raise ValueError(
                f"{subject} has one level, so its variance cannot be told apart from the mean; "
                "drop it, or hold its var"
            )
        if not effect.is_plain:
            continue
        if (
            sizes.max() == 1
            and "var" not in model.held
            and not (counted & (weights.ravel() >= 2)).any()
        ):
            raise ValueError(
                f"{subject} has a level for every row, so the variances {name} and var cannot be "
                "told apart; drop it, since var is that effect already, or hold var=0"
            )
        for other, others in plain:
            if _determines(codes, others) and _determines(others, codes):
                raise ValueError(
                    f"{subject} and effects[{other!r}] group the rows alike, so their variances "
                    "cannot be told apart; drop one"
                )
        plain.append((effect.name, codes))


def _determines(codes: Integers, others: Integers) -> bool:
    table = np.empty(codes.max() + 1, np.int64)
    table[codes] = others
    return bool((table[codes] == others).all())


def gram(model: Model, stride: int = 1) -> Floats:
    """Return the design's Gram matrix, which is minus the Hessian at a rate of 1 and var = 0."""
    weight, values = (
        floats(model.design.counted[::stride]),
        floats(model.design.values[:, ::stride]),
    )
    rows = Rows(np.zeros(weight.size), np.zeros(1), weight, values)
    return -hessian(swept_apart(model, np.zeros(model.size), rows))


def _null_space(products: Floats, free: Booleans, levels: int) -> Booleans | None:
    """Return which free parameters enter a null direction. The first `levels` are orthogonal."""
    size = np.sqrt(abs(products.diagonal()))
    if not size[free].all():
        return free & (size == 0)  # type: ignore[no-any-return]
    scale = free / (size + ~free)
    unit = products * scale * scale[:, None] + np.diag(~free)
    cross = unit[:levels, levels:]
    spectrum, directions = np.linalg.eigh(unit[levels:, levels:] - cross.T @ cross)
    if spectrum[0] >= _RANK_TOLERANCE:
        return None
    null = directions[:, spectrum < _RANK_TOLERANCE]
    share = abs(np.vstack([cross @ null, null])).max(axis=1)
    return share > 1e-4 * share.max()  # type: ignore[no-any-return]
