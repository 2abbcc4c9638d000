"""Fitting one vector: a scan of few rows, then Newton steps on ever more of them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from vebpm_py.arrays import Booleans, Derived, Floats, Numbers
from vebpm_py.data.checks import MAX_VAR
from vebpm_py.data.design import NO_CODING, Coding, Design
from vebpm_py.data.identifiability import scaling_of
from vebpm_py.data.inputs import VectorSource
from vebpm_py.data.rows import Rows, concatenate
from vebpm_py.data.summary import Summary, summarise
from vebpm_py.data.vector import Counts
from vebpm_py.fitting.objective import Objective
from vebpm_py.fitting.solution import (
    NO_SCALING,
    Effort,
    Solution,
    blank,
    climb_columns,
    outset,
    resolution,
)
from vebpm_py.fitting.tails import NO_TAILS, Tails, read_tails
from vebpm_py.kernels.ascent import MOST_STARTS, UNBOUNDED, Rules, ascend, scan
from vebpm_py.kernels.jit import interpreted
from vebpm_py.posterior.base import Posterior
from vebpm_py.posterior.blocks import DaskPosterior
from vebpm_py.posterior.censored import CensoredPosterior
from vebpm_py.posterior.exact import ExactPosterior
from vebpm_py.posterior.gaussian import VariationalPosterior
from vebpm_py.posterior.model import Model

_ROUGH = Effort(tol=0.05, max_iter=20)  # A sample's own error is larger than this leaves.
_COSTLY_ROWS = 100_000
# A truncated likelihood is a ratio of tiny probabilities, which loses its digits beyond this.
_TRUNCATED_VAR = 1e3


@dataclass(frozen=True, eq=False)
class VectorProblem:
    """A summarised vector, which can be solved again with other parameters held."""

    source: VectorSource
    summary: Summary
    effort: Effort
    coding: Coding = NO_CODING
    scaling: Floats = field(default_factory=lambda: NO_SCALING)
    tails: Tails = NO_TAILS
    recorded: Counts | None = None
    """Counts that are not in Dask, with their own weights: `source` gives censored rows none."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source.size,)

    def solve(
        self, exact: bool, held: Floats, start: Floats | None = None, only: Booleans | bool = True
    ) -> Solution:
        """Maximise over the parameters that are NaN in `held`, which has one row.

        `only` chooses among the columns of a matrix, and has no effect here.
        """
        if not self.scaling.size:
            return self._solve(exact, held, start, self.scaling)
        # Centring mixes the mean with the coefficients, so a held mean rules it out.
        centre, scale = self.scaling[0] * np.isnan(held[0, 0]), self.scaling[1]
        to_scaled = np.diag([1, *1 / scale, 1])
        to_scaled[0, 1:-1] = centre
        start = None if start is None else np.nan_to_num(start, neginf=0) @ to_scaled.T
        found = self._solve(exact, held * to_scaled.diagonal(), start, np.array([centre, scale]))
        theta = found.theta / to_scaled.diagonal()
        theta[:, 0] -= theta[:, 1:-1] @ centre
        return replace(found, theta=theta, basis=np.linalg.inv(to_scaled)[None])

    @np.errstate(all="ignore")  # The compiled loop passes over infinities silently; so must Python.
    def _solve(self, exact: bool, held: Floats, start: Floats | None, scaling: Floats) -> Solution:
        summary, free = self.summary, np.isnan(held[0])
        rungs = summary.ladder()
        few = concatenate(rungs[-1])
        bounds = np.array([0, len(few)])
        if len(rungs) == 1 and not any(summary.loose) and not self.tails.rows:
            return climb_columns(few, bounds, exact, held, start, self.effort, scaling)[0]

        top = max([summary.top, *(rows.x.max() for rows in self.tails.rows)])
        limit = _TRUNCATED_VAR if self.tails.zero_truncated else MAX_VAR
        rough = Rules(resolution(top), limit, _ROUGH.tolerance(), _ROUGH.steps)
        on = partial(
            Objective, exact, scaling, self.source.workers, sample=few, tails=self.tails.rows
        )
        levels = [on(rung) for rung in rungs]
        if any(summary.loose):
            kept = [summary.packed, summary.stubborn]
            levels.insert(0, on(kept, source=self.source, loose=summary.loose))

        if self.tails.rows:
            if self.tails.runaway and free[0]:
                return blank(
                    np.where(free, [self.tails.runaway] + [0] * (free.size - 1), held), 0, UNBOUNDED
                )
            counted = concatenate(
                [few, *(rows for rows in self.tails.rows if rows.weight.sum() > 0)]
            )
            (theta,) = outset(counted, np.array([0, len(counted)]), held)[1]
            starts = np.empty((MOST_STARTS, free.size))
            starts = starts[: interpreted(scan)(levels[-1], theta, free, rough, starts)]
        else:
            found, (starts,) = climb_columns(few, bounds, exact, held, None, _ROUGH, scaling, top)
            if np.isnan(starts[0, 0]):
                return found
        for objective in levels[-2:0:-1]:
            starts = _distinct(starts, rough)
            _ascend(objective, starts, free, rough)
        if start is not None:
            given = np.where(free & np.isfinite(start), start, starts[:1])
            starts = np.vstack([given, starts])
        costly = self.source.size > _COSTLY_ROWS and len(levels) > 1
        rules = rough._replace(tol=self.effort.tolerance(costly), max_iter=self.effort.steps)
        found = _ascend(levels[0], _distinct(starts, rough), free, rules)
        if self.tails.rows and _is_flat(found, free, few):
            found.status[0] = UNBOUNDED
        return found

    def model(self, theta: Floats) -> Model:
        """Return the rows of a vector that is not in Dask, under the prior at theta."""
        counts = self.source
        assert isinstance(counts, Counts)
        mean: Any = np.asarray(theta[0])
        if counts.design.size:
            mean = Derived(counts.size, partial(_prior_means, counts.design, theta))
        return Model(counts.x, counts.log_s, mean, np.asarray(theta[-1]), counts.workers)

    def posterior(self, exact: bool, solution: Solution) -> Posterior:
        (theta,) = solution.theta
        kind = ExactPosterior if exact else VariationalPosterior
        if not isinstance(self.source, Counts):
            source = self.source
            return DaskPosterior(kind, source.x, source.s, source.weights, theta[0], theta[-1])
        if self.tails.censored is not None:
            return CensoredPosterior(self.model(theta), self.tails.censored)
        return kind(self.model(theta))


