"""Whether the counts can determine every coefficient, and how to scale the covariates."""

import numpy as np

from vebpm_py._common.arrays import Floats
from vebpm_py._data.design import Coding, width_of
from vebpm_py._data.rows import Rows
from vebpm_py._data.vector import Counts

_SAMPLE = 4096
# Newton's equations square the design's condition number, and must keep some digits.
_RANK_TOLERANCE = 3e-7


class SeparationError(ValueError):
    """Some coefficients have their maximum at infinity."""


def scaling_of(counts: Counts, coding: Coding, intercept: bool) -> Floats:
    """Return each covariate's centre and 1 / its reach, or refuse a design with no unique fit.

    A sample whose counts above 0 already determine the coefficients settles both questions.
    """
    for stride in sorted({max(1, counts.size // _SAMPLE), 1}, reverse=True):
        rows = counts.rows(slice(None, None, stride))
        rows = rows[rows.counted]
        if not len(rows):
            continue
        centre = rows.design.mean(axis=0) * intercept
        reach = abs(rows.design - centre).max(axis=0)
        # A constant column leaves rounding after centring, which must not be scaled up.
        scale = np.where(reach > 1e-13 * abs(centre), 1 / np.maximum(reach, 1e-300), 0.0)
        z = (rows.design - centre) * scale
        z = np.column_stack([np.ones(len(z)), z]) if intercept else z
        undetermined = _null_space(z[rows.x > 0])
        if undetermined.size and stride > 1:
            continue
        if undetermined.size:
            names = ("the intercept",) * intercept + tuple(map(repr, coding.names))
            _refuse_collinear(z, names)
            if rows.x.any() or not intercept:
                _refuse_separated(rows, z, undetermined, names, coding)
        return np.array([centre, scale])
    return np.array([np.zeros(len(coding.names)), np.ones(len(coding.names))])


def _null_space(z: Floats) -> Floats:
    # Most designs are plainly of full rank. That is shown without BLAS, whose threads would go on
    # spinning through the sweeps that follow.
    spectrum = np.linalg.eigvalsh(np.einsum("ij,ik->jk", z, z, optimize=z.shape[1] > 20))
    if spectrum[0] > 1e-8 * spectrum[-1]:
        return np.empty((z.shape[1], 0))
    square = np.vstack([np.linalg.qr(z, mode="r") if len(z) else z, np.zeros((z.shape[1],) * 2)])
    _, singular, directions = np.linalg.svd(square, full_matrices=False)
    return directions[singular <= _RANK_TOLERANCE * singular[0]].T  # type: ignore[no-any-return]


def _involved(directions: Floats, names: tuple[str, ...]) -> str:
    size = abs(directions).reshape(len(names), -1).max(axis=1)
    return ", ".join(
        name for name, part in zip(names, size, strict=True) if part > 1e-4 * size.max()
    )


def _refuse_collinear(z: Floats, names: tuple[str, ...]) -> None:
    null = _null_space(z)
    if null.size:
        raise ValueError(
            f"covariates are collinear: {_involved(null, names)}. Drop a column that is constant "
            "or follows from the others; the mean is the intercept already"
        )


def _refuse_separated(
    rows: Rows, z: Floats, undetermined: Floats, names: tuple[str, ...], coding: Coding
) -> None:
    """Look for a direction that lowers the rates of some zeros and raises none."""
    advice = "so the rate there has no estimate above 0. Drop or merge those rows"
    at = 0
    for column, levels in coding.levels.items():
        width = width_of(levels)
        if levels is not None:
            every = rows.design[:, at : at + width] @ np.arange(1, width + 1)
            # With the mean held, the first level has no parameter of its own.
            codes, present = (
                every[rows.x > 0],
                every[(every > 0) | (z.shape[1] > rows.design.shape[1])],
            )
            empty = [
                level for code, level in enumerate(levels) if code in present and code not in codes
            ]
            if empty:
                raise SeparationError(
                    f"covariate {column!r} has only zero counts in the category "
                    f"{', '.join(map(repr, empty))}, {advice}"
                )
        at += width
    from scipy.optimize import linprog

    moves = np.unique((z[rows.x == 0] @ undetermined).round(9), axis=0)
    best = linprog(moves.sum(axis=0), A_ub=moves, b_ub=np.zeros(len(moves)), bounds=(-1, 1))
    if not best.success or best.x is None or best.fun is None or best.fun > -1e-6:
        return
    involved = _involved(undetermined @ best.x, names)
    raise SeparationError(f"covariates {involved} single out rows with only zero counts, {advice}")
