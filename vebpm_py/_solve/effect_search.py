"""What a search needs when there are effects: a start, and a second look at doubtful variances."""

from dataclasses import replace

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers
from vebpm_py._data.design import NO_COVARIATES
from vebpm_py._data.group_order import pool_runs
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, hessian
from vebpm_py._solve.coordinate_ascent import BOUNDARY, CONVERGED, NO_COUNTS
from vebpm_py._solve.solution import SAMPLE_TOL, SAMPLING_NATS, Solution, if_sound, search, started

_HIGH_SD = 2.0
_SURE_ANGLE = 0.15
_TIE = 5e-4  # In nats.
_SURE_SD = 2.5  # In standard errors.
# So near an end of its range, in standard errors, a parameter gains nothing by being inside.
_NO_SD, _NO_SITE_SD = 1e-3, 1e-2


def from_runs(model: Model, batch: Batch, first: Solution) -> Solution:
    """Return a start from two small fits, which stand in for a sample of long runs.

    The rows about each run's own rate give var. The runs' totals give the rest.
    """
    assert batch.runs is not None
    between, within = (
        replace(batch, rows=own, runs=None) for own in pool_runs(batch.rows, batch.runs)
    )
    held = {name: values for name, values in model.held.items() if name == "var"}
    plain = Model(model.likelihood, NO_COVARIATES, held=held)
    inner = search(plain, within, started(plain, within), SAMPLE_TOL, SAMPLING_NATS)
    start = replace(first, theta=first.theta.copy(), free=first.free.copy())
    start.theta[:, -1], start.free[:, -1] = 0, False
    outer = search(model, between, start, SAMPLE_TOL, 0)
    outer.theta[:, -2] += np.where(first.free[:, -2], inner.theta[:, -2], 0)
    outer.theta[:, -1], outer.scales[:, 2:] = inner.theta[:, -1], inner.scales[:, 2:]
    return if_sound(replace(outer, status=np.maximum(inner.status, outer.status)), first)


def from_rows(model: Model, batch: Batch, first: Solution) -> Solution:
    """Return a start that shares out the var of a rough fit of independent rows."""
    plain = replace(model, apart=True)
    start = replace(
        first, theta=first.theta.copy(), free=first.free.copy(), scales=first.scales * [1, 1, 0, 0]
    )
    start.theta[:, -1], start.free[:, -1], start.free[:, model.sds] = 0.5, True, False
    sample = next(iter(batch.samples(plain)[-1:]), batch)
    theta = if_sound(search(plain, sample, start, 4 * SAMPLE_TOL, 0), start).theta
    share = (theta[:, -1:] + first.scales[:, :1]) / (len(model.effect_places) + 1)
    is_sd = ~model.angles[model.sds]
    theta[:, model.sds] = np.where(
        first.free[:, model.sds] & is_sd, share**0.5, first.theta[:, model.sds]
    )
    theta[:, -1] = np.where(first.free[:, -1], share[:, 0], first.theta[:, -1])
    return replace(first, theta=theta, scales=first.scales * [1, 1, 0, 0])


def look_again(model: Model, batch: Batch, found: Solution, tol: float) -> None:
    """Climb again from either side of each sd that is in doubt, in case there is another peak."""
    close = _NO_SITE_SD if model.on_sites else _NO_SD
    for effect, span in zip(model.design.effects, model.effect_places, strict=True):
        places = np.arange(span.start, span.stop)
        angles = places[model.angles[span] & found.free[0, span]]
        for j in places[~model.angles[span]]:
            for upwards in (False, True):
                sd, error = found.theta[:, j], np.sqrt(found.variances[:, j])
                doubtful = (sd < _SURE_SD * error) & (upwards | (sd > close * error))
                if upwards and effect.in_precision:  # A series can have a second peak in rho.
                    doubtful |= (found.variances[:, angles] > _SURE_ANGLE**2).any(axis=1)
                theta = _second_start(model, found, j, angles, upwards)
                _climb(model, batch, replace(found, theta=theta), doubtful, found, tol)
            if model.on_sites and found.free[0, j] and found.theta[0, j]:
                # An angle at an end can make an effect the same as var, which wins a tie.
                faint = found.theta[:, j] ** 2 < 0.1 * found.variances[:, j]
                faint |= (abs(np.sin(found.theta[:, angles])) < 0.1).any(axis=1)
                theta, free = _second_start(model, found, j, angles, False), found.free.copy()
                free[:, j] = False
                _climb(
                    model, batch, replace(found, theta=theta, free=free), faint, found, tol, -_TIE
                )


