"""Running the compiled ascent on compressed columns, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from vebpm_py.arrays import Booleans, Floats, Integers
from vebpm_py.data.checks import MAX_VAR, check_count
from vebpm_py.data.rows import Rows
from vebpm_py.kernels.ascent import MOST_STARTS, NO_COUNTS, fit_columns

NO_SCALING = np.empty((2, 0))


@dataclass(frozen=True)
class Effort:
    """When to stop. A `tol` of None leaves the choice to the solver."""

    tol: float | None = None
    max_iter: int = 200

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        if self.tol is not None and not 0 < self.tol < np.inf:
            raise ValueError(f"tol must be a positive number, got {self.tol!r}")

    @property
    def steps(self) -> int:
        return min(self.max_iter, 1000)  # Newton's method never needs more; traces are stored.

    def tolerance(self, costly: bool = False) -> float:
        """The last step leaves an error of its square, so a costly sweep is worth saving."""
        return float(self.tol or (1e-5 if costly else 1e-7))


@dataclass(frozen=True, eq=False)
class Solution:
    """An optimum for each column. `kernels.sweep` defines theta and its expansion."""

    theta: Floats
    expansion: Floats
    trace: Floats
    status: Integers
    n_iter: Integers
    basis: Floats
    """Maps a move in the scaled parameters, to which the expansion refers, to a move in theta."""

    @property
    def value(self) -> Floats:
        return self.expansion[:, 0, 0]

    def __getitem__(self, columns: Any) -> "Solution":
        return Solution(*(getattr(self, field.name)[columns] for field in fields(self)))


def blank(theta: Floats, steps: int, status: Integers | int, value: float = 0) -> Solution:
    """Return a solution that has not moved from theta."""
    count, size = theta.shape
    trace = np.full((count, steps + 1), np.nan)
    expansion = np.zeros((count, size + 1, size + 1))
    trace[:, 0] = expansion[:, 0, 0] = value
    status, n_iter = np.full(count, status, np.int64), np.zeros(count, np.int64)
    return Solution(theta, expansion, trace, status, n_iter, np.eye(size)[None].repeat(count, 0))


def join(parts: Sequence[Solution]) -> Solution:
    """Put the solutions of several groups of columns together."""
    longest = max(part.n_iter.max() for part in parts) + 1
    traces = np.full((sum(len(part.theta) for part in parts), longest), np.nan)
    at = 0
    for part in parts:
        kept = part.trace[:, :longest]
        traces[at : at + len(kept), : kept.shape[1]] = kept
        at += len(kept)
    theta, expansion, status, n_iter, basis = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("theta", "expansion", "status", "n_iter", "basis")
    )
    return Solution(theta, expansion, traces, status, n_iter, basis)


def resolution(top: Any) -> Any:
    """Return the least variance that counts up to `top` could show."""
    return 1 / (1 + top)


def outset(rows: Rows, bounds: Integers, held: Floats) -> tuple[Floats, Floats]:
    """Return each column's largest count, and theta at the plain Poisson fit or as held."""
    theta, top = np.zeros((bounds.size - 1, held.shape[1])), np.zeros(bounds.size - 1)
    filled = bounds[1:] > bounds[:-1]
    theta[:, 0] = -np.inf
    if len(rows):
        firsts, shift = bounds[:-1][filled], rows.log_s.max()
        top[filled] = np.maximum.reduceat(rows.x, firsts)
        counts = np.add.reduceat(rows.weight * rows.x, firsts)
        exposure = np.add.reduceat(rows.weight * np.exp(rows.log_s - shift), firsts)
        with np.errstate(divide="ignore"):
            theta[filled, 0] = np.log(counts / np.maximum(exposure, 1e-300)) - shift
    return top, np.where(np.isnan(held), theta, held)


def climb_columns(
    rows: Rows,
    bounds: Integers,
    exact: bool,
    held: Floats,
    start: Floats | None,
    effort: Effort,
    scaling: Floats = NO_SCALING,
    least_top: float = 0,
    only: Booleans | bool = True,
) -> tuple[Solution, Floats]:
    """Find each column's global maximum; also return the other summits, padded with NaN.

    `held` has NaN for the parameters to estimate, alike in every column. Columns that
    `only` leaves out are passed over as if they were empty.
    """
    free = np.isnan(held[0])
    top, theta = outset(rows, bounds, held)
    empty = (top == 0) & ((theta[:, 0] == -np.inf) | (bounds[1:] == bounds[:-1]))
    found = blank(theta, effort.steps, np.where(only & ~empty, 0, NO_COUNTS))
    starts = np.full((len(theta), MOST_STARTS, free.size), np.nan)
    if start is not None:
        starts[:, 0] = np.where(free & np.isfinite(start), start, theta)
    data = bounds, rows.x, rows.log_s, rows.weight, rows.design, scaling
    rules = resolution(np.maximum(top, least_top)), MAX_VAR, effort.tolerance()
    outputs = theta, found.expansion, found.trace, found.status, found.n_iter
    arguments: tuple[Any, ...] = *data, exact, free, *rules, starts, *outputs
    fit_columns(*arguments)
    return found, starts
