"""Solving a model on some data: its maximum, its value elsewhere, and its profile intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers, floats
from vebpm_py._data.checks import MAX_MEAN, check_count
from vebpm_py._data.design import NO_COVARIATES
from vebpm_py._data.gate import Data
from vebpm_py._data.group_order import pool_runs
from vebpm_py._data.rows import concatenate
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, over_batches
from vebpm_py._solve.coordinate_ascent import BOUNDARY, CONVERGED, NO_COUNTS
from vebpm_py._solve.intervals import profile_columns
from vebpm_py._solve.peaks import search_columns
from vebpm_py._solve.starts import start_columns

_SAMPLE_TOL, _SAMPLE_STEPS = 0.05, 60  # A sample's own error is larger than this leaves.
_SAMPLING_NATS = 30  # For each row that a sampled one stands for: over 5 standard errors.
_RIVAL_NATS = 10.0  # A peak this far down is outside any interval.
_FIRST_SD, _HIGH_SD = 0.5, 2.0
# In standard errors. An sd below the first gains under 1e-6 nats, and is 0.
_NO_SD, _SURE_SD = 1e-3, 2.5


@dataclass(frozen=True)
class Effort:
    """When to stop. A `tol` of None leaves the choice to the solver."""

    tol: float | None = None
    max_iter: int = 200

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        if self.tol is not None and not 0 < self.tol < np.inf:
            raise ValueError(f"tol must be a positive number, got {self.tol}")

    @property
    def steps(self) -> int:
        return min(self.max_iter, 1000)  # Newton's method never needs more; traces are stored.

    def tolerance(self, model: Model, batch: Batch) -> float:
        """The last step leaves an error of its square, so a costly sweep is worth saving."""
        rows = len(batch.rows) / (batch.columns.stop - batch.columns.start)
        default = (
            min(max(2e-7 * rows, 3e-5), 1e-3) if model.sds else min(max(1e-10 * rows, 1e-7), 1e-5)
        )
        return max(float(self.tol or default), 1e-13)


@dataclass(frozen=True, eq=False)
class Solution:
    """An optimum for each column."""

    theta: Floats
    free: Booleans
    scales: Floats
    """The `resolution` and `flat` of its `Rules`, and the span of var in which peaks may lie."""
    variances: Floats
    """Of each entry of theta, and then of `mean`."""
    trace: Floats
    status: Integers
    n_iter: Integers

    @property
    def arrays(self) -> tuple[Any, ...]:
        return tuple(vars(self)[field.name] for field in fields(self))

    @property
    def converged(self) -> Booleans:
        return self.status <= BOUNDARY

    @property
    def value(self) -> Floats:
        return self.trace[np.arange(len(self.trace)), self.n_iter]

    def __getitem__(self, columns: Any) -> "Solution":
        return Solution(*(values[columns] for values in self.arrays))


@dataclass(frozen=True, eq=False)
class Solver:
    """Data, and how hard to work on it."""

    data: Data
    effort: Effort

    def maximise(self, model: Model, start: Floats | None = None) -> Solution:
        """Find each column's highest peak, ascending first from a theta if one is given."""
        return _join(over_batches(self.data, partial(_maximise, model, self.effort, start)))

    def evaluate(self, model: Model, solution: Solution) -> Floats:
        """Return the model's objective at the theta of a solution."""
        job = partial(_evaluate, model, solution)
        return np.concatenate(over_batches(self.data, job))

    def expansion(self, model: Model, theta: Floats) -> Floats:
        """Return the expansion of a vector's objective."""
        return over_batches(self.data, lambda batch: batch.expansion(model, theta))[0]

    def intervals(self, model: Model, solution: Solution, z: float) -> Floats:
        """Return columns x `Model.names` x (low, high), with NaN where there is no interval."""
        job = partial(_intervals, model, self.effort, solution, z)
        return np.concatenate(over_batches(self.data, job))


