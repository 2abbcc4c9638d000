"""A counting sort, which NumPy has only for keys of 16 bits."""

import numpy as np

from vebpm_py._kernels.jit import Indices, OutIndices, kernel


@kernel
def sort_stably(keys: Indices, count: int, order: OutIndices) -> None:
    """Fill the positions of whole keys from 0 to count - 1, in order of key."""
    starts = np.zeros(count + 1, np.int64)
    for key in keys:
        starts[key + 1] += 1
    for key in range(count):
        starts[key + 1] += starts[key]
    for i, key in enumerate(keys):
        order[starts[key]] = i
        starts[key] += 1
