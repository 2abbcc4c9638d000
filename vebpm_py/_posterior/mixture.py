"""The exact posterior under a mixture of normals: a mixture of exact posteriors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Integers, Numbers, floats, frozen
from vebpm_py._kernels.quadrature import exact_moments
from vebpm_py._kernels.shape import joint_peak
from vebpm_py._model.priors import MixturePrior
from vebpm_py._model.rowwise import apply
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.exact import (
    LOG_MASS,
    LOG_RATE,
    OFFSET,
    VAR_RATIO,
    ExactPosterior,
    distance,
    integrals,
    log_density,
    split_mass,
)
from vebpm_py._posterior.inversion import invert
from vebpm_py._posterior.observations import Observations, ShapeFunction

_INTEGRALS = LOG_MASS, OFFSET, VAR_RATIO, LOG_RATE


@dataclass(frozen=True, eq=False)
class _Component:
    """One component's posterior for a vector of rows. `joint` is log(weight p(x))."""

    var: Floats
    mode: Floats
    log_lam: Floats
    joint: Floats
    log_mass: Floats
    offset: Floats
    var_ratio: Floats
    log_rate: Floats


class _Components:
    """The mixture of posteriors for a vector of rows."""

    @np.errstate(invalid="ignore")
    def __init__(
        self, prior: MixturePrior, tables: Sequence[ShapeFunction], x: Floats, log_s: Floats
    ) -> None:
        self.prior, self.parts = prior, []
        for weight, mean, var, table in zip(
            prior.weights, prior.means, prior.variances, tables, strict=True
        ):
            mode, log_lam, joint = apply(joint_peak, x, log_s, mean, var, outputs=3)
            found = table(log_lam, var)
            joint += found[0] + np.log(weight)
            self.parts.append(_Component(floats(var), mode, log_lam, joint, *found))
        self.share = np.array([part.joint for part in self.parts])
        np.maximum(self.share, -1e300, out=self.share)  # A count that a rate of 0 rules out.
        top = self.share.max(axis=0)
        self.share -= top
        total = np.exp(self.share, out=self.share).sum(axis=0)
        self.share /= total
        self.log_marginal = top + np.log(total)
        means, variances = np.empty((2, *self.share.shape))
        for part, mean, var in zip(self.parts, means, variances, strict=True):
            exact_moments(part.mode, part.log_lam, part.var, part.offset, part.var_ratio, mean, var)
        self.mean = self.average(means)
        means -= self.mean
        # The spread of the means is NaN only for a single point mass at -inf.
        self.var = self.average(variances) + np.nan_to_num(
            self.average(np.square(means, out=means))
        )

    def average(self, values: Any) -> Floats:
        return np.einsum("kr,kr->r", self.share, values)  # type: ignore[no-any-return]

    def rate(self) -> Floats:
        return self.average([np.exp(part.mode + part.log_rate) for part in self.parts])

    @np.errstate(invalid="ignore", divide="ignore")
    def logpdf(self, mu: Floats, rows: Any) -> Floats:
        terms = np.array(
            [
                log_density(
                    part.log_lam[rows], part.var, part.log_mass[rows], distance(mu, part.mode[rows])
                )
                + part.joint[rows]
                for part in self.parts
            ]
        )
        top = np.nan_to_num(terms.max(axis=0))
        return np.log(np.exp(terms - top).sum(axis=0)) + top - self.log_marginal[rows]  # type: ignore[no-any-return]

    def tail(self, mu: Floats, rows: Integers, upper: bool) -> Floats:
        mass = np.zeros(rows.size)
        for part, share in zip(self.parts, self.share, strict=True):
            matters = np.flatnonzero(share[rows] > 1e-30)
            chosen = rows[matters]
            d = distance(mu[matters], part.mode[chosen])
            mass[matters] += share[chosen] * split_mass(
                part.log_lam[chosen], part.var, part.log_mass[chosen], d, upper
            )
        return np.minimum(mass, 1)

    def quantile(self, p: Floats) -> Floats:
        def evaluate(mu: Floats, rows: Integers, upper: bool) -> tuple[Floats, Floats]:
            return self.tail(mu, rows, upper), np.exp(self.logpdf(mu, rows))

        # A quantile that falls in a point mass is settled here, and marked by an sd of 0.
        mean, sd, rows = self.mean.copy(), np.sqrt(self.var), np.arange(self.mean.size)
        for k in np.flatnonzero((self.prior.variances == 0) & np.isfinite(self.prior.means)):
            up_to = self.tail(self.parts[k].mode, rows, upper=False)
            inside = (up_to - self.share[k] < p) & (p <= up_to) & (p < 1)
            mean[inside], sd[inside] = self.prior.means[k], 0
        return invert(evaluate, p, mean, sd)


