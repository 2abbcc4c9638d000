"""Choosing the reader for whatever was passed as x."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from vebpm_py._common.arrays import Numbers
from vebpm_py._common.workers import Workers
from vebpm_py._data.checks import Policy, as_numbers, is_dask, is_instance, is_sparse, per_row
from vebpm_py._data.vector import Counts, mapped, snapshot

if TYPE_CHECKING:
    from vebpm_py._data.cluster import DaskCounts
    from vebpm_py._data.matrix import CountMatrix

VectorSource: TypeAlias = "Counts | DaskCounts"

MAX_SIDE = 2**31 - 1
"""The most rows or columns of a matrix that is not in Dask."""


def as_counts(x: Numbers) -> Any:
    """Return a non-empty vector or matrix, without reading one that is sparse or not in memory."""
    if is_instance(x, "anndata", "AnnData"):
        raise TypeError("x is an AnnData; use vebpm_py.anndata.fit, or pass its .X")
    if is_instance(x, "dask.dataframe", "Series") or is_instance(x, "dask.dataframe", "DataFrame"):
        x = x.to_dask_array(lengths=True)
    if is_dask(x) and np.isnan(x.size):
        raise ValueError("x has chunks of unknown size; call x.compute_chunk_sizes() first")
    if not (is_sparse(x) or is_dask(x) or is_on_disk(x)):
        x = as_numbers("x", x)
    elif len(x.shape) == 1 and not (is_dask(x) or isinstance(x, np.memmap)):
        x = as_numbers("x", x.toarray() if is_sparse(x) else x[:])
    if len(x.shape) not in (1, 2):
        raise ValueError(f"x must be a vector or a matrix, but has {len(x.shape)} dimensions")
    if 0 in x.shape:
        raise ValueError(f"x is empty: its shape is {x.shape}")
    return x


def is_on_disk(x: object) -> bool:
    """Return whether x is a memory map, or a dataset of HDF5, Zarr or a backed AnnData."""
    if isinstance(x, np.ndarray):
        # A copy of a memory map keeps the class, but has no file.
        return isinstance(x, np.memmap) and x.filename is not None
    return type(x).__module__.split(".")[0] in ("h5py", "zarr", "anndata") and not is_sparse(x)


def _beside(x: Any, s: Numbers, weights: Numbers) -> list[Any]:
    vectors = [per_row("s", s, x.shape[0]), per_row("weights", weights, x.shape[0])]
    if not is_dask(x):
        return [np.asarray(vector) for vector in vectors]
    from vebpm_py._data.cluster import chunked_like

    return [chunked_like(x, vector) for vector in vectors]


def read_vector(
    x: Any, s: Numbers, weights: Numbers, policy: Policy, workers: Workers, copy: bool = False
) -> VectorSource:
    """Return the source for a vector. With `copy`, a memory map is read into memory."""
    s, weights = _beside(x, s, weights)
    if is_dask(x):
        from vebpm_py._data.cluster import DaskCounts

        return DaskCounts(x, s, weights, policy, workers)
    reader = mapped if is_on_disk(x) and not copy else snapshot
    return reader(as_numbers("x", x), s, weights, policy, workers)


def read_matrix(
    x: Any, s: Numbers, weights: Numbers, policy: Policy, workers: Workers
) -> "CountMatrix":
    """Return the source for a matrix."""
    from vebpm_py._data.matrix import CountMatrix, as_csc

    if max(x.shape) > MAX_SIDE and not is_dask(x):
        raise ValueError(f"x has shape {x.shape}; without Dask the limit is {MAX_SIDE} a side")
    s, weights = (vector.copy() for vector in _beside(x, s, weights))
    return CountMatrix(x if is_dask(x) or is_on_disk(x) else as_csc(x), s, weights, policy, workers)
