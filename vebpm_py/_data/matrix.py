"""A matrix of counts, dense or sparse, reduced to compressed rows column by column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from vebpm_py._common.arrays import Booleans, Floats, Integers, floats, part
from vebpm_py._common.workers import CHUNK, SERIAL, Workers, chunks
from vebpm_py._data.checks import (
    Policy,
    as_numbers,
    check_counts,
    check_exposed,
    is_dask,
    is_sparse,
)
from vebpm_py._data.rows import Rows, clean_rows, compress, concatenate
from vebpm_py._kernels.compress import CELL_WIDTH, add_zeros

_MOST_STUBBORN = 1 << 16
_TILE_ENTRIES = 1 << 24


@dataclass(frozen=True, eq=False)
class Columns:
    """Compressed rows of neighbouring columns. Those marked `loose` do not compress."""

    rows: Rows
    bounds: Integers
    loose: Booleans

    def __len__(self) -> int:
        return self.loose.size

    @property
    def owner(self) -> Integers:
        """The column of each row."""
        return np.repeat(np.arange(len(self)), np.diff(self.bounds))


def merge_bands(bands: Sequence[Columns]) -> Columns:
    """Merge summaries of the same columns over different observations."""
    owner = np.concatenate([band.owner for band in bands])
    rows = concatenate([band.rows for band in bands])[np.argsort(owner, kind="stable")]
    bounds = np.sum([band.bounds for band in bands], axis=0)
    return Columns(*compress(rows, bounds), np.any([band.loose for band in bands], axis=0))


def merge_grids(grids: Sequence[list[Columns]]) -> list[Columns]:
    """Merge lists of summaries that split the columns alike."""
    return [merge_bands(bands) for bands in zip(*grids, strict=True)]


@dataclass(frozen=True, eq=False)
class Band:
    """The exposures and weights of some observations, which all columns share."""

    s: Floats
    rows: Rows
    start: int
    policy: Policy
    total_rows: int

    @cached_property
    def _zeros(self) -> tuple[Floats, Floats, Integers, Integers, Floats, Floats, Integers]:
        """Return what `add_zeros` needs to know about a column with no entries."""
        rows, nodes = concatenate([self.rows]), self.rows.compressed()
        used, node_cells = np.unique(nodes.log_s // CELL_WIDTH, return_inverse=True)
        counted = rows.counted
        cells = np.full(len(rows), -1)
        cells[counted] = np.searchsorted(used, rows.log_s[counted] // CELL_WIDTH)
        sizes = np.bincount(cells[counted], minlength=used.size)
        return rows.log_s, rows.weight, cells, sizes, nodes.log_s, nodes.weight, node_cells

    def summarise(
        self, tile: Any, first_column: int, edges: Sequence[int], workers: Workers
    ) -> list[Columns]:
        """Check a CSC tile without duplicates, and summarise the columns between the edges."""
        return workers.map(
            lambda span: self._columns(tile, first_column, *span), list(pairwise(edges))
        )

    def _columns(self, tile: Any, first_column: int, begin: int, end: int) -> Columns:
        entries = slice(tile.indptr[begin], tile.indptr[end])
        starts = tile.indptr[begin : end + 1].astype(np.int64) - entries.start
        observations, values = tile.indices[entries].astype(np.int64), tile.data[entries]

        def locate(at: int) -> tuple[int, int]:
            column = first_column + begin + int(np.searchsorted(starts, at, side="right")) - 1
            return self.start + int(observations[at]), column

        check_counts(values, self.policy, locate)
        if not self.s.all():
            check_exposed(values, part(self.s, observations), lambda at: locate(at)[:1])
        out = np.empty((3, 2 * values.size + (end - begin) * self._zeros[-1].size))
        bounds = np.empty_like(starts)
        add_zeros(starts, observations, floats(values), *self._zeros, bounds, out)
        rows, bounds = compress(Rows(*out[:, : bounds[-1]]), bounds)
        columns = Columns(rows, bounds, np.zeros(end - begin, bool))
        allowance = _MOST_STUBBORN * len(self.rows) / self.total_rows
        if np.diff(bounds).max() <= allowance:
            return columns
        loose = np.bincount(columns.owner[rows.stubborn], minlength=len(columns)) > allowance
        bounds = np.append(0, np.cumsum(np.diff(bounds) * ~loose))
        return Columns(rows[~loose[columns.owner]], bounds, loose)


def read_band(
    s: Any, weights: Any, length: int, start: int, policy: Policy, total_rows: int
) -> Band:
    """Check the exposures and weights of `length` observations."""
    s, weights = floats(as_numbers("s", s)), floats(as_numbers("weights", weights))
    return Band(
        s, clean_rows(np.zeros(length), s, weights, policy, start), start, policy, total_rows
    )


def as_csc(tile: Any) -> Any:
    """Return a CSC copy with no duplicate entries."""
    if is_sparse(tile):
        as_numbers("x", np.empty(0, tile.dtype))
        copy = sparse.csc_array(tile.tocsc(copy=True))
        copy.sum_duplicates()
        return copy
    values = as_numbers("x", tile)
    # SciPy stores neither half precision nor foreign byte order.
    native = np.promote_types(values.dtype, np.float32 if values.dtype.kind == "f" else bool)
    present = np.ascontiguousarray(values.T != 0)
    starts = np.append(0, np.cumsum(np.count_nonzero(present, axis=1)))
    observations = np.broadcast_to(np.arange(len(values), dtype=np.int32), present.shape)[present]
    starts = starts.astype(np.int32) if starts[-1] < 2**31 else starts
    return sparse.csc_array((values.T[present].astype(native), observations, starts), values.shape)


def dense(tile: Any) -> NDArray[Any]:
    return as_numbers("x", tile.toarray() if is_sparse(tile) else tile)


@dataclass(frozen=True, eq=False)
class CountMatrix:
    """Observations in rows. `x` is a CSC copy, or is left on disk or in Dask."""

    x: Any
    s: Any
    weights: Any
    policy: Policy
    workers: Workers

    @property
    def in_memory(self) -> bool:
        return is_sparse(self.x)

    def summarise(self) -> list[Columns]:
        """Check every entry and summarise every column, in one pass."""
        if is_dask(self.x):
            return self._summarise_on_cluster()
        height, width = self.x.shape
        if self.in_memory:
            return self._summarise_tile(self.x, slice(0, height), 0, _even_work(self.x.indptr))
        if getattr(self.x, "format", None) == "csc":
            spans = tile_spans(width, height)
            tiles = ((span.start, as_csc(self.x[:, span])) for span in spans)
            return [
                columns
                for first, tile in tiles
                for columns in self._summarise_tile(
                    tile, slice(0, height), first, _even_work(tile.indptr)
                )
            ]
        grids: list[list[Columns]] = []

        def add(band: slice) -> None:
            tile = as_csc(self.x[band])
            grids.append(self._summarise_tile(tile, band, 0, _even_edges(width), quiet=True))
            if len(grids) == 4:
                grids[:] = [merge_grids(grids)]

        Workers(1, self.workers.progress).map(add, tile_spans(height, width))
        return merge_grids(grids)

    def _summarise_tile(
        self, tile: Any, band: slice, first: int, edges: Sequence[int], quiet: bool = False
    ) -> list[Columns]:
        s, weights = part(self.s, band), part(self.weights, band)
        shared = read_band(s, weights, tile.shape[0], band.start, self.policy, self.x.shape[0])
        return shared.summarise(
            tile, first, edges, Workers(self.workers.threads, False) if quiet else self.workers
        )

    def _summarise_on_cluster(self) -> list[Columns]:
        import dask

        from vebpm_py._data import cluster

        firsts = np.cumsum((0, *self.x.chunks[1]))
        stacks: list[list[Any]] = [[] for _ in self.x.chunks[1]]
        for start, length, tiles, s, weights in cluster.row_blocks(self.x, self.s, self.weights):
            band = dask.delayed(read_band)(s, weights, length, start, self.policy, self.x.shape[0])
            for stack, tile, first in zip(stacks, tiles, firsts, strict=False):
                stack.append(dask.delayed(_summarise_block)(band, tile, int(first)))
        merged = dask.delayed(list)([cluster.merged(stack, merge_grids) for stack in stacks])
        return [columns for grid in cluster.compute(merged, self.workers) for columns in grid]

    def column(self, j: int) -> Any:
        """Return one column as a dense vector, lazily for Dask."""
        one = replace(self, x=self.x[:, j : j + 1])
        return (one.lazy_dense() if is_dask(one.x) else dense(one.x))[:, 0]

    def lazy_dense(self) -> Any:
        """Return a Dask matrix with dense chunks."""
        return self.x.map_blocks(dense, meta=np.empty((0, 0), self.x.dtype))

    def entries(self, rows: Integers, columns: Integers) -> NDArray[Any]:
        """Return the dense block at sorted, distinct rows and columns."""
        if getattr(self.x, "format", None) == "csc":
            return dense(self.x[:, columns][rows])
        bands = tile_spans(rows.size, self.x.shape[1])
        blocks = [dense(self.x[rows[band]][:, columns]) for band in bands]
        return np.concatenate(blocks) if blocks else np.empty((0, columns.size))


def _summarise_block(band: Band, tile: Any, first_column: int) -> list[Columns]:
    return band.summarise(as_csc(tile), first_column, _even_edges(tile.shape[1]), SERIAL)


def tile_spans(length: int, across: int) -> list[slice]:
    """Split one axis so that each tile, with all of the other axis, fits in memory."""
    return chunks(length, max(1, _TILE_ENTRIES // across))


def _even_edges(width: int) -> list[int]:
    return [*range(0, width, 512), width]


def _even_work(starts: NDArray[Any]) -> list[int]:
    """Split columns into tasks of similar cost, counting each column's zeros as 100 entries."""
    cost = starts + 100 * np.arange(starts.size)
    edges = np.searchsorted(cost, np.arange(0, cost[-1], CHUNK // 4))
    return np.unique(np.append(edges, starts.size - 1)).tolist()  # type: ignore[no-any-return]
