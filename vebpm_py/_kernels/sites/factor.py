"""A sparse precision matrix, factored again and again on one pattern by qdldl."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Integers
from vebpm_py._kernels.elementary import logarithm
from vebpm_py._kernels.sites.takahashi import count_work, invert_on_pattern

MAX_WORK = 10**10
"""The most multiplications in a factoring: a map of 500 x 500 areas, or a dense block of 3,900."""


class Factor:
    """N(0, M^-1), given that some sets of its entries each sum to 0.

    It is made from the pairs (i, j) at which M can have an entry; `places` says where each pair's
    value goes. They may repeat, and include the diagonal.
    """

    def __init__(self, size: int, pairs: Any, sums: Sequence[Integers] = ()) -> None:
        from scipy import sparse

        # Asking for the index too makes NumPy merge sorted runs, which these mostly are.
        keys = np.maximum(*pairs) * size + np.minimum(*pairs)
        keys, _, self.places = np.unique(keys, return_index=True, return_inverse=True)
        self.columns, self.rows = np.divmod(keys, size)
        starts = self.columns.searchsorted(np.arange(size + 1))
        self._upper = sparse.csc_matrix((np.ones(keys.size), self.rows, starts), (size, size))
        self.size, self._sums = size, sums
        self._solver: Any = None
        _refuse_large(self._upper)

    def prepare(self, values: Floats) -> None:
        """Factor M. That is enough for `solve`, if there are no sums."""
        import qdldl

        self._upper.data[:] = values
        if self._solver is not None:
            self._solver.update(self._upper, upper=True)
        else:
            self._solver = qdldl.Solver(self._upper, upper=True)
        self._whitened = np.empty((0, self.size))

    def update(self, values: Floats) -> float:
        """Factor M, and return its log determinant where the sums are 0; NaN if it has none."""
        self.prepare(values)
        self._lower, self._pivots, self._order = self._solver.factors()
        if not (self._pivots > 0).all():
            return np.nan
        logs = np.empty(self.size)
        logarithm(self._pivots, logs)
        log_det = float(logs.sum())
        if self._sums:
            # Conditioning on the sums takes a matrix of low rank from the covariance.
            moves = self.solve(
                np.array([np.bincount(own, None, self.size) for own in self._sums], float)
            )
            root = np.linalg.cholesky([moves[:, own].sum(axis=1) for own in self._sums])
            self._whitened = np.einsum("ab,bm->am", np.linalg.inv(root), moves)
            log_det += 2 * np.log(root.diagonal()).sum()
        return log_det

    def solve(self, vectors: Floats) -> Floats:
        """Return the covariance times each row."""
        found: Floats = np.array([self._solver.solve(own) for own in vectors]).reshape(
            vectors.shape
        )
        if len(self._whitened):
            found -= np.einsum(
                "va,am->vm", np.einsum("vm,am->va", vectors, self._whitened), self._whitened
            )
        return found

    def covariances(self) -> Floats:
        """Return the covariance at each entry of M."""
        if "_on_factor" not in vars(self):
            self._locate()
        every = np.empty(self._lower.nnz + self.size)
        invert_on_pattern(*self._pattern, self._lower.data, self._pivots, every)
        found: Floats = every[self._on_factor]
        for own in self._whitened:
            found -= own[self.rows] * own[self.columns]
        return found

    def draws(self, count: int, rng: np.random.Generator) -> Floats:
        """Return so many draws, one in each row."""
        noise = rng.standard_normal((self.size, count)) * np.sqrt(self._pivots)[:, None]
        of_precision = np.empty((count, self.size))
        of_precision[:, self._order] = (noise + self._lower @ noise).T
        return self.solve(of_precision)

    def _locate(self) -> None:
        """Find each entry of M in what `invert_on_pattern` fills."""
        self._pattern = starts, rows = (
            self._lower.indptr.astype(np.int64),
            self._lower.indices.astype(np.int64),
        )
        i, j = np.argsort(self._order)[[self.rows, self.columns]]
        keys = np.arange(self.size).repeat(np.diff(starts)) * self.size + rows
        below = keys.searchsorted(np.minimum(i, j) * self.size + np.maximum(i, j))
        self._on_factor = np.where(i == j, rows.size + i, below)


def _refuse_large(upper: Any) -> None:
    """Count the work in the given order, and then in one much like qdldl's."""
    from scipy import sparse
    from scipy.sparse.linalg import spilu

    def is_small(matrix: Any) -> bool:
        starts, rows = (own.astype(np.int64) for own in (matrix.indptr, matrix.indices))
        return count_work(starts, rows, MAX_WORK) <= MAX_WORK

    size = upper.shape[0]
    if size**3 <= 6 * MAX_WORK or is_small(upper):
        return
    whole = sparse.csc_matrix(upper + upper.T + size * sparse.identity(size))
    # With everything dropped, only SuperLU's ordering is computed.
    options: Any = {"drop_tol": 1, "fill_factor": 1, "diag_pivot_thresh": 0}
    order = np.argsort(spilu(whole, **options, options={"SymmetricMode": True}).perm_c)
    if not is_small(whole[order][:, order]):
        raise ValueError(
            f"the {size:,} levels of the effects are so linked that their factor would pass the "
            f"limit of {MAX_WORK:.0e} multiplications; merge rare levels, or drop a crossed effect"
        )
