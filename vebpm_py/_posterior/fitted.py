"""The posterior of the data that a model was fitted to, wherever that data lives."""

from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Column, Derived, Floats
from vebpm_py._data.checks import as_numbers, clean, is_dask
from vebpm_py._data.counts import Checked, Counts
from vebpm_py._data.gate import Data
from vebpm_py._model.likelihoods import EXACT, VARIATIONAL
from vebpm_py._model.model import Model
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.blocks import DaskPosterior, Kind, MatrixPosterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.gaussian import VariationalPosterior
from vebpm_py._posterior.observations import Observations
from vebpm_py._posterior.ranged import RangePosterior

KINDS: dict[Any, Kind] = {EXACT.method: ExactPosterior, VARIATIONAL.method: VariationalPosterior}


def posterior_of(data: Data, model: Model, theta: Floats) -> Posterior:
    """Return the posterior of every entry under its column's theta."""
    kind, counts = KINDS[model.likelihood.method], data.counts
    if is_dask(counts.x):
        posterior = _on_cluster(kind, counts, model, theta)
        return posterior if len(data.shape) == 2 else posterior[:, 0]
    if len(data.shape) == 2:
        return MatrixPosterior(kind, counts, model, theta)
    observations = observations_of(counts, model, theta)
    if data.ranges and data.ranges.upper is not None:
        return RangePosterior(observations, data.ranges.upper)
    return kind(observations)


def observations_of(counts: Counts, model: Model, theta: Floats) -> Observations:
    """Return the rows of one column. What can be computed as it is needed is not stored."""
    size = counts.x.shape[0]
    x: Column = counts.x[:, 0]
    log_s: Column = counts.s[:, 0]
    if not isinstance(counts, Checked):
        x, log_s = (Derived(size, partial(_read, counts, which)) for which in range(2))
    mean = Derived(size, partial(_means, model, theta)) if model.design else theta[0, -2, ...]
    return Observations(x, log_s, mean, theta[0, -1, ...], counts.workers)


def _read(counts: Counts, which: int, key: Any) -> Floats:
    x, s, weights = (v[:, 0][key] for v in np.broadcast_arrays(counts.x, counts.s, counts.weights))
    return clean(x, s, weights, counts.policy)[which]


def _means(model: Model, theta: Floats, key: Any) -> Floats:
    if isinstance(key, slice):
        return model.prior_means(theta, key)[:, 0]
    is_positions = isinstance(key, np.ndarray) and key.dtype.kind == "i"
    rows = key if is_positions else np.arange(model.design.values.shape[1])[key]
    return model.prior_means(theta, np.ravel(rows)).reshape(np.shape(rows))


def _on_cluster(kind: Kind, counts: Counts, model: Model, theta: Floats) -> DaskPosterior:
    import dask.array as da

    x, s = (_dense(values) if is_dask(values) else values for values in (counts.x, counts.s))
    mean = theta[:, -2]
    if model.design:
        rows, thetas = (
            da.arange(len(x), chunks=x.chunks[0]),
            da.from_array(theta, (x.chunks[1], -1)),
        )
        options = {"concatenate": True, "meta": np.empty((0, 0))}
        mean = da.blockwise(model.prior_means, "ij", thetas, "jp", rows, "i", **options)
    return DaskPosterior(kind, x, s, counts.weights, mean, theta[:, -1])


def _dense(values: Any) -> Any:
    return values.map_blocks(partial(as_numbers, "x"), meta=np.empty((0, 0), values.dtype))
