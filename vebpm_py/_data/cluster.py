"""Dask arrays, reduced on whichever scheduler the user has active."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import dask
import dask.array as da
import numpy as np
from dask.diagnostics import ProgressBar

from vebpm_py._common.arrays import part
from vebpm_py._common.workers import PATIENCE, Workers, chunks
from vebpm_py._data.checks import Policy, as_numbers, is_instance
from vebpm_py._data.rows import Rows, clean_rows

T = TypeVar("T")

_FAN_IN = 16


@dataclass(frozen=True, eq=False)
class DaskCounts:
    """A vector in Dask chunks. `s` and `weights` are one number, or are chunked like x."""

    x: Any
    s: Any
    weights: Any
    policy: Policy
    workers: Workers

    @property
    def size(self) -> int:
        return int(self.x.size)

    def reduce(
        self,
        task: Callable[[Rows], T],
        merge: Callable[[Sequence[T]], T],
        only: Sequence[bool] | None = None,
    ) -> T:
        """Run the task on each chunk, or on those marked in `only`, and merge results in order."""
        tasks, done = [], 0
        for start, length, *blocks in row_blocks(self.x, self.s, self.weights):
            count = len(chunks(length))
            marks = [True] * count if only is None else list(only[done : done + count])
            done += count
            if any(marks):
                job = _BlockJob(task, merge, self.policy, start, marks)
                tasks.append(dask.delayed(job.run)(*blocks))
        return compute(merged(tasks, merge), self.workers)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _BlockJob:
    """Works through one Dask block in cache-sized chunks, on one thread."""

    task: Callable[[Rows], Any]
    merge: Callable[[Sequence[Any]], Any]
    policy: Policy
    start: int
    marks: list[bool]

    def run(self, x: Any, s: Any, weights: Any) -> Any:
        x, s, weights = as_numbers("x", x), as_numbers("s", s), as_numbers("weights", weights)
        results = []
        for piece, marked in zip(chunks(x.size), self.marks, strict=True):
            if marked:
                start = self.start + piece.start
                rows = clean_rows(
                    x[piece], part(s, piece), part(weights, piece), self.policy, start
                )
                results.append(self.task(rows))
        return self.merge(results)


def chunked_like(x: Any, values: Any) -> Any:
    """Return one number as it is, and one per row as a Dask array chunked like x's rows."""
    if values.size == 1:
        return np.array(values).reshape(1)
    if isinstance(values, da.Array):
        return values.rechunk(x.chunks[:1])
    return da.from_array(values, chunks=x.chunks[:1], name=False)


def row_blocks(x: Any, *vectors: Any) -> list[tuple[Any, ...]]:
    """Return, for each non-empty band of rows: its start, its length and its delayed blocks."""
    lengths = x.chunks[0]
    blocks = [
        values.to_delayed(optimize_graph=False)
        if isinstance(values, da.Array)
        else [values] * len(lengths)
        # Optimised together, or what x and s have in common would be computed for each.
        for values in dask.optimize(x, *vectors)
    ]
    bands = zip(accumulate(lengths, initial=0), lengths, *blocks, strict=False)
    return [band for band in bands if band[1]]


def merged(tasks: list[Any], merge: Callable[[Sequence[T]], T]) -> Any:
    """Merge delayed results in a tree, so that no machine holds them all."""
    while len(tasks) > 1:
        tasks = [dask.delayed(merge)(tasks[group]) for group in chunks(len(tasks), _FAN_IN)]
    return tasks[0]


def compute(task: Any, workers: Workers) -> Any:
    """Compute a delayed result, with Dask's own progress bar if it takes long."""
    if not workers.shows_progress:
        return task.compute()
    patience = 0 if workers.progress else PATIENCE
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if not is_instance(client, "distributed", "Client"):
        with ProgressBar(minimum=patience, out=sys.stderr):
            return task.compute()
    future = client.compute(task)  # type: ignore[union-attr]
    with suppress(TimeoutError):
        return future.result(timeout=patience or 1e-3)
    sys.modules["distributed"].progress(future)
    return future.result()
