"""The exact posterior where some rows say only "x or more"."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats, Integers, Numbers, floats, frozen
from vebpm_py._common.workers import chunks
from vebpm_py._model.survival import log_at_least, survival_terms
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.inversion import invert
from vebpm_py._posterior.observations import Observations

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
# Panel edges in standard deviations: of the posterior, and of the step that P(X >= x | mu) takes.
_REACH = np.array([1, 2, 3, 4.5, 6, 8, 11, 15, 20, 27, 36, 45])
_EDGES = np.concatenate([-_REACH[::-1], [0], _REACH])


class _AtLeast:
    """Vectors of rows whose posterior is the prior times P(X >= x | mu); var > 0 and x > 0."""

    def __init__(self, x: Floats, log_s: Floats, mean: Floats, var: float) -> None:
        self.x, self.log_s, self.prior_mean, self.prior_var = x, log_s, mean, var
        self.log_marginal, slope, _, curvature, _, _ = survival_terms(x, mean + log_s, var)
        self.mean, self.var = mean + var * slope, var + var**2 * curvature

    def rate(self) -> Floats:
        var = self.prior_var
        tilted = log_at_least(self.x, self.prior_mean + self.log_s + var, var)
        return floats(np.exp(self.prior_mean + var / 2 + tilted - self.log_marginal))

    def logpdf(self, mu: Floats, rows: Any = slice(None)) -> Floats:
        x, log_lam = np.broadcast_arrays(self.x[rows], np.clip(mu + self.log_s[rows], -1e6, 600))
        seen = log_at_least(x.ravel(), log_lam.ravel(), 0.0).reshape(x.shape)
        square = (mu - self.prior_mean[rows]) ** 2 / self.prior_var
        prior = -0.5 * (square + np.log(2 * np.pi * self.prior_var))
        return prior + seen - self.log_marginal[rows]  # type: ignore[no-any-return]

    def tail(self, mu: Floats, rows: Integers, upper: bool) -> Floats:
        step = np.log(self.x[rows]) - self.log_s[rows] + _EDGES[:, None] / np.sqrt(self.x[rows])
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


class CensoredPosterior(Posterior):
    """An `ExactPosterior`, but that a censored row is conditioned on a count of x or more."""

    model: Observations
    censored: Booleans

    def __init__(self, model: Observations, censored: Booleans) -> None:
        vars(self).update(model=model, censored=censored)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.model.shape

    def __getitem__(self, key: Any) -> "CensoredPosterior":
        return CensoredPosterior(self.model[key], np.asarray(self.censored[key]))

    @cached_property
    def _plain(self) -> ExactPosterior:
        """Right for uncensored rows, and for "0 or more", which says nothing."""
        x, log_s, mean, var = self.model[...].arrays
        silent = self.censored & (x == 0)
        log_s = np.where(silent, -np.inf, log_s[...]) if silent.any() else log_s
        return ExactPosterior(Observations(x, log_s, mean, var, self.model.workers))

    def _patched(
        self, plain: Numbers, own: Callable[..., Floats], *given: Floats, always: bool = False
    ) -> Floats:
        """Replace the censored rows of a plain result by ``own(rows, *given)``."""
        x, log_s, mean, var = map(np.asarray, self._plain.model.arrays)
        out = np.array(plain)
        chosen = np.broadcast_to(self.censored & (x > 0) & np.isfinite(mean), out.shape)
        if not chosen.any() or not (var > 0 or always):
            return out
        every = np.array(
            [np.broadcast_to(a, out.shape)[chosen] for a in (x, log_s, mean, *given)], float
        )
        # With one exposure, rows repeat.
        distinct, places = (
            np.unique(every, axis=1, return_inverse=True)
            if log_s.size == 1
            else (every, np.arange(every.shape[1]))
        )

        def compute(piece: slice) -> Floats:
            x, log_s, mean, *rest = map(floats, distinct[:, piece])
            return own(_AtLeast(x, log_s, mean, float(var)), *rest)

        found = self.model.workers.map(
            compute, chunks(distinct.shape[1], 1 << 14 if not given else 1024)
        )
        out[chosen] = np.concatenate(found)[places.ravel()]
        return out

    @cached_property
    def log_marginal(self) -> Numbers:
        """Each row's log p(x), or log P(X >= x) if it is censored."""
        return frozen(
            self._patched(self._plain.log_marginal, lambda rows: rows.log_marginal, always=True)
        )

    @cached_property
    def _moments(self) -> tuple[Numbers, Numbers]:
        mean = self._patched(self._plain.mean, lambda rows: rows.mean)
        return frozen(mean), frozen(self._patched(self._plain.var, lambda rows: rows.var))

    @cached_property
    def _rate(self) -> Numbers:
        return frozen(self._patched(self._plain.rate, _AtLeast.rate))

    def _logpdf(self, mu: Floats) -> Floats:
        return self._patched(self._plain.logpdf(mu), _AtLeast.logpdf, mu)

    def _tail(self, mu: Floats, upper: bool) -> Floats:
        plain = self._plain.sf(mu) if upper else self._plain.cdf(mu)
        return self._patched(plain, lambda rows, at: rows.tail(at, np.arange(at.size), upper), mu)

    def _quantiles(self, *ps: Floats) -> list[Floats]:
        return [self._patched(self._plain.ppf(p), _AtLeast.quantile, p) for p in ps]

    def _sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        plain = self._plain.sample(shape[: len(shape) - len(self.shape)], rng)
        return self._patched(plain, _AtLeast.quantile, rng.random(shape))
