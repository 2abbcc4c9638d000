"""Each row's total, the usual exposure of a cell."""

from typing import Any

import numpy as np
from scipy import sparse

from vebpm_py._common.arrays import Floats
from vebpm_py._data.checks import is_dask, is_sparse
from vebpm_py._data.counts import tile_spans


def row_totals(x: Any) -> Any:
    """Return each row's total in float64, lazily for Dask. Bad entries are left for the fit."""
    if is_dask(x):
        totals = x.map_blocks(_tile_totals, chunks=(x.chunks[0], 1), meta=np.empty((0, 0)))
        return totals.sum(axis=1)
    height, width = x.shape
    if getattr(x, "format", None) == "csc":
        spans = tile_spans(width, height)
        return sum(_tile_totals(x[:, span])[:, 0] for span in spans)
    bands = tile_spans(height, width)
    return np.concatenate([_tile_totals(x[band])[:, 0] for band in bands])


def _tile_totals(tile: Any) -> Floats:
    tile = (
        sparse.csr_array(tile, dtype=float, copy=True) if is_sparse(tile) else np.array(tile, float)
    )
    values = tile.data if is_sparse(tile) else tile
    values[~((values >= 0) & (values < np.inf))] = 1
    return np.asarray(tile.sum(axis=1)).reshape(-1, 1)