class MixturePosterior(Posterior):
    """The exact posterior of each row under a `MixturePrior`; see `fit_mixture`.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> vb.fit_mixture([5, 4, 6, 5, 3, 5, 7, 4, 60]).posterior.prob_below[-1:].round(3)
    array([0.])
    """

    observations: Observations
    prior: MixturePrior

    def __init__(self, observations: Observations, prior: MixturePrior) -> None:
        vars(self).update(observations=observations.with_prior(0, 0), prior=prior)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.observations.shape

    def __getitem__(self, key: Any) -> "MixturePosterior":
        return MixturePosterior(self.observations[key], self.prior)

    def _map(self, compute: Any, *given: Floats, outputs: int = 1) -> list[Floats]:
        """Fill outputs from ``compute(components, *given)``; pass small quantities as logs."""
        tables = [
            self.observations.with_prior(*component).shape_function(
                lambda *shape: integrals(*shape, *_INTEGRALS)
            )
            for component in zip(self.prior.means, self.prior.variances, strict=True)
        ]

        @np.errstate(divide="ignore")
        def row(x: Floats, log_s: Floats, _: Floats, __: Floats, *rest: Floats) -> None:
            targets = rest[len(given) :]
            x, *values = (
                floats(np.broadcast_to(a, targets[0].shape)) for a in (x, *rest[: len(given)])
            )
            found = compute(_Components(self.prior, tables, x, log_s), *values)
            for target, result in zip(targets, found, strict=True):
                target[:] = result

        return self.observations.map_by_count(row, *given, outputs=outputs)

    @cached_property
    def _summary(self) -> list[Numbers]:
        mean, log_var, log_marginal = self._map(
            lambda parts: (parts.mean, np.log(parts.var), parts.log_marginal), outputs=3
        )
        return [frozen(values) for values in (mean, np.exp(log_var), log_marginal)]

    @property
    def log_marginal(self) -> Numbers:
        """Each row's log p(x)."""
        return self._summary[2]

    @cached_property
    def prob_above(self) -> Numbers:
        """The probability that mu lies strictly above the prior's centre."""
        return frozen(self.sf(self.prior.centre))

    @cached_property
    def prob_below(self) -> Numbers:
        """The probability that mu lies strictly below the prior's centre."""
        return frozen(self.cdf(np.nextafter(self.prior.centre, -np.inf)))

    @property
    def _moments(self) -> tuple[Numbers, Numbers]:
        return self._summary[0], self._summary[1]

    @cached_property
    def _rate(self) -> Numbers:
        return frozen(np.exp(self._map(lambda parts: [np.log(parts.rate())])[0]))

    def _logpdf(self, mu: Floats) -> Floats:
        return self._map(lambda parts, at: [parts.logpdf(at, slice(None))], mu)[0]

    def _tail(self, mu: Floats, upper: bool) -> Floats:
        (logs,) = self._map(
            lambda parts, at: [np.log(parts.tail(at, np.arange(at.size), upper))], mu
        )
        return np.exp(np.minimum(logs, 0))

    def _quantiles(self, *ps: Floats) -> list[Floats]:
        return self._map(lambda parts, *ps: [parts.quantile(p) for p in ps], *ps, outputs=len(ps))

    def _sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        count = self.prior.weights.size
        shares = self._map(lambda parts: parts.share.cumsum(axis=0), outputs=count)
        uniform = rng.random(shape)
        chosen = sum((uniform > share for share in shares[:-1]), np.zeros(shape, int))
        rows = self.observations.with_prior(self.prior.means[chosen], self.prior.variances[chosen])
        return np.asarray(ExactPosterior(rows).sample(rng=rng))
