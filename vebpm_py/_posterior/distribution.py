"""The Poisson log-normal distribution: the marginal distribution of a count."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import starmap
from typing import Self

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers, Seed
from vebpm_py._common.workers import Workers
from vebpm_py._data.checks import MAX_COUNT, Policy, as_numbers, probabilities
from vebpm_py._model.likelihoods import fill_log_tail
from vebpm_py._posterior.base import draw_shape
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.observations import Observations, read_observations

_HUGE = 1e40  # Beyond, Poisson noise is nothing, and scaling a count with its rate changes nothing.


@dataclass(frozen=True, eq=False, init=False, repr=False)
class PoissonLogNormal:
    """The distribution of X ~ Poisson(s exp(mu)), where mu ~ N(mean, var).

    Parameters broadcast with each other and with the arguments of methods. Logs of probabilities
    keep their digits in the far tails.

    Parameters
    ----------
    mean, var : array_like
        The mean and variance of mu. The methods of those names give the moments of X.
    s : array_like, default 1
        The exposure.

    Examples
    --------
    >>> counts = PoissonLogNormal(mean=0, var=1)
    >>> counts.pmf([0, 1, 2]).round(4)
    array([0.3818, 0.2589, 0.1449])
    >>> round(float(counts.logsf(10**9)), 4), float(counts.ppf(0.99))
    (-218.6794, 11.0)
    """

    _parts: list[tuple[float, Observations]]
    """A weight and a normal prior. A mixture's prediction has several."""

    def __init__(self, mean: Numbers, var: Numbers, s: Numbers = 1) -> None:
        rows = read_observations(0, s, mean, var, Policy(has_options=False), Workers())
        vars(self)["_parts"] = [(1.0, rows)]

    @classmethod
    def _mixed(cls, parts: list[tuple[float, Observations]]) -> Self:
        mixed = cls.__new__(cls)
        vars(mixed)["_parts"] = parts
        return mixed

    @property
    def _shape(self) -> tuple[int, ...]:
        return self._parts[0][1].shape

    def __repr__(self) -> str:
        if len(self._parts) > 1:
            return f"PoissonLogNormal of shape {self._shape}, mixed over {len(self._parts)} priors"
        _, log_s, mean, var = map(np.asarray, self._parts[0][1].arrays)
        with np.printoptions(threshold=6, precision=4):
            return f"PoissonLogNormal(mean={mean}, var={var}, s={np.exp(log_s)})"

    def _log_sum(
        self, x: Floats, logs: Callable[[Observations], Floats], density: bool = False
    ) -> Floats:
        """Mix each part's log probabilities at these counts."""

        def of(weight: float, rows: Observations) -> Floats:
            (_, log_s, mean, var), counts, shrink = rows.arrays, x, None
            if (top := x.max(initial=0)) > _HUGE:
                shrink = np.log(np.maximum(x / _HUGE, 1)) * (var[...] > 0)
                counts, log_s = x * np.exp(-shrink), log_s[...] - shrink
            elif x.size > 1 and top < 2**32:
                counts = x.astype(np.uint32)  # Each is then computed once, if rows share a prior.
            if mean.size > 1:  # Only the sum matters, and one mean lets rows share tables.
                log_s, mean = mean[...] + log_s[...], np.zeros(())
            found = logs(Observations(counts, log_s, mean, var, rows.workers))
            found = found - shrink if density and shrink is not None else found
            return found if weight == 1 else found + np.log(weight)

        return reduce(np.logaddexp, starmap(of, self._parts))

    def logpmf(self, k: Numbers) -> Numbers:
        """Return log P(X = k)."""
        k = as_numbers("k", k).astype(np.float64)
        possible = (k >= 0) & (k < np.inf) & (np.floor(k) == k)
        values = self._log_sum(
            np.where(possible, k, 0), lambda rows: ExactPosterior(rows).log_marginal, density=True
        )
        return np.where(possible, values, np.where(np.isnan(k), np.nan, -np.inf))[()]

    def pmf(self, k: Numbers) -> Numbers:
        """Return P(X = k)."""
        return np.exp(self.logpmf(k))

    def _log_tail(self, k: Numbers, upper: bool) -> Numbers:
        k = np.floor(as_numbers("k", k).astype(np.float64))
        inside = (k >= 0) & (k < np.inf)

        def row(x: Floats, log_s: Floats, mean: Floats, var: Floats, out: Floats) -> None:
            fill_log_tail(x + 1, mean + log_s, var, out, upper)

        values = self._log_sum(np.where(inside, k, 0), lambda rows: rows.map_by_count(row)[0])
        outside = np.where(np.isnan(k), np.nan, np.where((k < 0) == upper, 0.0, -np.inf))
        return np.where(inside, np.minimum(values, 0), outside)[()]

    def logcdf(self, k: Numbers) -> Numbers:
        """Return log P(X <= k)."""
        return self._log_tail(k, upper=False)

    def cdf(self, k: Numbers) -> Numbers:
        """Return P(X <= k)."""
        return np.exp(self.logcdf(k))

    def logsf(self, k: Numbers) -> Numbers:
        """Return log P(X > k)."""
        return self._log_tail(k, upper=True)

    def sf(self, k: Numbers) -> Numbers:
        """Return P(X > k)."""
        return np.exp(self.logsf(k))

    def ppf(self, p: Numbers) -> Numbers:
        """Return the least count whose cdf reaches p; infinity if that is above 2^53."""
        p = probabilities("p", p)
        # A probability that came from `cdf` must lead back to its own count, despite rounding.
        target = p - np.minimum(1e-13 * p, 1e-3 * (1 - p))
        least = _least_count(
            lambda k: self.cdf(k) >= target, np.broadcast_shapes(p.shape, self._shape)
        )
        return np.where((p == 1) & (self.mean() > 0), np.inf, least)[()]

    def median(self) -> Numbers:
        """Return the median of X."""
        return self.ppf(0.5)

    def interval(self, level: float = 0.95) -> tuple[Numbers, Numbers]:
        """Return the counts that bound the central `level` of the distribution."""
        level = float(probabilities("level", level))
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def sample(self, size: int | tuple[int, ...] | None = None, rng: Seed = None) -> Numbers:
        """Return draws of X, of shape `size` followed by the shape of the parameters."""
        generator = np.random.default_rng(rng)
        noise = generator.standard_normal((*draw_shape(size), *self._shape))
        log_lam, so_far = noise, 0.0
        for weight, rows in self._parts:
            _, log_s, mean, var = map(np.asarray, rows.arrays)
            own, so_far = log_s + mean + np.sqrt(var) * noise, so_far + weight
            later = so_far > weight
            log_lam = (
                np.where(generator.random(own.shape) * so_far < weight, own, log_lam)
                if later
                else own
            )
        if np.max(log_lam, initial=0) > 43:
            raise OverflowError("a draw is above 2^62, too large to be held as a count")
        return generator.poisson(np.exp(log_lam))

    @np.errstate(over="ignore", invalid="ignore")
    def _cumulants(self) -> tuple[Floats, ...]:
        """Return those of X, from the log-normal's through Stirling numbers of the second kind."""
        each = []
        for _, rows in self._parts:
            _, log_s, mean, var = map(np.asarray, rows.arrays)
            k1, e = np.exp(log_s + mean + var / 2), np.expm1(var)
            k2, k3 = k1**2 * e, k1**3 * e**2 * (e + 3)
            k4 = k1**4 * e**3 * (e**3 + 6 * e**2 + 15 * e + 16)
            each.append((k1, k1 + k2, k1 + 3 * k2 + k3, k1 + 7 * k2 + 6 * k3 + k4))
        if len(each) == 1:
            return each[0]
        average = partial(np.average, axis=0, weights=[weight for weight, _ in self._parts])
        k1, k2, k3, k4 = np.swapaxes(each, 0, 1)
        d = k1 - average(k1)
        second = average(k2 + d**2)
        fourth = average(k4 + 3 * k2**2 + 4 * k3 * d + 6 * k2 * d**2 + d**4) - 3 * second**2
        return average(k1), second, average(k3 + 3 * k2 * d + d**3), fourth

    def mean(self) -> Numbers:
        """Return the mean of X."""
        return self._cumulants()[0]

    def var(self) -> Numbers:
        """Return the variance of X."""
        return self._cumulants()[1]

    def std(self) -> Numbers:
        """Return the standard deviation of X."""
        return np.sqrt(self.var())

    def skewness(self) -> Numbers:
        """Return the skewness of X."""
        _, second, third, _ = self._cumulants()
        return third / second**1.5

    def kurtosis(self) -> Numbers:
        """Return the excess kurtosis of X, which is 0 for a normal distribution."""
        _, second, _, fourth = self._cumulants()
        return fourth / second**2


def _least_count(reached: Callable[[Floats], Numbers], shape: tuple[int, ...]) -> Floats:
    """Bisect for the least whole number at which a monotone condition holds."""
    low, high = np.full(shape, -1.0), np.zeros(shape)
    while (short := ~reached(high) & (high < MAX_COUNT)).any():
        low, high = (
            np.where(short, high, low),
            np.where(short, np.minimum(4 * high + 3, MAX_COUNT), high),
        )
    found = reached(high)
    while (high - low > 1).any():
        middle = low + np.ceil((high - low) / 2)
        enough = reached(middle) | (middle == high)
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.where(found, high, np.inf)
