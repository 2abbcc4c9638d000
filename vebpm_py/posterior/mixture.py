"""The exact posterior under a mixture of normals: a mixture of exact posteriors."""

from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py.arrays import Floats, Integers, Numbers, floats, frozen
from vebpm_py.kernels.gaussian import posterior_mode
from vebpm_py.kernels.quadrature import exact_moments, shape_moments
from vebpm_py.kernels.shape import density_drop, joint_peak
from vebpm_py.posterior.base import Posterior
from vebpm_py.posterior.exact import ExactPosterior, split_mass
from vebpm_py.posterior.inversion import invert
from vebpm_py.posterior.model import Model
from vebpm_py.posterior.rowwise import apply
from vebpm_py.priors import MixturePrior


class _Components:
    """Every component's posterior for a vector of rows. Arrays are components x rows."""

    @np.errstate(invalid="ignore")
    def __init__(self, prior: MixturePrior, x: Floats, log_s: Floats) -> None:
        self.prior = prior
        fields = np.empty((8, prior.weights.size, max(x.size, log_s.size)))
        self.mode, self.log_lam, self.log_mass, self.log_rate, self.means, self.variances = fields[
            :6
        ]
        joint, self.share = fields[6:]
        offset, ratio, unused = np.empty((3, fields.shape[2]))
        for k, (mean, var) in enumerate(
            zip(prior.means[:, None], prior.variances[:, None], strict=True)
        ):
            posterior_mode(x, log_s, mean, var, self.mode[k], self.log_lam[k])
            joint_peak(x, log_s, mean, var, joint[k])
            shape_moments(
                self.log_lam[k], var, self.log_mass[k], offset, self.log_rate[k], ratio, unused
            )
            exact_moments(
                self.mode[k], self.log_lam[k], var, offset, ratio, self.means[k], self.variances[k]
            )
            joint[k] += self.log_mass[k] + np.log(prior.weights[k])
        top = joint.max(axis=0)
        total = np.exp(joint - top, out=self.share).sum(axis=0)
        self.share /= total
        self.log_marginal = top + np.log(total)
        self.joint = joint
        self.mean = self.average(self.means)
        self.var = self.average(self.variances + np.nan_to_num(self.means - self.mean) ** 2)

    def average(self, values: Floats) -> Floats:
        return np.einsum("kr,kr->r", self.share, values)  # type: ignore[no-any-return]

    @np.errstate(divide="ignore", invalid="ignore")
    def logpdf(self, mu: Floats, rows: Any) -> Floats:
        terms = []
        for k, var in enumerate(self.prior.variances):
            d = np.clip(mu - self.mode[k, rows], -1e100, 1e100)
            height = apply(density_drop, self.log_lam[k, rows], var, d)[0] + self.log_mass[k, rows]
            own = (
                -height - 0.5 * np.log(2 * np.pi * var)
                if var
                else np.where(d == 0, np.inf, -np.inf)
            )
            terms.append(own + self.joint[k, rows])
        return np.logaddexp.reduce(terms) - self.log_marginal[rows]  # type: ignore[no-any-return]

    def tail(self, mu: Floats, rows: Integers, upper: bool) -> Floats:
        mass = np.zeros(rows.size)
        for k, var in enumerate(self.prior.variances):
            matters = np.flatnonzero(self.share[k, rows] > 1e-30)
            chosen = rows[matters]
            own = split_mass(
                self.log_lam[k, chosen], floats(var), mu[matters] - self.mode[k, chosen], upper
            )
            mass[matters] += self.share[k, chosen] * own
        return np.minimum(mass, 1)

    def quantile(self, p: Floats) -> Floats:
        def evaluate(mu: Floats, rows: Integers, upper: bool) -> tuple[Floats, Floats]:
            return self.tail(mu, rows, upper), np.exp(self.logpdf(mu, rows))

        # A quantile that falls in a point mass is settled here, and marked by an sd of 0.
        mean, sd, rows = self.mean.copy(), np.sqrt(self.var), np.arange(self.mean.size)
        for k in np.flatnonzero((self.prior.variances == 0) & np.isfinite(self.prior.means)):
            up_to = self.tail(self.mode[k], rows, upper=False)
            inside = (up_to - self.share[k] < p) & (p <= up_to) & (p < 1)
            mean[inside], sd[inside] = self.prior.means[k], 0
        return invert(evaluate, p, mean, sd)


class MixturePosterior(Posterior):
    """The exact posterior of each row under a `MixturePrior`; see `fit_mixture`."""

    model: Model
    prior: MixturePrior

    def __init__(self, model: Model, prior: MixturePrior) -> None:
        vars(self).update(model=model.with_prior(0, 0), prior=prior)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.model.shape

    def __getitem__(self, key: Any) -> "MixturePosterior":
        return MixturePosterior(self.model[key], self.prior)

    def _map(self, compute: Any, *given: Floats, outputs: int = 1) -> list[Floats]:
        """Fill outputs from ``compute(components, *given)``."""

        def row(x: Floats, log_s: Floats, _: Floats, __: Floats, *rest: Floats) -> None:
            targets = rest[len(given) :]
            x, *values = (
                floats(np.broadcast_to(a, targets[0].shape)) for a in (x, *rest[: len(given)])
            )
            found = compute(_Components(self.prior, x, log_s), *values)
            for target, result in zip(targets, found, strict=True):
                target[:] = result

        return self.model.map(row, *given, outputs=outputs)

    @cached_property
    def _summary(self) -> list[Numbers]:
        found = self._map(lambda parts: (parts.mean, parts.var, parts.log_marginal), outputs=3)
        return [frozen(values) for values in found]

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
        return frozen(
            self._map(lambda parts: [parts.average(np.exp(parts.mode + parts.log_rate))])[0]
        )

    def _logpdf(self, mu: Floats) -> Floats:
        return self._map(lambda parts, at: [parts.logpdf(at, slice(None))], mu)[0]

    def _tail(self, mu: Floats, upper: bool) -> Floats:
        return self._map(lambda parts, at: [parts.tail(at, np.arange(at.size), upper)], mu)[0]

    def _quantiles(self, *ps: Floats) -> list[Floats]:
        return self._map(lambda parts, *ps: [parts.quantile(p) for p in ps], *ps, outputs=len(ps))

    def _sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        count = self.prior.weights.size
        shares = self._map(lambda parts: parts.share.cumsum(axis=0), outputs=count)
        uniform = rng.random(shape)
        chosen = sum((uniform > share for share in shares[:-1]), np.zeros(shape, int))
        model = self.model.with_prior(self.prior.means[chosen], self.prior.variances[chosen])
        return np.asarray(ExactPosterior(model).sample(rng=rng))
