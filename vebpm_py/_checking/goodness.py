"""Does the fitted model describe the counts?"""

import math
import textwrap
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Seed, floats, frozen
from vebpm_py._common.display import Printable, number, table
from vebpm_py._data.checks import is_dask
from vebpm_py._data.rows import Rows
from vebpm_py._model.likelihoods import EXACT, log_tail
from vebpm_py._model.priors import MixturePrior
from vebpm_py._posterior.distribution import PoissonLogNormal
from vebpm_py._results.fits import Fit
from vebpm_py._results.mixture_fit import MixtureFit
from vebpm_py._solve.batches import linear_predictor

SIGNIFICANCE = 0.01

_SINGLE_COUNTS, _WIDER_BINS, _LEAST_EXPECTED = 20, 20, 5


@dataclass(frozen=True, eq=False)
class _Marginal:
    """The fitted distribution of each row's count. Covariates are folded into the exposure."""

    rows: Rows
    prior: MixturePrior
    zero_truncated: bool
    upper: Floats

    @property
    def components(self) -> Any:
        return zip(self.prior.weights, self.prior.means, self.prior.variances, strict=True)

    def expected_from(self, count: float) -> float:
        """Return the expected number of observations of at least this count, which is above 0."""
        scale = 2.0 ** math.floor(math.log2(self.prior.variances.min() + 1 / count) / 2)
        if scale not in self._nodes:
            self._nodes[scale] = replace(self.rows, x=np.zeros(len(self.rows))).compressed(scale)
        nodes = self._nodes[scale]

        def tail(x: float) -> Any:
            return sum(
                w * np.exp(log_tail(floats(x), m + nodes.log_s, v)) for w, m, v in self.components
            )

        return float(nodes.weight @ (tail(count) / (tail(1) if self.zero_truncated else 1)))

    @cached_property
    def _nodes(self) -> dict[float, Rows]:
        return {}

    @np.errstate(invalid="ignore", divide="ignore")
    def residuals(self, rng: np.random.Generator) -> Floats:
        from scipy.special import ndtri

        x, (below, at, above, zero) = self.rows.x, np.zeros((4, len(self.rows)))
        for weight, mean, var in self.components:
            counts = PoissonLogNormal(mean, var, np.exp(self.rows.log_s).squeeze())
            below += weight * counts.cdf(x - 1)
            at += weight * counts.pmf(x)
            above += weight * counts.sf(self.upper)
            zero += weight * counts.pmf(0) if self.zero_truncated else 0
        at = np.where(self.upper > x, (1 - below - above).clip(0), at)
        share = rng.random(x.size)
        lower, upper = (below - zero).clip(0) + share * at, above + (1 - share) * at
        # Each tail from its own side, so that far outliers keep their size.
        nearer = ndtri(np.minimum(lower, upper) / (lower + upper))
        return np.where(self.rows.counted, np.where(lower < upper, nearer, -nearer), np.nan)


