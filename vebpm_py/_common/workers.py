"""Running chunks of work on threads, with a progress bar."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CHUNK = 1 << 18
"""Rows in a task. It does not depend on the number of threads, so neither do results."""
PATIENCE = 2.0
"""Seconds before work counts as long."""


def chunks(size: int, step: int = CHUNK) -> list[slice]:
    """Split range(size) into slices."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


@dataclass(frozen=True)
class Workers:
    """How many threads to use (None: every core), and whether to show progress (None: if seen)."""

    threads: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and not (
            isinstance(self.threads, Integral) and self.threads > 0
        ):
            raise ValueError(f"threads must be a positive whole number, got {self.threads!r}")

    @property
    def shows_progress(self) -> bool:
        if self.progress is not None:
            return self.progress
        return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())

    def map(self, task: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return the task's results in order. The earliest failure is the one raised."""
        if len(items) == 1 and not self.progress:
            return [task(items[0])]
        threads = min(self.threads or _cores(), len(items))
        if threads <= 1:
            return self._collect(map(task, items), len(items))
        # A pool that outlived the call would hang in a forked child.
        pool = ThreadPoolExecutor(threads)
        try:
            return self._collect(pool.map(task, items), len(items))
        finally:
            pool.shutdown(cancel_futures=True)

    def _collect(self, results: Iterable[R], count: int) -> list[R]:
        if not self.shows_progress:
            return list(results)
        done: list[R] = []
        due, line = time.monotonic() + (0 if self.progress else PATIENCE), ""
        try:
            for result in results:
                done.append(result)
                if time.monotonic() >= due:
                    line = f"vebpm [{'#' * (30 * len(done) // count):<30}] {len(done) / count:4.0%}"
                    print(f"\r{line}", end="", file=sys.stderr, flush=True)
                    due = time.monotonic() + 0.2
        finally:
            if line:
                print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
        return done


SERIAL = Workers(1, False)
"""For work that is itself one of many tasks."""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
