"""The global maximum for one vector: a scan of few rows, then Newton steps on ever more."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats
from vebpm_py._data.rows import Rows, concatenate
from vebpm_py._data.summary import Source, Summary
from vebpm_py._kernels.ascent import MOST_STARTS, NO_COUNTS, UNBOUNDED, Rules, ascend, scan
from vebpm_py._kernels.jit import interpreted
from vebpm_py._solve.objective import Objective
from vebpm_py._solve.solution import (
    Effort,
    Solution,
    blank,
    climb_columns,
    filled_start,
    outset,
    resolution,
)
from vebpm_py._solve.tails import Tails

_ROUGH = Effort(tol=0.05, max_iter=20)  # A sample's own error is larger than this leaves.
_COSTLY_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Search:
    """One maximisation, in scaled covariates, over the parameters that are NaN in `held`."""

    source: Source
    summary: Summary
    tails: Tails
    scaling: Floats
    exact: bool
    held: Floats
    effort: Effort

    def run(self, start: Floats | None) -> Solution:
        """Climb from `start`, if there is one, and from every peak of the profile."""
        if len(self._rungs) == 1 and not any(self.summary.loose) and not self.tails.rows:
            return self._compiled(start, self.effort)[0]
        if self._free[0] and (self.tails.runaway or not self._top):
            theta = np.where(self._free, 0.0, self.held)
            theta[0, 0] = self.tails.runaway or -np.inf
            return blank(theta, 0, UNBOUNDED if self.tails.runaway else NO_COUNTS)
        with np.errstate(all="ignore"):  # The compiled loop passes over infinities silently too.
            whole, *samples = self._levels
            peaks = (
                self._scan(self._levels[-1])
                if self.tails.rows
                else self._compiled(None, _ROUGH)[1][0]
            )
            for objective in samples[-2::-1]:
                peaks = self._distinct(peaks)
                self._ascend(objective, peaks, self._rough)
            found = self._finish(peaks, start)
            if samples and self._misled(found):
                found = self._finish(self._scan(whole), found.theta)
        if self.tails.rows and self._is_flat(found):
            found.status[0] = UNBOUNDED
        return found

    @cached_property
    def _free(self) -> Booleans:
        return np.isnan(self.held[0])  # type: ignore[no-any-return]

    @cached_property
    def _rungs(self) -> list[list[Rows]]:
        return self.summary.ladder()

    @cached_property
    def _few(self) -> Rows:
        return concatenate(self._rungs[-1])

    @cached_property
    def _top(self) -> float:
        return max([self.summary.top, *(rows.x.max() for rows in self.tails.rows)])

    @cached_property
    def _rough(self) -> Rules:
        return Rules(resolution(self._top), self.tails.var_limit, _ROUGH.tolerance(), _ROUGH.steps)

    @cached_property
    def _levels(self) -> list[Objective]:
        """The objective on all rows, then on ever smaller samples."""
        on = partial(
            Objective,
            self.exact,
            self.scaling,
            self.source.workers,
            sample=self._few,
            tails=self.tails.rows,
        )
        summary, levels = self.summary, [on(rung) for rung in self._rungs]
        if not any(summary.loose):
            return levels
        return [
            on([summary.packed, summary.stubborn], source=self.source, loose=summary.loose),
            *levels,
        ]

    def _outset(self, rows: Rows) -> Floats:
        """Return theta at the plain Poisson fit, or as near to it as what is held allows."""
        level = outset(rows, np.array([0, len(rows)]))
        theta = np.where(self._free, 0.0, self.held)
        theta[:, 0] = level if self._free[0] else theta[:, 0]
        if rows.design.size and not self._free[0] and np.isfinite(level):
            # A covariate far from 0 then plays the intercept.
            average = (rows.design.mean(axis=0) - self.scaling[0]) * self.scaling[1]
            j = int(abs(average).argmax())
            if abs(average[j]) > 1 and self._free[1 + j]:
                theta[:, 1 + j] = (level - theta[:, 0] - theta[:, 1:-1] @ average) / average[j]
        return theta

    def _compiled(self, start: Floats | None, effort: Effort) -> tuple[Solution, Floats]:
        few, theta = self._few, self._outset(self._few)
        bounds = np.array([0, len(few)])
        return climb_columns(
            few, bounds, self.exact, theta, self._free, start, effort, self.scaling, self._top
        )

    def _scan(self, objective: Objective) -> Floats:
        censored = (rows for rows in self.tails.rows if rows.weight.sum() > 0)
        (theta,) = self._outset(concatenate([self._few, *censored]))
        peaks = np.empty((MOST_STARTS, theta.size))
        return peaks[: interpreted(scan)(objective, theta, self._free, self._rough, peaks)]

    def _ascend(
        self, objective: Objective, starts: Floats, rules: Rules, given: int = 0
    ) -> Solution:
        found = blank(np.empty((1, self._free.size)), rules.max_iter, 0)
        outputs = found.theta[0], found.expansion[0], found.trace[0]
        found.status[0], found.n_iter[0] = interpreted(ascend)(
            objective, starts, given, self._free, rules, *outputs
        )
        return found

    def _finish(self, peaks: Floats, start: Floats | None) -> Solution:
        if start is not None:
            peaks = np.vstack([filled_start(start, peaks[:1], self._free), peaks])
        costly = self.source.size > _COSTLY_ROWS and len(self._levels) > 1
        rules = self._rough._replace(tol=self.effort.tolerance(costly), max_iter=self.effort.steps)
        starts = self._distinct(peaks)
        return self._ascend(
            self._levels[0], starts, rules, int(start is not None and len(starts) > 1)
        )

    def _distinct(self, starts: Floats) -> Floats:
        """Drop the padding, and the starts that are on the same hill as an earlier one."""
        starts = starts[~np.isnan(starts[:, 0])]
        places = np.column_stack([starts[:, :-1], np.log(starts[:, -1] + self._rough.resolution)])
        apart = abs(places[:, None] - places).max(axis=2) >= 0.3
        return starts[[apart[k, :k].all() for k in range(len(starts))]]

    def _misled(self, found: Solution) -> bool:
        """Return whether the scanned sample lacked rows that could make another peak the highest.

        Moving to another peak costs the ordinary rows over half a nat each, so rows that could
        repay that show as a gap of that size between the sample's objective and the true one.
        """
        sampled = np.empty_like(found.expansion[0])
        self._levels[-1](found.theta[0], sampled)
        allowed = min(0.5 * self._few.weight.sum(), 0.25 * abs(found.value[0]))
        return not abs(sampled[0, 0] - found.value[0]) <= allowed

    def _is_flat(self, found: Solution) -> bool:
        """Return whether some coefficient has run off to where the likelihood no longer changes."""
        chosen = 1 + np.flatnonzero(self._free[:-1])
        curvature = np.nan_to_num(found.expansion[0][np.ix_(chosen, chosen)])
        return bool((abs(np.linalg.eigvalsh(curvature)) < 1e-11 * self._few.weight.sum()).any())
