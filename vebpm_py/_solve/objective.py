"""Objectives that the ascent evaluates from Python: on threads, on a cluster, or with tails."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats
from vebpm_py._common.workers import Workers, chunks
from vebpm_py._data.rows import Rows
from vebpm_py._data.summary import Source
from vebpm_py._kernels.sweep import NO_TABLE, NO_TERMS, sweep
from vebpm_py._model.marginal import series_table
from vebpm_py._model.survival import survival_terms

_TASK = 1 << 15


@dataclass(frozen=True, eq=False)
class Objective:
    """The sum over some rows, over the chunks of a source marked as loose, and over tails.

    A tail row adds its weight times log P(X >= x).
    """

    exact: bool
    scaling: Floats
    workers: Workers
    rows: Sequence[Rows]
    sample: Rows
    """A few rows like the others, which set the range of a table."""
    tails: Sequence[Rows] = ()
    source: Source | None = None
    loose: Sequence[bool] = ()

    def __call__(self, theta: Floats, expansion: Floats) -> None:
        tasks = [
            (rows, piece, is_tail)
            for is_tail, group in enumerate((self.rows, self.tails))
            for rows in group
            for piece in chunks(len(rows), _TASK)
        ]
        table = NO_TABLE, 0.0
        if self.exact and len(self.sample):
            size = self.source.size if self.source else sum(map(len, self.rows))
            table = series_table(
                self.sample.x, _eta(self.sample, self.scaling, theta), theta[-1], size
            )
        expand = partial(_expand, self.exact, self.scaling, table, theta.copy())
        parts = self.workers.map(lambda task: expand(task[0][task[1]], bool(task[2])), tasks)
        if self.source is not None:
            parts.append(self.source.reduce(expand, _add, self.loose))
        expansion[:] = _add(parts)


def _eta(rows: Rows, scaling: Floats, theta: Floats) -> Floats:
    effect = 0
    if rows.design.size:  # Not by BLAS, whose threads would go on spinning through the sweep.
        effect = np.einsum("ij,j->i", rows.design - scaling[0], theta[1:-1] * scaling[1])
    return theta[0] + rows.log_s + effect  # type: ignore[no-any-return]


def _expand(
    exact: bool,
    scaling: Floats,
    table: tuple[Floats, float],
    theta: Floats,
    rows: Rows,
    is_tail: bool = False,
) -> Floats:
    ready = survival_terms(rows.x, _eta(rows, scaling, theta), theta[-1]) if is_tail else NO_TERMS
    out = np.empty((theta.size + 1,) * 2)
    sweep((rows.x, rows.log_s, rows.weight, rows.design, scaling, ready, exact, *table), theta, out)
    return out


@np.errstate(invalid="ignore")
def _add(parts: Sequence[Floats]) -> Any:
    return np.sum(parts, axis=0)
