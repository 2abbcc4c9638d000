"""Rows in the order of their groups, as a sweep reads them: sorted, compressed, split, sampled."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from vebpm_py._common.arrays import Floats, Integers
from vebpm_py._data.effects.effect import Effect
from vebpm_py._data.rows import Rows
from vebpm_py._kernels.groups.order import sort_stably
from vebpm_py._kernels.thinning import GOLDEN

# Shorter runs do not repay compression, with unequal exposures and with equal ones.
_LONG_RUN, _LONG_EQUAL_RUN = 200, 16
_FEW_GROUPS = 32


@dataclass(frozen=True, eq=False)
class GroupOrder:
    """The rows sorted by group, and within it by their categories."""

    order: Integers
    design: Floats
    """In that order: the groups' codes, and then the covariates."""

    @cached_property
    def runs(self) -> Integers:
        """The edges of the runs of rows that share a group and all covariates."""
        changes = (self.design[:, 1:] != self.design[:, :-1]).any(axis=0)
        return np.flatnonzero(np.concatenate([[True], changes, [True]]))

    @cached_property
    def first_alike(self) -> Integers:
        """For each row as it was given, the first of its run."""
        firsts = np.empty_like(self.order)
        firsts[self.order] = self.order[self.runs[:-1]].repeat(np.diff(self.runs))
        return firsts

    def sorted(self, rows: Rows) -> Rows:
        """Put whole columns in this order."""
        size = self.order.size
        x, log_s, weight = (
            values.reshape(-1, size).take(self.order, axis=1).ravel() if values.size > 1 else values
            for values in rows.swept[:3]
        )
        return Rows(x, log_s, weight, self.design, rows.edges)

    def compressed(self, rows: Rows) -> tuple[Rows, Integers | None]:
        """Compress each run of sorted columns, if runs are long, and then give their edges."""
        size, count = self.order.size, self.runs.size - 1
        if size < count * (_LONG_RUN if rows.log_s.size > 1 else _LONG_EQUAL_RUN):
            return rows, None
        edges = np.append(rows.bounds[:-1, None] + self.runs[:-1], len(rows))
        packed = Rows(*rows.swept[:3], edges=edges).compressed()
        firsts = np.tile(self.runs[:-1], rows.bounds.size - 1).repeat(np.diff(packed.bounds))
        if not firsts.size:
            return rows, None
        edges = packed.bounds[::count].copy()
        return replace(packed, design=self.design.take(firsts, axis=1), edges=edges), packed.bounds


def order_by_group(groups: Effect, values: Floats, categories: int) -> GroupOrder:
    """Sort the rows of a design, whose first rows are categories."""
    order = None
    for codes in (*values[:categories].astype(np.int64), groups.codes):
        within = np.empty(codes.size, np.int64)
        sort_stably(codes if order is None else codes[order], int(codes.max()) + 1, within)
        order = within if order is None else order[within]
    assert order is not None
    design = np.empty((1 + len(values), order.size))
    design[0] = groups.codes[order]
    values.take(order, axis=1, out=design[1:], mode="clip")
    return GroupOrder(order, design)


def pool_runs(rows: Rows, runs: Integers) -> tuple[Rows, Rows]:
    """Split compressed rows into what varies between runs, and what varies within them.

    The first has one row for each run. The second has no design, and each run's own rate in its s.
    """
    starts = np.unique(runs[runs < len(rows)])
    sizes, shift = np.diff(starts, append=len(rows)), np.maximum.reduceat(rows.log_s, starts)
    counts = np.add.reduceat(rows.weight * rows.x, starts).clip(0)
    scaled = rows.weight * np.exp(rows.log_s - shift.repeat(sizes))
    log_s = shift + np.log(np.add.reduceat(scaled, starts).clip(1e-300))
    design, edges = rows.design.take(starts, axis=1), starts.searchsorted(rows.bounds)
    rates = (np.log(counts + 0.5) - log_s).repeat(sizes)
    within = Rows(rows.x, rows.log_s + rates, rows.weight, edges=rows.edges)
    return Rows(counts, log_s, np.ones(1), design, edges), within.compressed()


def whole_groups(rows: Rows, most: int) -> list[slice]:
    """Split a column between groups, into an even number of tasks of up to about `most` rows."""
    size, codes = len(rows), rows.design[0]
    count = 2 * -(-size // (2 * most)) if 8 * size > most else 1
    cuts = np.unique(codes.searchsorted(codes[: size : max(-(-size // count), 1)]))
    return [slice(*ends) for ends in pairwise([*cuts.tolist(), size])]


def sample_groups(rows: Rows, categories: int, strides: Floats) -> Rows:
    """Return one row in each stride: whole groups if there are many, or else some of each."""
    codes = rows.design[0].astype(np.intp)
    sizes = np.bincount(codes)
    if np.count_nonzero(sizes) < 2 * _FEW_GROUPS:
        return rows.thinned(strides, 1 + categories, (4, 2))
    share = max(1 / strides.max(), _FEW_GROUPS / np.count_nonzero(sizes))
    kept = (np.cumsum(sizes > 0) * GOLDEN % 1 < share) | (sizes * _FEW_GROUPS > codes.size)
    places = np.flatnonzero(np.tile(kept[codes], len(rows) // codes.size))
    return replace(rows[places], edges=places.searchsorted(rows.bounds))
