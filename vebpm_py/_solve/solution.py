"""An optimum for each column, and the steps of a search for one."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers
from vebpm_py._data.rows import concatenate
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch
from vebpm_py._solve.coordinate_ascent import BOUNDARY, NO_COUNTS
from vebpm_py._solve.peaks import search_columns
from vebpm_py._solve.starts import start_columns

SAMPLE_TOL, _SAMPLE_STEPS = 0.05, 60  # A sample's own error is larger than this leaves.
SAMPLING_NATS = 30  # For each row that a sampled one stands for: over 5 standard errors.
_FIRST_SD = 0.5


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


def started(model: Model, batch: Batch) -> Solution:
    theta, free = model.blank(batch.columns)
    found = _blank(theta, free, np.empty((len(theta), 4)), np.empty(len(theta), np.int64), 0)
    rows, stand_in = batch.rows, (0, 0.0)
    if model.in_groups:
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
        first = model.parameter(j).starts[0] if model.parameter(j).sines else _FIRST_SD
        theta[:, j] += first * (free[:, j] & (found.status != NO_COUNTS))
    return found


def _blank(theta: Floats, free: Booleans, scales: Floats, status: Integers, steps: int) -> Solution:
    trace = np.full((len(theta), steps + 1), np.nan)
    trace[:, 0] = 0
    variances = np.full((len(theta), theta.shape[1] + 1), np.nan)
    n_iter = np.zeros(len(theta), np.int64)
    return Solution(theta, free, scales, variances, trace, status, n_iter)


def join(parts: Sequence[Solution]) -> Solution:
    if len(parts) == 1:
        return parts[0]
    longest = max(part.trace.shape[1] for part in parts)
    pad = partial(np.pad, constant_values=np.nan)
    parts = [
        replace(p, trace=pad(p.trace, [(0, 0), (0, longest - p.trace.shape[1])])) for p in parts
    ]
    return Solution(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))


def search(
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


def if_sound(found: Solution, first: Solution) -> Solution:
    """Return the next start: what was found, in the columns where that converged."""
    sound = found.converged[:, None]
    theta, scales = (
        np.where(sound, found.theta, first.theta),
        np.where(sound, found.scales, first.scales),
    )
    return replace(first, theta=theta, scales=scales)
