"""The objective of the loop over sites, expanded in theta for the coordinate ascent.

The ascent gets the average information, corrected by the last few gradients as in BFGS. Standard
errors come from differences of the gradient.
"""

from collections import deque

import numpy as np

from vebpm_py._common.arrays import Floats
from vebpm_py._model.model import Model
from vebpm_py._solve.site_gradient import Point, idle_angles
from vebpm_py._solve.sites import Sites

_NODE_ERROR, _ROW_ERROR = 3e-3, 1e-2  # The most that the sites leave, in nats.
_ERROR_SHARE = 5e-3  # The sites' error, over the nats that the last step was worth.
_LOCAL, _PAIRS = 0.5, 4  # The longest step that corrects the information, and how many do.
_DIGITS = 10  # A difference's step, over the bound on its error, which is a loose one.


class SiteObjective:
    """One column's objective. It remembers its last few gradients.

    Not so `at_nodes`, where only coefficients move: their information is right as it is, and the
    values become weights, so the sites settle closely.
    """

    def __init__(self, model: Model, sites: Sites, at_nodes: bool) -> None:
        self._most_error = _NODE_ERROR if at_nodes else _ROW_ERROR * len(sites.rows)
        self.model, self.sites = model, sites
        self._last: tuple[Floats, Floats, Floats] | None = None
        self._pairs: deque[tuple[Floats, Floats]] = deque(maxlen=0 if at_nodes else _PAIRS)

    @np.errstate(all="ignore")
    def __call__(self, theta: Floats) -> Floats:
        """Return an expansion, with the sites settled as closely as the last step needs."""
        error = self._most_error
        if self._last is not None:
            step = np.nan_to_num(theta - self._last[0], posinf=0, neginf=0)
            error = min(error, float(_ERROR_SHARE * step @ self._last[2] @ step))
        point = Point(self.model, self.sites, theta, error)
        information, third = point.information()
        if np.isfinite(point.value):
            if self._last is not None:
                self._pairs.append((step, self._last[1] - point.gradient))
                if abs(step).max() > _LOCAL:
                    self._pairs.clear()
            for pair in self._pairs:
                information += _correction(information, *pair)
            self._last = theta.copy(), point.gradient, information.copy()
        information -= np.diag(np.where(point.bend > information.diagonal(), point.bend, 0))
        return _packed(point.value, point.gradient, information, third)


def _correction(information: Floats, step: Floats, change: Floats) -> Floats:
    """Return BFGS's update for one step, with Powell's damping to keep the information positive."""
    expected = information @ step
    curvature = expected @ step
    ratio = change @ step / curvature
    if not (curvature > 0 and ratio < 100):
        return np.zeros_like(information)
    if ratio < 0.2:
        change = expected + 0.8 / (1 - ratio) * (change - expected)
    return np.outer(change, change / (change @ step)) - np.outer(expected, expected / curvature)


@np.errstate(all="ignore")
def observed(model: Model, sites: Sites, theta: Floats) -> Floats:
    """Return an expansion whose Hessian is right for the variances inside their ranges."""
    point = Point(model, sites, theta, 0)
    information, third = point.information()
    inside = (theta > 0) & ~idle_angles(model, theta) & ~(model.angles & (theta == np.pi))
    moved = [j for j in model.free_variances if inside[j]]
    if moved and np.isfinite(point.value):
        # Along the axes of the uncertainty, where the errors of differences do not grow.
        curvatures, axes = np.linalg.eigh(information[np.ix_(moved, moved)])
        size = max(0.003, 50 * sites.least_error**0.5)  # In standard errors.
        steps = axes.T * np.minimum(size / np.sqrt(abs(curvatures)), 0.01)[:, None]
        steps *= np.where(steps[:, -1:] < 0, -1, 1)  # var is last, and must not fall below 0.
        thetas = np.tile(theta, (len(moved), 1))
        thetas[:, moved] += steps
        beside = [Point(model, sites, own, (size / _DIGITS) ** 2).gradient for own in thetas]
        rows = np.linalg.solve(steps, point.gradient - beside)
        rows[:, moved] = (rows[:, moved] + rows[:, moved].T) / 2
        information[moved], information[:, moved] = rows, rows.T
    return _packed(point.value, point.gradient, information, third)


def _packed(value: float, gradient: Floats, information: Floats, third: Floats) -> Floats:
    """Lay out an expansion; see `_kernels.sweep`."""
    out = np.zeros((gradient.size + 1, gradient.size + 3))
    out[:-1, 0], out[:-1, 1], out[:-1, 2:-1] = (
        -information.diagonal(),
        third,
        -np.triu(information, 1),
    )
    out[:, -1] = *gradient, value
    return out
