"""The exact posterior where some rows say only that the count lies in a range."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Integers, Numbers, floats, frozen
from vebpm_py._common.workers import chunks
from vebpm_py._model.likelihoods import range_terms
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.inversion import invert
from vebpm_py._posterior.observations import Observations

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
# Panel edges in standard deviations: of the posterior, and of the likelihood's step at each end.
_REACH = np.array([1, 2, 3, 4.5, 6, 8, 11, 15, 20, 27, 36, 45])
_EDGES = np.concatenate([-_REACH[::-1], [0], _REACH])


class _Within:
    """Vectors of rows whose posterior is the prior times P(x <= X <= upper | mu); var > 0."""

    def __init__(self, x: Floats, upper: Floats, log_s: Floats, mean: Floats, var: float) -> None:
        self.ends, self.log_s, self.prior_mean, self.prior_var = (
            np.array([x, upper]),
            log_s,
            mean,
            var,
        )
        self.log_marginal, slope, _, curvature, _, _ = range_terms(x, upper, mean + log_s, var)
        self.mean, self.var = mean + var * slope, var + var**2 * curvature

    def rate(self) -> Floats:
        var = self.prior_var
        tilted = range_terms(self.ends[0], self.ends[1], self.prior_mean + self.log_s + var, var)[0]
        return floats(np.exp(self.prior_mean + var / 2 + tilted - self.log_marginal))

    def logpdf(self, mu: Floats, rows: Any = slice(None)) -> Floats:
        arrays = np.broadcast_arrays(*self.ends[:, rows], np.clip(mu + self.log_s[rows], -1e6, 600))
        x, upper, log_lam = map(np.ravel, arrays)
        seen = range_terms(x, upper, log_lam, 0.0)[0].reshape(arrays[0].shape)
        square = (mu - self.prior_mean[rows]) ** 2 / self.prior_var
        prior = -0.5 * (square + np.log(2 * np.pi * self.prior_var))
        return prior + seen - self.log_marginal[rows]  # type: ignore[no-any-return]

    def tail(self, mu: Floats, rows: Integers, upper: bool) -> Floats:
        ends = self.ends[:, rows].clip(1)
        step = np.concatenate(
            [
                np.log(k) - self.log_s[rows] + _EDGES[:, None] / np.sqrt(k)
                for k in ends
                if k.min() < np.inf
            ]
        )
        body = self.mean[rows] + _EDGES[:, None] * np.sqrt(self.var[rows])
        edges = np.sort(np.concatenate([body, np.clip(step, body[0], body[-1])]), axis=0)
        cut = np.clip(mu, body[0], body[-1])
        edges = np.maximum(edges, cut) if upper else np.minimum(edges, cut)
        half = np.diff(edges, axis=0) / 2
        density = np.exp(self.logpdf(edges[:-1] + half * (1 + _NODES[:, None, None]), rows))
        return np.minimum(np.einsum("n,npr,pr->r", _WEIGHTS, density, half), 1)  # type: ignore[no-any-return]

    def quantile(self, p: Floats) -> Floats:
        def evaluate(mu: Floats, rows: Integers, upper: bool) -> tuple[Floats, Floats]:
            return self.tail(mu, rows, upper), np.exp(self.logpdf(mu, rows))

        return invert(evaluate, p, self.mean, np.sqrt(self.var))


class RangePosterior(Posterior):
    """An `ExactPosterior`, but that a row with a range is conditioned on its count lying there.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> vb.fit_exact([1, 12, 30], upper=[9, 12, 30], mean=2, var=1).posterior.rate.round(1)
    array([ 5.1, 11.6, 28.7])
    """

    observations: Observations
    upper: Floats

    def __init__(self, observations: Observations, upper: Floats) -> None:
        vars(self).update(observations=observations, upper=upper)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.observations.shape

    def __getitem__(self, key: Any) -> "RangePosterior":
        return RangePosterior(self.observations[key], np.asarray(self.upper[key]))

    @cached_property
    def _plain(self) -> ExactPosterior:
        """Right for plain counts, and for "0 or more", which says nothing."""
        x, log_s, mean, var = self.observations[...].arrays
        silent = (self.upper == np.inf) & (x == 0)
        log_s = np.where(silent, -np.inf, log_s[...]) if silent.any() else log_s
        return ExactPosterior(Observations(x, log_s, mean, var, self.observations.workers))

    def _patched(
        self, plain: Numbers, own: Callable[..., Floats], *given: Floats, always: bool = False
    ) -> Floats:
        """Replace the ranges in a plain result by ``own(rows, *given)``."""
        x, log_s, mean, var = map(np.asarray, self._plain.observations.arrays)
        out = np.array(plain)
        chosen = np.broadcast_to((self.upper > x) & np.isfinite(mean + log_s), out.shape)
        if not chosen.any() or not (var > 0 or always):
            return out
        every = np.array(
            [np.broadcast_to(a, out.shape)[chosen] for a in (x, self.upper, log_s, mean, *given)],
            float,
        )
        # With one exposure, rows repeat.
        distinct, places = (
            np.unique(every, axis=1, return_inverse=True)
            if log_s.size == 1
            else (every, np.arange(every.shape[1]))
        )

        def compute(piece: slice) -> Floats:
            x, upper, log_s, mean, *rest = map(floats, distinct[:, piece])
            return own(_Within(x, upper, log_s, mean, float(var)), *rest)

        found = self.observations.workers.map(
            compute, chunks(distinct.shape[1], 1 << 14 if not given else 1024)
        )
        out[chosen] = np.concatenate(found)[places.ravel()]
        return out

    @cached_property
    def log_marginal(self) -> Numbers:
        """Each row's log p(x), or the log probability of its range."""
        return frozen(
            self._patched(self._plain.log_marginal, lambda rows: rows.log_marginal, always=True)
        )

    @cached_property
    def _moments(self) -> tuple[Numbers, Numbers]:
        mean = self._patched(self._plain.mean, lambda rows: rows.mean)
        return frozen(mean), frozen(self._patched(self._plain.var, lambda rows: rows.var))

    @cached_property
    def _rate(self) -> Numbers:
        return frozen(self._patched(self._plain.rate, _Within.rate))

    def _logpdf(self, mu: Floats) -> Floats:
        return self._patched(self._plain.logpdf(mu), _Within.logpdf, mu)

    def _tail(self, mu: Floats, upper: bool) -> Floats:
        plain = self._plain.sf(mu) if upper else self._plain.cdf(mu)
        return self._patched(plain, lambda rows, at: rows.tail(at, np.arange(at.size), upper), mu)

    def _quantiles(self, *ps: Floats) -> list[Floats]:
        return [self._patched(self._plain.ppf(p), _Within.quantile, p) for p in ps]

    def _sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        plain = self._plain.sample(shape[: len(shape) - len(self.shape)], rng)
        return self._patched(plain, _Within.quantile, rng.random(shape))
