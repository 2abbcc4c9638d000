"""Pairing a Gaussian q with an exact posterior p."""

import numpy as np

from vebpm_py._common.arrays import Column, Floats
from vebpm_py._kernels.shape import POINT_MASS, best_gaussian
from vebpm_py._model.rowwise import apply
from vebpm_py._posterior.averaged import AveragedPosterior
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.blocks import MatrixPosterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.gaussian import GaussianPosterior, VariationalPosterior


def in_memory(q: Posterior, p: Posterior) -> tuple[Posterior, Posterior]:
    """Return q, and p under the fitted prior, if they have one shape."""
    q, p = (side[:, :] if isinstance(side, MatrixPosterior) else side for side in (q, p))
    if isinstance(q, Posterior) and isinstance(p, Posterior) and q.shape != p.shape:
        raise ValueError(f"q and p must have the same shape, but have {q.shape} and {p.shape}")
    return q, p._plug_in if isinstance(p, AveragedPosterior) else p


def paired(q: Posterior, p: Posterior) -> tuple[GaussianPosterior, ExactPosterior]:
    """Check that q and p can be compared row by row."""
    q, p = in_memory(q, p)
    if not isinstance(q, GaussianPosterior) or not isinstance(p, ExactPosterior):
        raise TypeError(
            "q must be a GaussianPosterior and p an ExactPosterior, both in memory; "
            f"got {type(q).__name__} and {type(p).__name__}"
        )
    return q, p


def is_best_for(q: GaussianPosterior, p: ExactPosterior) -> bool:
    """Return whether q is the best Gaussian for p, and so is fixed by p's shape."""
    if not isinstance(q, VariationalPosterior):
        return False
    return all(map(_equal, q.observations.arrays, p.observations.arrays))


def _equal(a: Column, b: Column) -> bool:
    return a is b or np.array_equal(a[...], b[...])


def best_offset(log_lam: Floats, var: Floats) -> list[Floats]:
    """Return m - mode and v of the best Gaussian."""
    return apply(best_gaussian, log_lam, var, outputs=2)


def point_masses(var: Floats, offset: Floats, v: Floats) -> tuple[Floats, Floats]:
    """Return where q or p is a point mass, and where both are the same one."""
    either = (var <= POINT_MASS) | (v <= POINT_MASS) | np.isinf(offset)
    same = (var <= POINT_MASS) & (v <= POINT_MASS) & (abs(offset) < 1e-40)
    return either, same  # type: ignore[return-value]