@dataclass(frozen=True, eq=False, repr=False)
class GoodnessOfFit(Printable):
    """The result of `goodness_of_fit`.

    Attributes
    ----------
    counts : ndarray
        The least count of each bin. The last bin has no upper end.
    observed, expected : ndarray
        The number of observations in each bin.
    statistic, pvalue : float
        Pearson's test on bins pooled to expect at least 5; NaN if too few bins remain. It is a
        guide: it is conservative with unequal exposures, and rough for a mixture.
    loglik, aic, bic : float
    n_parameters : int
        A mixture counts a weight, and a mean or variance, for each separate component in use.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> vb.goodness_of_fit(vb.fit_exact([0, 1, 1, 2])).labels
    ['0', '1', '2+']
    """

    counts: Floats
    observed: Floats
    expected: Floats
    statistic: float
    pvalue: float
    loglik: float
    n_parameters: int
    aic: float
    bic: float
    _marginal: _Marginal = field(kw_only=True)
    _seed: int = field(kw_only=True)
    _advice: str = field(kw_only=True)

    @cached_property
    def residuals(self) -> Floats:
        """Randomised quantile residuals: N(0, 1) if the model is right; NaN for omitted rows."""
        return frozen(self._marginal.residuals(np.random.default_rng(self._seed)))  # type: ignore[no-any-return]

    @property
    def labels(self) -> list[str]:
        """The counts in each bin, as text."""
        firsts = self.counts.astype(int).tolist()
        ends = pairwise(firsts)
        return [str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in ends] + [f"{firsts[-1]}+"]

    @property
    def verdict(self) -> str:
        """Whether the model fits, and where it is furthest off, in plain words."""
        if math.isnan(self.pvalue):
            return "There are too few distinct counts to test the fit."
        if self.pvalue >= SIGNIFICANCE:
            return f"The frequencies show no lack of fit (p = {self.pvalue:.2g})."
        miss = abs(self.observed - self.expected)
        k = int(np.argmax(miss / np.sqrt(self.expected + _LEAST_EXPECTED)))

        def describe(k: int) -> str:
            what = "zeros" if self.labels[k] == "0" else f"counts of {self.labels[k]}"
            return f"{self.expected[k]:,.0f} {what} against {self.observed[k]:,.0f} seen"

        zeros_too = k and self.labels[0] == "0" and miss[0] > 3 * math.sqrt(self.expected[0])
        return (
            f"The model fits poorly (p = {self.pvalue:.2g}): it predicts "
            f"{describe(0) + ', and ' if zeros_too else ''}{describe(k)}. "
            f"{self._advice} may do better."
        )

    def __repr__(self) -> str:
        bins = zip(self.labels, self.observed, self.expected, strict=True)
        rows = [(label, f"{seen:,.10g}", f"{expected:,.1f}") for label, seen, expected in bins]
        return (
            f"Goodness of fit\n{table([('count', 'observed', 'expected'), *rows])}\n"
            f"  loglik {number(self.loglik, 2)}, AIC {number(self.aic, 2)}, "
            f"BIC {number(self.bic, 2)}, {self.n_parameters} parameters\n"
            f"{textwrap.fill(self.verdict, 88)}"
        )


def goodness_of_fit(fit: Fit, rng: Seed = None) -> GoodnessOfFit:
    """Compare the counts with the distribution that the fitted prior gives them.

    Parameters
    ----------
    fit : ExactFit, VariationalFit or MixtureFit
        Of a vector that is not in Dask. The likelihood is always the exact one.
    rng : int or Generator, optional
        For the residuals.

    Returns
    -------
    GoodnessOfFit

    Examples
    --------
    >>> import vebpm_py as vb
    >>> found = goodness_of_fit(vb.fit_exact([0, 1, 2, 3, 4], weights=[109, 65, 22, 3, 1]))
    >>> found.expected.round(1)
    array([108.7,  66.3,  20.2,   4.1,   0.7])
    """
    marginal, loglik, n_parameters = _describe(fit)
    rows = marginal.rows[marginal.rows.counted]
    if (np.floor(rows.x) != rows.x).any():
        raise ValueError("goodness_of_fit is not supported with fractional counts")
    weight = np.broadcast_to(rows.weight, len(rows))
    counts = _bins(int(marginal.zero_truncated), rows.x.min(), rows.x.max())
    # A range can be placed only in a bin that holds all of it.
    ranged = (marginal.upper > marginal.rows.x) & marginal.rows.counted
    low, high = marginal.rows.x[ranged], marginal.upper[ranged]
    if ranged.any():
        counts = np.union1d(counts, low.max())
        counts = counts[[not ((low < edge) & (edge <= high)).any() for edge in counts]]
    bins = np.searchsorted(counts, rows.x, side="right") - 1
    observed = floats(np.bincount(bins, weight, counts.size))
    total = weight.sum()
    expected = (-np.diff([total, *map(marginal.expected_from, counts[1:]), 0])).clip(0)
    statistic, pvalue = _pearson(observed, expected, n_parameters)
    return GoodnessOfFit(
        frozen(counts),
        frozen(observed),
        frozen(expected),
        statistic,
        pvalue,
        loglik,
        n_parameters,
        aic=2 * n_parameters - 2 * loglik,
        bic=n_parameters * math.log(total) - 2 * loglik,
        _marginal=marginal,
        _advice="Covariates"
        if fit._model.ranges or isinstance(fit, MixtureFit)
        else "Other covariates"
        if fit.coef_names
        else "Covariates or a nonparametric mixture",
        _seed=int(np.random.default_rng(rng).integers(2**63)),
    )


