"""What a search needs when there are effects: a start, and a second look at doubtful variances."""

from dataclasses import replace

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats
from vebpm_py._data.design import NO_COVARIATES
from vebpm_py._data.group_order import pool_runs
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, hessian
from vebpm_py._solve.coordinate_ascent import BOUNDARY, CONVERGED, NO_COUNTS
from vebpm_py._solve.solution import SAMPLE_TOL, SAMPLING_NATS, Solution, if_sound, search, started

_HIGH_SD = 2.0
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
    is_sd = [not own.sines for own in model.parameters]
    theta[:, model.sds] = np.where(
        first.free[:, model.sds] & is_sd, share**0.5, first.theta[:, model.sds]
    )
    theta[:, -1] = np.where(first.free[:, -1], share[:, 0], first.theta[:, -1])
    return replace(first, theta=theta, scales=first.scales * [1, 1, 0, 0])


def settle(model: Model, batch: Batch, found: Solution, tol: float) -> None:
    """Look for another peak on either side of each sd that is in doubt, and round what is at an end."""
    close = _NO_SITE_SD if model.on_sites else _NO_SD
    for span in model.effect_places:
        places = np.arange(span.start, span.stop)
        is_angle = np.array([model.parameter(j).sines > 0 for j in places])
        angles = places[is_angle & found.free[0, places]]
        for j in places[~is_angle]:
            for sd in (0.0, _HIGH_SD):
                error = np.sqrt(found.variances[:, j])
                doubtful = (found.theta[:, j] < _SURE_SD * error) & (
                    abs(found.theta[:, j] - sd) > close * error
                )
                # At the end of its range, an angle can make an effect the same thing as var.
                doubtful |= (
                    (sd == 0)
                    & found.free[:, j]
                    & (abs(np.sin(found.theta[:, angles])) < 0.1).any(axis=1)
                )
                theta = found.theta.copy()
                theta[:, j], theta[:, angles] = (
                    sd,
                    [model.parameter(k).starts[1] for k in angles] if sd else theta[:, angles],
                )
                if model.on_sites:
                    whole = np.nan_to_num(found.theta[:, -1] + found.theta[:, j] ** 2)
                    theta[:, j] = np.sqrt(whole + found.scales[:, 0]) * sd / 4
                    theta[:, -1] = np.where(found.free[:, -1] & (sd == 0), whole, theta[:, -1])
                _climb(
                    model,
                    batch,
                    found,
                    theta,
                    doubtful,
                    tol,
                    close**2 * (1 if sd or not model.on_sites else -1),
                )
    for j in model.sds:
        if model.parameter(j).sines:
            found.theta[:, j] = np.where(
                found.free[:, j], np.arccos(np.cos(found.theta[:, j])), found.theta[:, j]
            )
        for end in (0, np.pi) if model.parameter(j).sines else (0,):
            # Newton's method only approaches a maximum at an end.
            there = found.converged & (
                abs(found.theta[:, j] - end)
                < np.minimum(close * np.sqrt(found.variances[:, j]), 0.03)
            )
            found.theta[there, j], found.status[there] = end, BOUNDARY
    if model.on_sites and found.converged[0]:
        found.variances[0] = _observed_variances(model, batch, found)


def _climb(
    model: Model,
    batch: Batch,
    found: Solution,
    theta: Floats,
    chosen: Booleans,
    tol: float,
    gain: float,
) -> None:
    """Ascend from another theta in some columns, and keep what gains so much."""
    if not chosen.any():
        return
    status = np.where(chosen, CONVERGED, NO_COUNTS)
    other = replace(found, theta=theta, scales=found.scales * [1, 1, 0, 0], status=status)
    other = search(model, batch, other, tol, 0, found.trace.shape[1] - 1)
    higher = other.converged & ~(other.value < found.value + gain - ~found.converged * 1e-3)
    other.scales[:, 2:] = found.scales[:, 2:]
    for own, better in zip(found.arrays, other.arrays, strict=True):
        own[higher] = better[higher]


def _observed_variances(model: Model, batch: Batch, found: Solution) -> Floats:
    """Return one column's `Solution.variances`, from the observed information."""
    (theta,), moved = found.theta, found.free[0].copy()
    moved[-1] &= theta[-1] > 0
    information = -hessian(batch.expansion(model, theta))[np.ix_(moved, moved)]
    covariance, variances = np.linalg.inv(information), np.full(theta.size + 1, np.nan)
    variances[:-1][moved] = covariance.diagonal()
    if moved[-2]:
        variances[-1] = model.mean_contrast[moved] @ covariance @ model.mean_contrast[moved]
    return np.where(variances > 0, variances, np.nan)
