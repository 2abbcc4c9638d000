"""One pass over weighted rows: the objective with its gradient and Hessian in the prior.

The parameters are theta = (mean, coefficients..., var). Their *expansion* is one symmetric
matrix: the value at [0, 0], the gradient in the rest of row 0, and the Hessian at [1:, 1:].
Expansions of separate rows add.
"""

import math
from typing import Any

import numpy as np

from vebpm_py._kernels.jit import (
    Cube,
    Matrix,
    OutMatrix,
    OutVector,
    Vector,
    compiled_as,
    helper,
    kernel,
)
from vebpm_py._kernels.lanes import (
    WIDTH,
    Lanes,
    first,
    load,
    polynomials,
    spread,
    store,
    total,
    where,
)
from vebpm_py._kernels.lookup import TERMS, any_nan, locate
from vebpm_py._kernels.q_step import Terms, elbo_terms
from vebpm_py._kernels.quadrature import heat_terms, shape_series
from vebpm_py._kernels.shape import peak

_BLOCK = 8 * WIDTH
# Below this variance the ELBO equals log p(x) to 1e-10, and its derivatives are the sharper.
_GAUSSIAN_VAR = 1e-8


NO_TERMS, NO_TABLE = np.empty((0, 0)), np.empty((0, 0, 0))

Swept = tuple[Vector, Vector, Vector, Matrix, Matrix, Matrix, bool, Cube, float]
"""x, log s, weight, design, scaling, ready terms, exact, table and its origin; see `_sweep`."""


@helper
def _row_terms(x: Lanes, eta: Lanes, var: float, exact: bool, table: Cube, origin: float) -> Terms:
    if not (exact and var > _GAUSSIAN_VAR):
        return elbo_terms(x, eta, spread(var))
    log_lam, gap, height = peak(x, eta, spread(var))
    log_mass = slope = second = third = fourth = spread(math.nan)
    if table.size:
        start, u = locate(table, origin, log_lam)
        log_mass, slope, second, third, fourth, _ = polynomials(table, start, u, 6, TERMS, 6)
    if any_nan(log_mass):
        log_mass, slope, second, third, fourth = shape_series(log_lam, spread(var))
    return heat_terms(height + log_mass, gap + slope, second, third, fourth)


@helper
def _dot(terms: OutMatrix, term: int, z: OutMatrix, j: int, k: int, size: int) -> float:
    partial = spread(0)
    for i in range(0, size, WIDTH):
        product = load(z, j * _BLOCK + i) * load(z, k * _BLOCK + i)
        partial += load(terms, term * _BLOCK + i) * product
    return total(partial)  # type: ignore[no-any-return]


def _sweep(rows: Swept, theta: OutVector, out: OutMatrix) -> None:
    """Fill the expansion at theta.

    Covariate j is (design[:, j] - scaling[0, j]) * scaling[1, j]. If `ready` has any columns,
    its six rows are the rows' terms and x is not used.
    `table` is of `shape_series`, and may be empty.
    """
    x, log_s, weight, design, scaling, ready, exact, table, origin = rows
    last = theta.size
    terms, z = np.empty((6, _BLOCK)), np.empty((last - 1, _BLOCK))
    for j in range(last + 1):
        for k in range(last + 1):
            out[j, k] = 0.0
    for begin in range(0, x.size, _BLOCK):
        size = min(_BLOCK, x.size - begin)
        for j in range(last - 1):
            for i in range(0, size, WIDTH):
                store(z, j * _BLOCK + i, spread(0.0 if j else 1.0))
            for i in range(size if j else 0):
                z[j, i] = (design[begin + i, j - 1] - scaling[0, j - 1]) * scaling[1, j - 1]
        for i in range(0, size, WIDTH):
            at = begin + i
            eta = load(log_s, at)
            row_weight = where(first(size - i), load(weight, at), 0.0)
            counted = (abs(row_weight) > 0.0) & (eta > -math.inf)
            for j in range(last - 1):
                eta += theta[j] * load(z, j * _BLOCK + i)
            if ready.size:
                for k in range(6):
                    term = row_weight * load(ready, k * x.size + at)
                    store(terms, k * _BLOCK + i, where(counted, term, 0.0))
            else:
                row = _row_terms(load(x, at), eta, theta[last - 1], exact, table, origin)
                for k in range(6):
                    store(terms, k * _BLOCK + i, where(counted, row_weight * row[k], 0.0))
        out[0, 0] += _dot(terms, 0, z, 0, 0, size)
        out[0, last] += _dot(terms, 2, z, 0, 0, size)
        out[last, last] += _dot(terms, 5, z, 0, 0, size)
        for j in range(last - 1):
            out[0, j + 1] += _dot(terms, 1, z, j, 0, size)
            out[j + 1, last] += _dot(terms, 4, z, j, 0, size)
            for k in range(j, last - 1):
                out[j + 1, k + 1] += _dot(terms, 3, z, j, k, size)
    for j in range(last + 1):
        for k in range(j):
            out[j, k] = out[k, j]


def evaluate(objective: Any, theta: OutVector, out: OutMatrix) -> None:
    """Fill the expansion. The objective is a function, or in a kernel the `Swept` rows."""
    objective(theta, out)


compiled_as(evaluate, _sweep)


@kernel
def sweep(rows: Swept, theta: OutVector, out: OutMatrix) -> None:
    """Fill the expansion, from Python."""
    evaluate(rows, theta, out)


@kernel
def row_terms(
    x: Vector, eta: Vector, var: float, table: Cube, origin: float, out: OutMatrix
) -> None:
    """Fill the six rows of `out` with the terms of log p(x)."""
    for i in range(0, out.shape[1], WIDTH):
        row = _row_terms(load(x, i), load(eta, i), var, True, table, origin)
        for k in range(6):
            store(out[k], i, row[k])
