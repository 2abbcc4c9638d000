"""A matrix of counts with its exposures and weights, read tile by tile from wherever it lives.

A vector is a matrix of one column.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from vebpm_py._common.arrays import Floats, Integers, floats, part
from vebpm_py._common.workers import CHUNK, Workers, chunks
from vebpm_py._data.checks import (
    Policy,
    as_csc,
    as_numbers,
    check_counts,
    check_exposed,
    clean,
    is_dask,
    is_sparse,
)
from vebpm_py._data.errors import BadValueError
from vebpm_py._data.rows import Rows
from vebpm_py._kernels.compress import CELL_WIDTH, add_zeros

T = TypeVar("T")

Block: TypeAlias = tuple[NDArray[Any], Floats, Floats]
"""Checked x, log s and weight: dense matrices that broadcast."""
Task: TypeAlias = Callable[[Rows, int], T]
"""Works on a tile's rows, and is told how many observations they stand for."""
Merge: TypeAlias = Callable[[Sequence[T]], T]

ALL = slice(None)

_ENTRIES_IN_MEMORY = 1 << 24


def tile_spans(length: int, across: int) -> list[slice]:
    """Split one axis so that each tile, with all of the other axis, fits in memory."""
    return chunks(length, max(1, _ENTRIES_IN_MEMORY // across))


def tile_width(height: int) -> int:
    """Return how many columns of this height make one task."""
    return min(max(CHUNK // height, 8), 256)


def as_rows(block: Block) -> Rows:
    (height, width), (x, log_s, weight) = block[0].shape, block
    edges = None if width == 1 else height * np.arange(width + 1)
    return Rows(floats(x.T).ravel(), log_s.ravel("F"), floats(weight).ravel(), edges=edges)


@dataclass(frozen=True, eq=False)
class Counts:
    """Observations in rows: an array, a CSC copy or a dataset on disk, checked as it is read.

    `s` and `weights` are matrices that broadcast to x.
    """

    x: Any
    s: Any
    weights: Any
    policy: Policy
    workers: Workers
    axes: dict[str, int]
    """How many axes each argument had as it was given, for a refusal's position."""
    origin: tuple[int, int] = (0, 0)

    def select(self, rows: slice | Integers, columns: slice | Integers) -> Self:
        """Return a part, by slices or by sorted, distinct positions."""
        x, s, weights = (_select(v, rows, columns) for v in (self.x, self.s, self.weights))
        top, left = (getattr(key, "start", 0) or 0 for key in (rows, columns))
        origin = self.origin[0] + top, self.origin[1] + left
        return type(self)(x, s, weights, self.policy, self.workers, self.axes, origin)

    def block(self, out: Floats | None = None) -> Block:
        """Check every entry. The logs of s may go into `out`."""
        with self._placing_errors():
            return clean(self.x, self.s, self.weights, self.policy, out)

    @contextmanager
    def _placing_errors(self, locate: Callable[..., Any] = lambda *at: at) -> Iterator[None]:
        try:
            yield
        except BadValueError as error:
            position = np.add(locate(*error.position), self.origin).tolist()
            error.position = tuple(position[: self.axes[error.argument]])
            raise

    def copied(self) -> "Counts":
        """Return a dense, checked copy, which nothing that the caller does later can change."""
        x = self.x
        if not isinstance(x, np.ndarray):
            return replace(self, x=as_numbers("x", x[:]), s=as_numbers("s", self.s[:])).copied()
        if x.size < 4096:
            x, log_s, weight = self.block()
            return self._checked(x.astype(np.float64, "F"), log_s, weight.copy())
        tiles = [(band, ALL) for band in chunks(len(x), max(1, CHUNK // x.shape[1]))]
        tops = self.workers.map(lambda band: x[band].max(), chunks(len(x), 4 * tiles[0][0].stop))
        top = float(np.max(tops))
        gaps = self.weights.shape * self.policy.omits, x.shape * (top != top)
        # The narrowest type will do. An unsigned one also marks the counts as whole.
        whole = 0 <= top < 2**32 and not (x.dtype.kind == "f" and self.policy.allow_fractional)
        copy = self._checked(
            np.empty(x.shape, np.min_scalar_type(int(top)) if whole else np.float64, "F"),
            np.empty(np.broadcast_shapes(self.s.shape, *gaps), order="F"),
            np.empty(self.weights.shape),
        )

        def fill(tile: tuple[slice, slice]) -> None:
            targets = copy.select(*tile).block()
            for target, values in zip(targets, self.select(*tile).block(targets[1]), strict=True):
                if values is not target:
                    np.copyto(target, values, casting="unsafe")

        self.workers.map(fill, tiles)
        return copy

    def _checked(self, x: NDArray[Any], log_s: Floats, weight: Floats) -> "Checked":
        return Checked(x, log_s, weight, self.policy, self.workers, self.axes)

    def column(self, j: int) -> "Counts":
        """Return one column: in memory, unless it is all there is."""
        alone = self.x.shape[1] == 1 and isinstance(self.x, np.ndarray)
        return self if alone else self.select(ALL, slice(j, j + 1)).copied()

    def reduce(self, task: Task[T], merge: Merge[T], step: int = 0) -> list[T]:
        """Run a task on each tile, and merge the results down each run of `step` columns."""
        height, width = self.x.shape
        if is_sparse(self.x) and self.s.shape[1] == 1:
            return self._reduce_sparse(task, step)
        if isinstance(self.x, np.ndarray):
            spans = chunks(width, step or tile_width(height))
            tiles = [
                (band, span) for band in chunks(height, CHUNK // spans[0].stop) for span in spans
            ]

            def run(tile: tuple[slice, slice]) -> T:
                block = (self.select(*tile) if len(tiles) > 1 else self).block()
                return task(as_rows(block), len(block[0]))

            results = self.workers.map(run, tiles)
            return [merge(results[k :: len(spans)]) for k in range(len(spans))]
        if getattr(self.x, "format", None) == "csc":
            parts = self.map_columns(lambda _, own: own.reduce(task, merge), dense=False)
            return [result for results in parts for result in results]
        bands, grids = tile_spans(height, width), list[list[T]]()

        def add(band: slice) -> None:
            tile = self._quiet(len(bands)).select(band, ALL).loaded()
            grids.append(tile.reduce(task, merge, tile_width(bands[0].stop)))
            if len(grids) == 4 or band is bands[-1]:
                grids[:] = [merge_runs(merge, grids)]

        Workers(1, self.workers.progress).map(add, bands)
        return grids[0]

    def map_columns(self, task: Callable[[slice, "Counts"], T], dense: bool = True) -> list[T]:
        """Run a task on as many whole columns at a time as fit in memory, and their positions."""
        spans = tile_spans(*self.x.shape[::-1])

        def run(span: slice) -> T:
            own = self._quiet(len(spans)).select(ALL, span)
            return task(span, own.copied() if dense else own.loaded())

        return Workers(1, self.workers.progress).map(run, spans)

    def _quiet(self, parts: int) -> Self:
        return replace(self, workers=replace(self.workers, progress=False)) if parts > 1 else self

    def loaded(self) -> Self:
        """Return a tile that has been read, in the form in which `reduce` takes it."""
        if is_sparse(self.x) and self.s.shape[1] == 1:
            return replace(self, x=as_csc(self.x))
        return replace(self, x=as_numbers("x", self.x), s=as_numbers("s", self.s))

    def _reduce_sparse(self, task: Task[T], step: int) -> list[T]:
        """Give the task each column's stored entries and a summary of its zeros."""
        (height, width), starts = self.x.shape, self.x.indptr
        shared = as_rows(replace(self, x=np.zeros((height, 1))).block())
        zeros, s = _describe_zeros(shared), floats(as_numbers("s", self.s)).ravel()
        # Tasks of similar cost, counting each column's zeros as 100 entries.
        cost = starts + 100 * np.arange(width + 1)
        edges = np.searchsorted(cost, np.arange(0, cost[-1], CHUNK // 4))

        def run(span: tuple[int, int]) -> T:
            entries = slice(starts[span[0]], starts[span[1]])
            bounds = starts[span[0] : span[1] + 1].astype(np.int64) - entries.start
            rows, values = self.x.indices[entries].astype(np.int64), self.x.data[entries]
            with self._placing_errors(
                lambda at: (rows[at], span[0] + np.searchsorted(bounds, at, side="right") - 1)
            ):
                check_counts(values, self.policy)
                if not s.all():
                    check_exposed(values, part(s, rows))
            out = np.empty((3, 2 * values.size + bounds.size * zeros[-1].size))
            filled = np.empty_like(bounds)
            add_zeros(bounds, rows, floats(values), *zeros, filled, out)
            x, log_s, weight = out[:, : filled[-1]]
            return task(Rows(x, log_s, weight, edges=filled), height)

        edges = np.unique(np.append(np.arange(0, width, step) if step else edges, width))
        return self.workers.map(run, list(pairwise(edges.tolist())))


class Checked(Counts):
    """What `Counts.copied` returns. Its `s` holds the logs."""

    def block(self, out: Floats | None = None) -> Block:
        return self.x, self.s, self.weights

    def copied(self) -> Counts:
        return self

    def map_columns(self, task: Callable[[slice, Counts], T], dense: bool = True) -> list[T]:
        return [task(slice(0, self.x.shape[1]), self)]


def merge_runs(merge: Merge[T], bands: Sequence[list[T]]) -> list[T]:
    """Merge the results of several bands of rows, which split the columns alike."""
    return [merge(results) for results in zip(*bands, strict=True)]


def _describe_zeros(
    rows: Rows,
) -> tuple[Floats, Floats, Integers, Integers, Floats, Floats, Integers]:
    """Return what `add_zeros` needs to know about a column with no entries."""
    nodes, counted = rows.compressed(), rows.counted
    log_s, weight = (floats(np.broadcast_to(v, len(rows))) for v in (rows.log_s, rows.weight))
    used, node_cells = np.unique(nodes.log_s // CELL_WIDTH, return_inverse=True)
    cells = np.full(len(rows), -1)
    cells[counted] = np.searchsorted(used, log_s[counted] // CELL_WIDTH)
    sizes = np.bincount(cells[counted], minlength=used.size)
    return log_s, weight, cells, sizes, nodes.log_s, nodes.weight, node_cells


def _select(values: Any, rows: Any, columns: Any) -> Any:
    """Index a matrix in the way that its storage allows. An axis of one entry broadcasts."""
    height, width = values.shape
    rows, columns = rows if height > 1 else ALL, columns if width > 1 else ALL
    if isinstance(values, np.ndarray):
        sliced = isinstance(rows, slice) or isinstance(columns, slice)
        return values[(rows, columns) if sliced else np.ix_(rows, columns)]
    if getattr(values, "format", None) == "csc" or is_dask(values):
        values = values[:, columns]
        return values if rows is ALL else values[rows]
    if columns is ALL:
        return values[rows]
    places = np.arange(height)[rows]
    bands = [band if rows is ALL else places[band] for band in tile_spans(places.size, width)]
    return np.concatenate(
        [as_numbers("x", values[band][:, columns]) for band in bands or [slice(0)]]
    )
