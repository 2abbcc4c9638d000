"""Posteriors that are too large to hold, and are built for the block that is asked for."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers
from vebpm_py._common.workers import SERIAL, Workers
from vebpm_py._data.checks import LENIENT, as_numbers
from vebpm_py._data.rows import clean
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.observations import Observations

if TYPE_CHECKING:
    from vebpm_py._data.matrix import CountMatrix

Kind: TypeAlias = Callable[[Observations], Posterior]

MAX_BLOCK = 1 << 28
"""The most entries of a matrix's posterior that are computed at once."""


def block_posterior(
    kind: Kind, x: Any, s: Any, weights: Any, mean: Any, var: Any, workers: Workers
) -> Posterior:
    """Return the posterior of raw values that a fit has checked already."""
    x, log_s, _ = clean(
        as_numbers("x", x), as_numbers("s", s), as_numbers("weights", weights), LENIENT
    )
    return kind(
        Observations(x.astype(np.float64), log_s, np.asarray(mean), np.asarray(var), workers)
    )


class _Deferred(Posterior):
    """Passes every request on to the posteriors of blocks."""

    @abstractmethod
    def _ask(self, name: str, *arrays: Floats) -> Numbers:
        """Return the public field, or the result of the method, of that name."""

    @property
    def elbo(self) -> Numbers:
        """Each entry's ELBO, for a variational fit."""
        return self._ask("elbo")

    @property
    def log_marginal(self) -> Numbers:
        """Each entry's log p(x), for an exact fit."""
        return self._ask("log_marginal")

    @property
    def _moments(self) -> tuple[Numbers, Numbers]:
        return self._ask("mean"), self._ask("var")

    @property
    def _rate(self) -> Numbers:
        return self._ask("rate")

    def _logpdf(self, mu: Floats) -> Numbers:
        return self._ask("logpdf", mu)

    def _tail(self, mu: Floats, upper: bool) -> Numbers:
        return self._ask("sf" if upper else "cdf", mu)

    def _quantiles(self, *ps: Floats) -> list[Numbers]:
        return [self._ask("ppf", p) for p in ps]

    def _preview(self) -> None:
        return None


def _answer(posterior: Posterior, name: str, arrays: tuple[Floats, ...]) -> Numbers:
    member = getattr(posterior, name)
    return member(*arrays) if arrays else member


class MatrixPosterior(_Deferred):
    """The posterior of a matrix. Index it, as in ``posterior[:, 3]``, to compute one block."""

    _parts: tuple[Kind, "CountMatrix", Floats, Floats, Floats]

    def __init__(self, kind: Kind, matrix: "CountMatrix", theta: Floats, design: Floats) -> None:
        vars(self)["_parts"] = kind, matrix, theta[:, :-1], theta[:, -1], design

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._parts[1].x.shape)

    def __getitem__(self, key: Any) -> Posterior:
        kind, matrix, coefficients, var, design = self._parts
        row, column = (
            _compact(np.broadcast_to(axis, self.shape)[key])
            for axis in np.ogrid[tuple(map(slice, self.shape))]
        )
        shape = np.broadcast_shapes(row.shape, column.shape)
        (rows, row_places), (columns, column_places) = (
            np.unique(k, return_inverse=True) for k in (row, column)
        )
        if max(math.prod(shape), rows.size * columns.size) > MAX_BLOCK:
            raise ValueError(
                f"a block of {rows.size} x {columns.size} posteriors is over the limit of "
                f"{MAX_BLOCK} entries; index a part, as in posterior[:, :100].mean"
            )
        x = matrix.entries(rows, columns)[
            row_places.reshape(row.shape), column_places.reshape(column.shape)
        ]
        s, weights = (
            values[row if values.size > 1 else 0] for values in (matrix.s, matrix.weights)
        )
        mean = coefficients[column, 0]
        for j in range(design.shape[1]):
            mean = mean + design[row, j] * coefficients[column, j + 1]
        return block_posterior(kind, x, s, weights, mean, var[column], matrix.workers)

    @cached_property
    def _whole(self) -> Posterior:
        return self[:, :]

    def _ask(self, name: str, *arrays: Floats) -> Numbers:
        return _answer(self._whole, name, arrays)

    def _sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Numbers:
        return self._whole.sample(shape[:-2], rng)


def _compact(index: Any) -> Any:
    """Shrink the axes along which an index only repeats."""
    index = np.asarray(index)
    return index[tuple(slice(None if stride else 1) for stride in index.strides)]


class DaskPosterior(_Deferred):
    """A posterior whose fields are lazy Dask arrays. `compute` brings it into memory."""

    _kind: Kind
    _arrays: tuple[Any, ...]

    def __init__(self, kind: Kind, *arrays: Any) -> None:
        """Take x as a dense Dask array, then s, weights, mean and var, which broadcast to it."""
        vars(self).update(_kind=kind, _arrays=arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._arrays[0].shape)

    def __getitem__(self, key: Any) -> "DaskPosterior":
        x, *others = self._aligned(self._arrays)
        return DaskPosterior(self._kind, x[key], *(a[key] if np.ndim(a) else a for a in others))

    def compute(self) -> Posterior:
        """Return the same posterior, held in memory."""
        import dask

        x, s, weights, mean, var = dask.compute(*self._arrays)
        return block_posterior(self._kind, x, s, weights, mean, var, Workers())

    def _aligned(self, arrays: tuple[Any, ...], leading: tuple[int, ...] = ()) -> list[Any]:
        """Give all but the plain numbers one shape and x's chunks."""
        import dask.array as da

        x, *others = arrays
        x = da.broadcast_to(x, np.broadcast_shapes(leading + x.shape, *map(np.shape, others)))
        return [x] + [
            np.asarray(a).item() if math.prod(np.shape(a)) == 1 else _chunked_like(x, a)
            for a in others
        ]

    def _ask(self, name: str, *arrays: Floats) -> Numbers:
        x, *others = self._aligned(self._arrays + arrays)
        return x.map_blocks(
            _block_answer, *others, kind=self._kind, field=name, meta=np.empty((0,) * x.ndim)
        )

    def _sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Numbers:
        x, *others = self._aligned(self._arrays, shape[: len(shape) - len(self.shape)])
        seed = int(rng.integers(2**63))
        return x.map_blocks(
            _block_sample, *others, kind=self._kind, seed=seed, meta=np.empty((0,) * x.ndim)
        )


def _chunked_like(x: Any, values: Any) -> Any:
    import dask.array as da

    # Chunk before broadcasting, so that no task ever holds a whole axis of x.
    values = da.asarray(values)[(None,) * (x.ndim - np.ndim(values))]
    own = tuple(
        chunks if size > 1 else (size,) for chunks, size in zip(x.chunks, values.shape, strict=True)
    )
    values = values.rechunk(own)
    return da.broadcast_to(values, x.shape, chunks=x.chunks)


def _block_answer(
    x: Any, s: Any, weights: Any, mean: Any, var: Any, *arrays: Any, kind: Kind, field: str
) -> Floats:
    return np.array(_answer(block_posterior(kind, x, s, weights, mean, var, SERIAL), field, arrays))


def _block_sample(*arrays: Any, kind: Kind, seed: int, block_id: tuple[int, ...] = ()) -> Floats:
    x, s, weights, mean, var = arrays
    posterior = block_posterior(kind, x, s, weights, mean, var, SERIAL)
    return np.asarray(posterior.sample(rng=np.random.default_rng([seed, *block_id])))