def vector_problem(
    source: VectorSource,
    effort: Effort,
    design: Design | None = None,
    intercept: bool = True,
    zero_truncated: bool = False,
    censored: Numbers = None,
) -> VectorProblem:
    """Summarise a vector. Covariates, truncation and censoring need it in memory."""
    if not isinstance(source, Counts):
        return VectorProblem(source, summarise(source), effort)
    coding, scales, tails, observed = NO_CODING, NO_SCALING, NO_TAILS, source
    if design:
        observed = source = source.with_design(design)
        coding, scales = design.coding, scaling_of(source, design.coding, intercept)
    if zero_truncated or censored is not None:
        observed, tails = read_tails(source, zero_truncated, censored)
    return VectorProblem(observed, summarise(observed), effort, coding, scales, tails, source)


def _prior_means(design: Floats, theta: Floats, key: Any) -> Floats:
    return theta[0] + np.einsum("...k,k->...", design[key], theta[1:-1])  # type: ignore[no-any-return]


def _distinct(starts: Floats, rules: Rules) -> Floats:
    """Drop the padding, and the starts that are on the same hill as an earlier one."""
    starts = starts[~np.isnan(starts[:, 0])]
    level = np.log(starts[:, -1] + rules.resolution)
    return starts[[not (abs(level[:k] - level[k]) < 0.3).any() for k in range(len(starts))]]


def _ascend(objective: Objective, starts: Floats, free: Any, rules: Rules) -> Solution:
    found = blank(np.empty((1, free.size)), rules.max_iter, 0)
    outputs = found.theta[0], found.expansion[0], found.trace[0]
    found.status[0], found.n_iter[0] = interpreted(ascend)(objective, starts, free, rules, *outputs)
    return found


def _is_flat(found: Solution, free: Any, rows: Rows) -> bool:
    """Return whether some coefficient has run off to where the likelihood no longer changes."""
    chosen = 1 + np.flatnonzero(free[:-1])
    curvature = np.nan_to_num(found.expansion[0][np.ix_(chosen, chosen)])
    return bool((abs(np.linalg.eigvalsh(curvature)) < 1e-11 * rows.weight.sum()).any())