def _maximise(model: Model, effort: Effort, start: Floats | None, batch: Batch) -> Solution:
    """Search ever larger samples, and then all rows.

    A sample only rules out the variances that it puts far below its best. Every other one is
    searched again, in the end on all rows.
    """
    samples = batch.samples(model) if batch.runs is None else []
    # A sample of whole groups may miss a level of a category.
    first = _started(model, batch if model.sds or not samples else samples[0])
    guess = first if batch.runs is None else _from_runs(model, batch, first)
    for sample in samples:
        rows = sample.rows
        heaviest = rows.weight.max() if model.design else rows.weight[rows.large].max(initial=1)
        margin = (_SAMPLING_NATS + model.size) * heaviest
        guess = _if_sound(_search(model, sample, guess, _SAMPLE_TOL, margin), first)
    if start is not None:
        start = start[batch.columns]
        start = np.where(first.free & np.isfinite(start), start, guess.theta)
    tol = effort.tolerance(model, batch)
    found = _search(model, batch, guess, tol, _RIVAL_NATS, effort.steps, start)
    for j in model.sds:
        _settle_sd(model, batch, found, j, tol)
    return replace(found, trace=found.trace[:, : found.n_iter.max() + 1].copy())


def _if_sound(found: Solution, first: Solution) -> Solution:
    """Return the next start: what was found, in the columns where that converged."""
    sound = found.converged[:, None]
    theta, scales = (
        np.where(sound, found.theta, first.theta),
        np.where(sound, found.scales, first.scales),
    )
    return replace(first, theta=theta, scales=scales)


def _from_runs(model: Model, batch: Batch, first: Solution) -> Solution:
    """Return a start from two small fits, which stand in for a sample of long runs.

    The rows about each run's own rate give var. The runs' totals give the rest.
    """
    assert batch.runs is not None
    between, within = (
        replace(batch, rows=own, runs=None) for own in pool_runs(batch.rows, batch.runs)
    )
    held = {name: values for name, values in model.held.items() if name == "var"}
    plain = Model(model.likelihood, NO_COVARIATES, held=held)
    inner = _search(plain, within, _started(plain, within), _SAMPLE_TOL, _SAMPLING_NATS)
    start = replace(first, theta=first.theta.copy(), free=first.free.copy())
    start.theta[:, -1], start.free[:, -1] = 0, False
    outer = _search(model, between, start, _SAMPLE_TOL, 0)
    outer.theta[:, -2] += np.where(first.free[:, -2], inner.theta[:, -2], 0)
    outer.theta[:, -1], outer.scales[:, 2:] = inner.theta[:, -1], inner.scales[:, 2:]
    return _if_sound(replace(outer, status=np.maximum(inner.status, outer.status)), first)


def _search(
    model: Model,
    batch: Batch,
    start: Solution,
    tol: float,
    margin: float,
    steps: int = _SAMPLE_STEPS,
    given: Floats | None = None,
) -> Solution:
    """Find each column's highest peak in the span of its start; see `peaks.search`."""
    found = _blank(start.theta.copy(), start.free, start.scales.copy(), start.status.copy(), steps)
    given = np.full(start.theta.shape, np.nan) if given is None else given
    limits = model.var_limit, tol, float(margin)
    batch.run(model, search_columns, limits, given, model.mean_contrast, found.arrays)
    return found


def _settle_sd(model: Model, batch: Batch, found: Solution, j: int, tol: float) -> None:
    """Look for another peak on either side of an sd that is in doubt, and round one at 0."""
    for start in (0.0, _HIGH_SD):
        sd, error = found.theta[:, j], np.sqrt(found.variances[:, j])
        doubtful = (sd < _SURE_SD * error) & (abs(sd - start) > _NO_SD * error)
        if doubtful.any():
            status, theta = np.where(doubtful, CONVERGED, NO_COUNTS), found.theta.copy()
            theta[:, j] = start
            other = replace(found, theta=theta, scales=found.scales * [1, 1, 0, 0], status=status)
            other = _search(model, batch, other, tol, 0, found.trace.shape[1] - 1)
            higher = other.converged & (other.value > found.value + _NO_SD**2)
            other.scales[:, 2:] = found.scales[:, 2:]
            for own, better in zip(found.arrays, other.arrays, strict=True):
                own[higher] = better[higher]
    # Newton's method only approaches a maximum at 0.
    none = found.theta[:, j] ** 2 < _NO_SD**2 * found.variances[:, j]
    found.theta[none, j], found.status[none] = 0, BOUNDARY


