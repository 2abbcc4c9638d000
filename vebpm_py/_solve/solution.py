"""Running the compiled ascent on compressed columns, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers
from vebpm_py._data.checks import MAX_VAR, check_count
from vebpm_py._data.rows import Rows
from vebpm_py._kernels.ascent import CONVERGED, MOST_STARTS, NO_COUNTS, fit_columns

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


def outset(rows: Rows, bounds: Integers) -> Floats:
    """Return each column's mean in the plain Poisson fit."""
    shift = rows.log_s.max() if len(rows) else 0
    counts = _by_column(np.add, rows.weight * rows.x, bounds)
    exposure = _by_column(np.add, rows.weight * np.exp(rows.log_s - shift), bounds)
    with np.errstate(divide="ignore"):
        return np.log(counts) - np.log(np.maximum(exposure, 5e-324)) - shift  # type: ignore[no-any-return]


def _by_column(operation: np.ufunc, values: Floats, bounds: Integers) -> Floats:
    """Reduce each column's values, with 0 for a column that has none."""
    out, filled = np.zeros(bounds.size - 1), bounds[1:] > bounds[:-1]
    out[filled] = operation.reduceat(values, bounds[:-1][filled])
    return out


def filled_start(start: Floats, otherwise: Floats, free: Booleans) -> Floats:
    """Complete a user's start with what is held, and where it gives nothing finite."""
    return np.where(free & np.isfinite(start), start, otherwise)


def climb_columns(
    rows: Rows,
    bounds: Integers,
    exact: bool,
    theta: Floats,
    free: Booleans,
    start: Floats | None,
    effort: Effort,
    scaling: Floats = NO_SCALING,
    top: float | None = None,
    only: Booleans | bool = True,
) -> tuple[Solution, Floats]:
    """Scan from theta for each column's global maximum; also return all summits, padded with NaN.

    `top` is the largest count, if the rows are a sample. Columns that `only` leaves out are
    passed over as if they were empty.
    """
    tops = _by_column(np.maximum, rows.x, bounds) if top is None else np.array([top])
    empty = (theta[:, 0] == -np.inf) | (bounds[1:] == bounds[:-1])
    found = blank(theta, effort.steps, np.where(only & ~empty, CONVERGED, NO_COUNTS))
    starts = np.full((len(theta), MOST_STARTS, free.size), np.nan)
    if start is not None:
        starts[:, 0] = filled_start(start, theta, free)
    fit_columns(
        (bounds, rows.x, rows.log_s, rows.weight, rows.design, scaling),
        exact,
        free,
        (resolution(tops), MAX_VAR, effort.tolerance()),
        starts,
        (theta, found.expansion, found.trace, found.status, found.n_iter),
    )
    return found, starts
