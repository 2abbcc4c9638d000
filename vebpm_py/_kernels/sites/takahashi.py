"""What sparse libraries lack: a factor's cost before it is made, and the inverse on its pattern."""

import numpy as np

from vebpm_py._kernels.jit import Indices, OutVector, Vector, at, kernel
from vebpm_py._kernels.lanes import WIDTH, first, load, spread, store, total, where


@kernel
def count_work(starts: Indices, rows: Indices, limit: int) -> int:
    """Count the multiplications that factoring a CSC pattern takes, until they pass the limit."""
    size, work = starts.size - 1, 0
    parent, seen, counts = np.full(size, -1), np.full(size, -1), np.zeros(size, np.int64)
    for k in range(size):
        seen[k] = k
        for p in range(starts[k], starts[k + 1]):
            i = rows[p]
            while i < k and seen[i] != k:  # Row k has an entry all the way up the elimination tree.
                seen[i], counts[i] = k, counts[i] + 1
                work += counts[i]
                if parent[i] < 0:
                    parent[i] = k
                i = parent[i]
        if work > limit:
            break
    return work


@kernel
def invert_on_pattern(
    starts: Indices, rows: Indices, lower: Vector, pivots: Vector, out: OutVector
) -> None:
    """Fill the inverse of (I + L) D (I + L)' where L has entries, and then its diagonal.

    From the last column back, Z[:, j] = -Z L[:, j] (Takahashi, Fagan and Chin, 1973). The entries
    of Z that this needs are all on the pattern.
    """
    diagonal, column, found = out[lower.size :], np.zeros(pivots.size), np.zeros(pivots.size)
    for j in range(pivots.size - 1, -1, -1):
        own = range(starts[j], starts[j + 1])
        for p in own:
            column[at(rows[p])], found[at(rows[p])] = lower[p], 0.0
        for p in own:
            k, factor = rows[p], lower[p]
            begin, end, dot = starts[k], starts[k + 1], diagonal[k] * factor
            if end - begin >= WIDTH // 2 and rows[end - 1] - rows[begin] == end - 1 - begin:
                sums = spread(0)  # An unbroken column, as in the dense corner of a factor.
                for q in range(begin, end, WIDTH):
                    i, entry = rows[q], where(first(end - q), load(out, q), 0.0)
                    sums += entry * load(column, i)
                    store(found, i, load(found, i) - entry * factor)
                dot += total(sums)
            else:
                for q in range(begin, end):
                    i, entry = at(rows[at(q)]), out[at(q)]
                    dot += entry * column[i]
                    found[i] -= entry * factor
            found[k] -= dot
        diagonal[j] = 1 / pivots[j]
        for p in own:
            out[p], column[at(rows[p])] = found[at(rows[p])], 0.0
            diagonal[j] -= lower[p] * out[p]