def finish(model: Model, batch: Batch, found: Solution) -> None:
    """Round what is at an end of its range. With sites, find the value and variances there."""
    close = _NO_SITE_SD if model.on_sites else _NO_SD
    if model.angles.any():
        for effect, span in zip(model.design.effects, model.effect_places, strict=True):
            tidy = effect.tidied(found.theta[0, span])
            found.theta[0, span] = np.where(found.free[0, span], tidy, found.theta[0, span])
    for j in model.sds:  # Newton's method only approaches a maximum at an end.
        near = np.fmax(np.minimum(close * np.sqrt(found.variances[:, j]), 0.03), 1e-300)
        for end in (0, np.pi) if model.angles[j] else (0,):
            there = found.converged & found.free[:, j] & (abs(found.theta[:, j] - end) < near)
            found.theta[there, j], found.status[there] = end, BOUNDARY
    if model.on_sites and found.converged[0]:
        expansion = batch.expansion(model, found.theta[0])
        found.trace[0, found.n_iter[0]] = expansion[-1, -1]
        found.variances[0] = _variances(model, found, expansion)


def _second_start(model: Model, found: Solution, j: int, angles: Integers, upwards: bool) -> Floats:
    """Return theta with one sd high, or at 0. What is held stays."""
    theta, whole = found.theta.copy(), found.theta[:, -1] + found.theta[:, j] ** 2
    if not upwards:
        theta[:, j], theta[:, -1] = 0, whole
    elif model.on_sites:
        theta[:, j], theta[:, -1] = np.sqrt(whole + found.scales[:, 0]) / 2, 0.75 * whole
        theta[:, angles] = [model.parameter(k).starts[1] for k in angles]
    else:
        theta[:, j] = _HIGH_SD
    return np.where(found.free, theta, found.theta)


def _climb(
    model: Model,
    batch: Batch,
    start: Solution,
    chosen: Booleans,
    found: Solution,
    tol: float,
    gain: float = _NO_SD**2,
) -> None:
    """Ascend from another start in the chosen columns, and keep what gains so much."""
    if not chosen.any():
        return
    status = np.where(chosen, CONVERGED, NO_COUNTS)
    start = replace(start, scales=start.scales * [1, 1, 0, 0], status=status)
    other = search(model, batch, start, tol, 0, found.trace.shape[1] - 1)
    higher = other.converged & (other.value >= found.value + gain)
    other = replace(other, free=found.free, scales=found.scales)
    for own, better in zip(found.arrays, other.arrays, strict=True):
        own[higher] = better[higher]


def _variances(model: Model, found: Solution, expansion: Floats) -> Floats:
    """Return one column's `Solution.variances`, from the observed information."""
    (theta,), moved = found.theta, found.free[0].copy()
    moved[-1] &= theta[-1] > 0
    information = -hessian(expansion)[np.ix_(moved, moved)]
    covariance, variances = np.linalg.inv(information), np.full(theta.size + 1, np.nan)
    variances[:-1][moved] = covariance.diagonal()
    if moved[-2]:
        variances[-1] = model.mean_contrast[moved] @ covariance @ model.mean_contrast[moved]
    return np.where(variances > 0, variances, np.nan)
