"""Mixture weights: maximise sum_i w_i log (L pi)_i over the simplex, to a certified gap."""

from dataclasses import dataclass

import numpy as np

from vebpm_py._common.arrays import Floats


@dataclass(frozen=True, eq=False)
class Weights:
    """No weights reach an objective higher than ``trace[-1] + gap``."""

    values: Floats
    gap: float
    trace: list[float]
    pull: Floats
    """Each row's share of the total weight, over its fitted likelihood."""


def best_weights(
    likelihood: Floats, weight: Floats, tol: float, max_iter: int, target: float = np.nan
) -> Weights:
    """Take Newton steps, each a non-negative least-squares problem, until the KKT gap is small.

    `likelihood` is components x rows, and `tol` is a gap per unit of weight. The sum constraint
    is replaced by subtracting sum(pi), which has the same optimum. With a `target`, stop as soon
    as the objective has reached it, or is certain not to.
    """
    from scipy.linalg import solve_triangular
    from scipy.optimize import nnls

    total = weight.sum()
    share, pi, trace = weight / total, np.full(len(likelihood), 1 / len(likelihood)), []
    while True:
        fitted = pi @ likelihood
        pull = share / fitted
        gradient = likelihood @ pull
        trace.append(float(weight @ np.log(fitted)))
        gap = max(np.log(gradient.max()), 0.0)  # By Jensen's inequality.
        settled = trace[-1] >= target or trace[-1] + total * gap < target
        if settled or gap <= tol or len(trace) > max_iter:
            return Weights(pi, float(total * gap), trace, pull)
        active = np.flatnonzero((pi > 0) | (gradient > 1))
        scaled = likelihood[active]
        scaled *= np.sqrt(share) / fitted
        hessian = scaled @ scaled.T
        unit = np.sqrt(np.maximum(hessian.diagonal(), 1e-12))
        # Neighbouring components are nearly collinear; the ridge only damps the step.
        factor = np.linalg.cholesky(hessian / np.outer(unit, unit) + 1e-11 * np.eye(active.size))
        push = solve_triangular(factor, (gradient[active] - 1) / unit, lower=True)
        step = np.zeros(pi.size)
        step[active] = (
            nnls(factor.T, factor.T @ (pi[active] * unit) + push, maxiter=50 * active.size)[0]
            / unit
        )
        step -= pi
        change = step @ likelihood / fitted
        # A row whose likelihood collapses takes many steps to win back.
        length = min(1.0, 0.9 / max(-change.min(), 1e-300))
        while length > 1e-9 and share @ np.log1p(length * change) < length * step.sum() - 1e-16:
            length /= 2
        pi = pi + length * step
        pi /= pi.sum()
