"""Clocks, the floor, and table rows."""

import math
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

from validation.markdown import print_row, print_table

SIZES = 100, 10**4, 10**7


def best(job: Callable[[], object], repeats: int = 7, budget: float = 10) -> float:
    """Return the least time of several runs, stopping early once the budget of seconds is spent."""
    least, deadline = math.inf, time.perf_counter() + budget
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        least = min(least, time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return least


def floor(n: int) -> float:
    """Return the time of NumPy's (x * s, x + s): reading two arrays and writing two new ones."""
    x, s = np.arange(n), np.linspace(1, 2, n)
    return best(lambda: (x * s, x + s), 15)


def peak_bytes(job: Callable[[], object]) -> int:
    """Return the most memory that NumPy, numba and Python held at once for the job."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def with_moments(fit: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], object]:
    """Return the job that is timed: the public call, then the posterior mean and variance."""

    def job() -> object:
        posterior = fit(*args, **options).posterior
        return posterior.mean, posterior.var

    return job


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def header(*names: str) -> None:
    print_table(names or ("Case", "Time", "Measured"))


def row(case: str, seconds: float | None, value: float, unit: str) -> None:
    shown = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    print_row(case, duration(seconds) if seconds else "", f"{shown} {unit}")


def in_floors(case: str, job: Callable[[], object], unit: float, repeats: int = 7) -> float:
    seconds = best(job, repeats, budget=30)
    row(case, seconds, seconds / unit, "floors")
    return seconds
