"""What one pass keeps of a run of columns: their compressed rows, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vebpm_py._common.arrays import Booleans
from vebpm_py._data.counts import Counts
from vebpm_py._data.rows import Rows, stack
from vebpm_py._kernels.compress import LARGE_COUNT

STRIDE = 8  # One Newton step then carries a sample's optimum to within tolerance of the next.

_ALWAYS_KEPT, _MOST_KEPT = 1 << 16, 1 << 22


@dataclass(frozen=True, eq=False)
class Summary:
    """A column that is `sampled` has too many rows that do not compress, and is read again."""

    rows: Rows
    sampled: Booleans


def summarise(counts: Counts) -> list[Summary]:
    """Check every entry, and summarise the columns in runs."""
    height, width = counts.x.shape
    share = max(_ALWAYS_KEPT, min(height / 4, _MOST_KEPT / width)) / height
    return counts.reduce(partial(_summarise_tile, share), _merge)


def _summarise_tile(share: float, rows: Rows, height: int) -> Summary:
    allowed, sampled = share * height, np.zeros(rows.bounds.size - 1, bool)
    if share >= 1:
        return Summary(rows.compressed(), sampled)
    if sampled.size == 1 < rows.log_s.size and np.count_nonzero(rows.x >= LARGE_COUNT) > allowed:
        sampled[0] = True  # Compressing first would only copy them.
    elif len(rows := rows.compressed()) > allowed:
        sampled = rows.uncompressed() > allowed
    if sampled.any():
        rows = rows.thinned(np.where(sampled, max(STRIDE, 1 / share), 1))
    return Summary(rows, sampled)


def _merge(bands: Sequence[Summary]) -> Summary:
    if len(bands) == 1:
        return bands[0]
    sampled = np.any([band.sampled for band in bands], axis=0)
    rows = stack([band.rows for band in bands])
    return Summary(rows.compressed_sample() if sampled.any() else rows.compressed(), sampled)
