"""Fitting every column of a matrix, each as if it stood alone."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats
from vebpm_py._common.workers import SERIAL, Workers
from vebpm_py._data.checks import NO_ROWS_LEFT, is_dask
from vebpm_py._data.design import NO_CODING, Coding, Design
from vebpm_py._data.identifiability import SeparationError
from vebpm_py._data.inputs import read_vector
from vebpm_py._data.rows import NO_DESIGN
from vebpm_py._kernels.ascent import NO_COUNTS, UNBOUNDED
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.blocks import DaskPosterior, MatrixPosterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.gaussian import VariationalPosterior
from vebpm_py._solve.solution import Effort, Solution, blank, climb_columns, join, outset
from vebpm_py._solve.vector import VectorProblem, vector_problem

if TYPE_CHECKING:
    from vebpm_py._data.matrix import Columns, CountMatrix


@dataclass(frozen=True, eq=False)
class ColumnsProblem:
    """A summarised matrix, which can be solved again with other parameters held."""

    matrix: "CountMatrix"
    groups: "list[Columns]"
    effort: Effort
    design: Design | None
    intercept: bool
    labels: Any
    """The columns' names, or None."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.x.shape)

    @property
    def coding(self) -> Coding:
        return self.design.coding if self.design else NO_CODING

    def column(self, j: int, workers: Workers | None = None) -> VectorProblem:
        """Return the problem of one column."""
        matrix = self.matrix
        s, weights = (v.reshape(()) if v.size == 1 else v for v in (matrix.s, matrix.weights))
        source = read_vector(matrix.column(j), s, weights, matrix.policy, workers or matrix.workers)
        return vector_problem(source, self.effort, self.design, self.intercept)

    @cached_property
    def _firsts(self) -> list[int]:
        return np.cumsum([0, *map(len, self.groups)]).tolist()  # type: ignore[no-any-return]

    def solve(
        self, exact: bool, held: Floats, start: Floats | None = None, only: Booleans | bool = True
    ) -> Solution:
        """Maximise over the parameters that are NaN in `held`: one row, or one for each column."""
        width = self.shape[1]
        chosen = np.broadcast_to(only, width)
        held = np.broadcast_to(held, (width, held.shape[1]))
        starts = np.broadcast_to(np.nan if start is None else start, held.shape)

        def alone(j: int, workers: Workers | None = SERIAL) -> Solution:
            if not chosen[j]:
                return blank(held[j : j + 1].copy(), 0, NO_COUNTS)
            try:
                problem = self.column(j, workers)
            except SeparationError:
                return blank(held[j : j + 1].copy(), 0, UNBOUNDED, np.nan)
            return problem.solve(
                exact, held[j : j + 1], None if start is None else starts[j : j + 1]
            )

        def together(k: int) -> Solution:
            group, span = self.groups[k], slice(*self._firsts[k : k + 2])
            theta, free = np.nan_to_num(held[span], neginf=-np.inf), np.isnan(held[0])
            if free[0]:
                theta[:, 0] = outset(group.rows, group.bounds)
            first = None if start is None else starts[span]
            found, _ = climb_columns(
                group.rows, group.bounds, exact, theta, free, first, self.effort, only=chosen[span]
            )
            return join([found])  # This trims the traces.

        if self.design:
            return join(self.matrix.workers.map(alone, range(width)))
        found = join(self.matrix.workers.map(together, range(len(self.groups))))
        loose = np.flatnonzero(np.concatenate([group.loose for group in self.groups]))
        if not loose.size:
            return found
        order = np.arange(width)
        order[loose] = width + np.arange(loose.size)
        return join([found, *(alone(j, None) for j in loose.tolist())])[order]

    def posterior(self, exact: bool, solution: Solution) -> Posterior:
        kind = ExactPosterior if exact else VariationalPosterior
        matrix, theta = self.matrix, solution.theta
        if is_dask(matrix.x):
            s, weights = matrix.s[:, None], matrix.weights[:, None]
            return DaskPosterior(kind, matrix.lazy_dense(), s, weights, theta[:, 0], theta[:, -1])
        return MatrixPosterior(
            kind, matrix, theta, self.design.values if self.design else NO_DESIGN
        )


Problem = VectorProblem | ColumnsProblem


def columns_problem(
    matrix: "CountMatrix", effort: Effort, design: Design | None, intercept: bool, labels: Any
) -> ColumnsProblem:
    """Check and summarise a matrix."""
    if design and design.incomplete is not None:
        matrix = replace(matrix, s=np.where(design.incomplete, np.nan, matrix.s))
    groups = matrix.summarise()
    if not any(len(group.rows) or group.loose.any() for group in groups):
        raise ValueError(NO_ROWS_LEFT)
    return ColumnsProblem(matrix, groups, effort, design, intercept, labels)