def _describe(fit: Fit) -> tuple[_Marginal, float, int]:
    if not isinstance(fit, Fit):
        raise TypeError(f"expected the result of a fit, got {type(fit).__name__}")
    model, data, theta = fit._model, fit._solver.data, fit._solution.theta
    if len(fit.shape) == 2:
        raise ValueError("goodness_of_fit is not supported with a matrix; pass fit.column(j)")
    if is_dask(data.counts.x):
        raise ValueError("goodness_of_fit is not supported with a Dask array; fit x.compute()")
    if fit.status == "unbounded":
        raise ValueError("the fit's status is unbounded, so it has no distribution to test")
    rows, ranges = data.rows(), data.ranges
    upper = rows.x if ranges is None or ranges.upper is None else ranges.upper
    if isinstance(fit, MixtureFit):
        return _Marginal(rows, fit.prior, False, upper), fit.loglik, _mixture_parameters(fit)
    # "0 or more" says nothing.
    weight = rows.weight if upper is rows.x else rows.weight * ((rows.x > 0) | (upper < np.inf))
    log_s = linear_predictor(model, theta[0], rows) if model.design else rows.log_s
    mean = np.zeros(1) if model.design else theta[:, -2]
    prior = MixturePrior(np.ones(1), mean, theta[:, -1], mean[0])
    truncated = bool(ranges and ranges.zero_truncated)
    loglik = fit.trace[-1]
    if fit.method != EXACT.method:
        (loglik,) = fit._solver.evaluate(replace(model, likelihood=EXACT), fit._solution)
    marginal = _Marginal(Rows(rows.x, log_s, weight), prior, truncated, upper)
    return marginal, float(loglik), len(model.names) - len(model.held)


def _mixture_parameters(fit: MixtureFit) -> int:
    prior = fit.prior
    if fit.family == "scale":
        return prior.weights.size + int(np.count_nonzero(prior.variances))
    # Neighbours on the grid, two standard deviations apart, share what is really one peak.
    peaks = 1 + np.count_nonzero(np.diff(np.sort(prior.means)) > 3 * np.sqrt(prior.variances.min()))
    return max(2 * int(peaks) - 1, 2)


def _bins(least_possible: int, low: float, top: float) -> Floats:
    single = np.arange(low + 1, min(top, _SINGLE_COUNTS) + 1)
    first = max(low + 1, _SINGLE_COUNTS + 1)
    wider: Any = (
        np.geomspace(first, top, _WIDER_BINS, endpoint=False).round() if top >= first else []
    )
    return np.unique(np.concatenate([[least_possible], single, wider]))


def _pearson(observed: Floats, expected: Floats, n_parameters: int) -> tuple[float, float]:
    from scipy.special import chdtrc

    starts, pooled = [0], 0.0
    for k, value in enumerate(expected):
        if pooled >= _LEAST_EXPECTED and expected[k:].sum() >= _LEAST_EXPECTED:
            starts.append(k)
            pooled = 0.0
        pooled += value
    seen, predicted = np.add.reduceat(observed, starts), np.add.reduceat(expected, starts)
    statistic, freedom = (
        float(((seen - predicted) ** 2 / predicted).sum()),
        len(starts) - 1 - n_parameters,
    )
    return statistic, float(chdtrc(freedom, statistic)) if freedom > 0 else math.nan
