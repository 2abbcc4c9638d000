"""The mergeable summary of a vector: compressed rows, and a sample of what does not compress."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from vebpm_py._common.workers import Workers
from vebpm_py._data.rows import NO_ROWS, Rows, concatenate
from vebpm_py._kernels.compress import LARGE_COUNT

T = TypeVar("T")

FEW_ROWS = 1 << 13
"""So many rows are swept as they are."""

_STRIDE = 7  # One Newton step then carries a sample's optimum to within tolerance of the next.
_MOST_KEPT = 1 << 22


class Source(Protocol):
    """A vector that can be read chunk by chunk, wherever it lives."""

    @property
    def size(self) -> int: ...

    @property
    def workers(self) -> Workers: ...

    def reduce(
        self,
        task: Callable[[Rows], T],
        merge: Callable[[Sequence[T]], T],
        only: Sequence[bool] | None = None,
    ) -> T:
        """Run the task on each chunk, or on those marked in `only`, and merge results in order."""


@dataclass(frozen=True, eq=False)
class Summary:
    """The objective is the sum over `packed`, `stubborn`, and the chunks marked as `loose`.

    Packed rows are compressed. Stubborn rows could not be, but are few enough to keep. A loose
    chunk has too many of those, and is read again in each sweep.
    """

    packed: Rows
    stubborn: Rows = NO_ROWS
    loose: tuple[bool, ...] = (False,)
    sample: Rows = NO_ROWS
    """Weighted rows that stand for the loose chunks."""
    loose_top: float = 0.0

    @property
    def has_rows(self) -> bool:
        return any(map(len, (self.packed, self.stubborn, self.sample)))

    @property
    def top(self) -> float:
        """The largest count."""
        kept = (rows.x.max() for rows in (self.packed, self.stubborn) if len(rows))
        return float(max([self.loose_top, *kept]))

    def ladder(self) -> list[list[Rows]]:
        """Return ever smaller stand-ins for the rows. With no loose chunk, the first is exact."""
        rungs, large = [], [self.stubborn, self.sample]
        while True:
            rungs.append([rows for rows in (self.packed, *large) if len(rows)])
            if sum(map(len, large)) <= FEW_ROWS:
                return rungs
            large = [rows.thinned(_STRIDE) for rows in large]


def summarise(source: Source) -> Summary:
    """Summarise a vector in one pass, in memory that is bounded however long it is."""
    share = 1.0 if source.size <= FEW_ROWS else min(1 / 4, _MOST_KEPT / source.size)
    stride = max(_STRIDE, source.size // _MOST_KEPT)
    return source.reduce(partial(_summarise_chunk, share, stride), _merge)


def _summarise_chunk(share: float, stride: int, rows: Rows) -> Summary:
    allowance = share * len(rows)
    if rows.design.size:
        if share == 1:
            return Summary(NO_ROWS, rows[rows.counted])
    elif rows.log_s.size == 1 or np.count_nonzero(rows.x >= LARGE_COUNT) <= allowance:
        summary = split(rows.compressed())
        if len(summary.stubborn) <= allowance:
            return summary
    sample, counted = rows.thinned(stride), rows.counted
    top = rows.x.max() if counted.all() else rows.x[counted].max(initial=0)
    return Summary(NO_ROWS, NO_ROWS, (True,), sample, top)


def split(compressed: Rows) -> Summary:
    """Return compressed rows as a summary."""
    stubborn = compressed.stubborn
    if not stubborn.any():
        return Summary(compressed)
    return Summary(compressed[~stubborn], compressed[stubborn])


def _merge(parts: Sequence[Summary]) -> Summary:
    if len(parts) == 1:
        return parts[0]
    return Summary(
        concatenate([part.packed for part in parts]).compressed(),
        concatenate([part.stubborn for part in parts]).compressed(),
        tuple(flag for part in parts for flag in part.loose),
        concatenate([part.sample for part in parts]),
        max(part.loose_top for part in parts),
    )