def _started(model: Model, batch: Batch) -> Solution:
    theta, free = model.blank(batch.columns)
    found = _blank(theta, free, np.empty((len(theta), 4)), np.empty(len(theta), np.int64), 0)
    rows, stand_in = batch.rows, (0, 0.0)
    if model.sds:
        rows = replace(rows, design=rows.design[1:])
    if model.ranges:
        rows = concatenate(
            [rows, *(own for own, _ in model.ranges.parts[model.ranges.zero_truncated :])]
        )
    if "mean" in model.held and model.scaling.size:
        # A number that is far from 0 then plays the intercept.
        low, high = model.design.extremes * model.scaling[1]
        k = int(np.argmax(low * high))
        stand_in = (
            k - low.size - 2,
            float(2 / (low[k] + high[k])) if low[k] * high[k] > 0.5 else 0.0,
        )
    categories = np.array([0, *(places.stop for places in model.categories.values())])
    start_columns(rows.columns, categories, stand_in, (theta, free, found.scales, found.status))
    for j in model.sds:
        theta[:, j] += _FIRST_SD * (free[:, j] & (found.status != NO_COUNTS))
    return found


def _blank(theta: Floats, free: Booleans, scales: Floats, status: Integers, steps: int) -> Solution:
    trace = np.full((len(theta), steps + 1), np.nan)
    trace[:, 0] = 0
    variances = np.full((len(theta), theta.shape[1] + 1), np.nan)
    n_iter = np.zeros(len(theta), np.int64)
    return Solution(theta, free, scales, variances, trace, status, n_iter)


def _join(parts: Sequence[Solution]) -> Solution:
    if len(parts) == 1:
        return parts[0]
    longest = max(part.trace.shape[1] for part in parts)
    pad = partial(np.pad, constant_values=np.nan)
    parts = [
        replace(p, trace=pad(p.trace, [(0, 0), (0, longest - p.trace.shape[1])])) for p in parts
    ]
    return Solution(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))


def _evaluate(model: Model, solution: Solution, batch: Batch) -> Floats:
    at = solution[batch.columns]
    status = np.where(at.status == NO_COUNTS, NO_COUNTS, CONVERGED)
    return _search(
        model, batch, replace(at, free=np.zeros_like(at.free), status=status), 1.0, 0, 1
    ).value


def _intervals(model: Model, effort: Effort, solution: Solution, z: float, batch: Batch) -> Floats:
    best = solution[batch.columns]
    estimates = np.where(best.converged[:, None], model.estimates(best.theta), np.nan)
    ends = np.full((len(model.names), len(estimates), 2), np.nan)
    for k, j in enumerate(model.places.tolist()):
        name = model.names[k] if k == 0 or j in model.variances.values() else None
        if name in model.held:
            continue
        own = model.holding(mean=0) if name == "mean" else model
        theta, free = best.theta * (model.units / own.units), best.free.copy()
        if name == "mean":
            numbers = slice(model.numbers.start, -1)
            theta[:, -2] = best.theta[:, numbers] @ model.mean_contrast[numbers]
        for places in model.categories.values():
            if name == "mean" or j in places:
                # The parameter is relative to the first level, so that needs a rate above 0.
                free[:, places] = np.isfinite(theta[:, places])
                theta[:, places[0]], free[:, [places[0], places[-1]]] = 0, False
        theta[:, j], free[:, j] = np.nan_to_num(theta[:, j], neginf=0), False
        # With no standard error, as at var = 0, the resolution still gives a scale.
        reach = z * np.sqrt(best.variances[:, -1 if name == "mean" else j])
        reach = np.where(reach > 0, reach, best.scales[:, 0] if name == "var" else 1.0)
        limits = model.var_limit, effort.tolerance(model, batch), effort.steps
        room = MAX_MEAN * float(model.design.outlying.max(initial=1) if name is None else 1)
        centres = floats(estimates[:, k] ** 0.5 if j in model.sds else estimates[:, k])
        found, guesses = (theta, free, best.scales, best.value), (centres, reach)
        batch.run(own, profile_columns, limits, (j, z, room), found, guesses, ends[k])
        ends[k] *= own.units[j]
    ends[-len(model.variances) :] = ends[-len(model.variances) :].clip(0)
    ends[-len(model.variances) : -1] **= 2
    return ends.transpose(1, 0, 2)
