"""The posterior of a level's effect, alone or in a row's prior mean, as a few Gaussians."""

from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Integers, floats
from vebpm_py._kernels.groups.pieces import SHARES, standard_pieces
from vebpm_py._kernels.groups.sums import CUMULANTS
from vebpm_py._solve.nodes import Nodes

_NORMAL = 0.01  # With less skew and kurtosis, one Gaussian has the quantiles to 0.005 sd.
_ALIKE = 0.2  # The most skew or kurtosis that parts may gain by merging.


def cumulants_at_nodes(
    nodes: Nodes, columns: Integers, levels: Integers, loads: Floats, modes: Floats
) -> Floats:
    """Return the cumulants of b + loads . theta, as 4 x columns x nodes x levels.

    `modes` are those of loads . theta. A level's effect moves against the coefficients.
    """
    described = nodes.levels[np.ix_(columns, np.arange(modes.shape[1]), levels)]
    cumulants, own = np.moveaxis(described[..., :CUMULANTS], -1, 0).copy(), nodes[columns]
    if not own.free.any():
        cumulants[0] += modes
        return cumulants
    slopes = floats(described[..., CUMULANTS:]).reshape(-1, *loads.shape)
    weight, mean, var = np.broadcast_arrays(*own.mixture(loads, modes, 1, slopes))
    used = weight.any(axis=(1, 2, 3))
    return cumulants + _pooled(weight[used], mean[used], var[used], 0.0, 0.0)


@np.errstate(invalid="ignore")
def _pooled(weight: Floats, mean: Floats, var: Floats, third: Any, fourth: Any) -> Floats:
    """Return the cumulants of a mixture along the first axis."""
    share = weight / np.maximum(weight.sum(axis=0), 1e-300)
    centre = np.where(share > 0, share * mean, 0).sum(axis=0)
    d = np.nan_to_num(mean - centre, posinf=0, neginf=0)  # A rate of 0 has no spread.
    square = d * d
    second = (share * (square + var)).sum(axis=0)
    fourth = fourth + 4 * d * third + 3 * var * var + square * (square + 6 * var)
    third = third + d * (square + 3 * var)
    return np.array(
        [centre, second, (share * third).sum(axis=0), (share * fourth).sum(axis=0) - 3 * second**2]
    )


def _shapes(cumulants: Floats) -> Floats:
    """Return the skew and the excess kurtosis."""
    var = np.where(cumulants[1] > 1e-60, cumulants[1], np.inf)
    return np.array([cumulants[2] / var / np.sqrt(var), cumulants[3] / var / var])


def as_gaussians(weight: Floats, cumulants: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the weights, means and variances of Gaussians that make up some mixtures.

    `weight` is parts x mixtures x entries, and `cumulants` has a first axis of 4 before those. The
    results are Gaussians x mixtures x entries. Parts that are alike merge.
    """
    if len(weight) > 1:
        whole, total = _pooled(weight, *cumulants), weight.sum(axis=0)
        from_mixing = whole.copy()
        from_mixing[2:] -= (weight * cumulants[2:]).sum(axis=1) / np.maximum(total, 1e-300)
        merges = abs(_shapes(from_mixing)).max(axis=0) < _ALIKE
        if merges.all():
            weight, cumulants = total[None], whole[:, None]
        else:
            weight = np.concatenate([[total * merges], weight * ~merges])
            cumulants = np.concatenate([whole[:, None], cumulants], axis=1)
    shapes = _shapes(cumulants) * (weight > 0)
    skewed, (mean, var) = abs(shapes).max(axis=0) > _NORMAL, cumulants[:2]
    if not skewed.any():
        return weight, mean, var
    centres, widths = np.empty((2, SHARES.size, weight.size))
    standard_pieces(shapes.reshape(2, -1), centres, widths)
    centres, widths = (own.reshape(-1, *weight.shape) for own in (centres, widths))
    shares, first = (own.reshape(-1, 1, 1, 1) for own in (SHARES, np.arange(SHARES.size) == 0))
    pieces = (
        weight * np.where(skewed, shares, first),
        mean + np.sqrt(var) * centres * skewed,
        var * np.where(skewed, widths, 1),
    )
    weight, mean, var = (own.reshape(-1, *own.shape[2:]) for own in pieces)
    return weight, mean, var
