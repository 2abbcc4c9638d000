"""Setting expectation propagation beside importance sampling from its own Gaussian."""

from dataclasses import dataclass, replace

import numpy as np

from vebpm_py._common.arrays import Floats
from vebpm_py._common.workers import chunks
from vebpm_py._model.likelihoods import EXACT
from vebpm_py._results.fits import Fit
from vebpm_py._solve.batches import over_batches
from vebpm_py._solve.sites import Sites

GOOD_GAP, GOOD_SHIFT = 0.5, 0.2
"""In nats, and in posterior standard deviations."""

_WORK, _FEWEST, _MOST = 2e7, 500, 20_000  # Rows x draws, and draws.
_LEAST_EFFECTIVE, _HEAVIEST = 200, 0.02
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class Sampling:
    """EP against importance sampling, at EP's estimates. It is ``check(fit).sampling``.

    Attributes
    ----------
    loglik, standard_error : float
        The exact log-likelihood, by sampling.
    gap : float
        That, less EP's.
    shift : float
        The root mean square, over rows, of the error in the mean of their effects, in sds.
    draws, effective_draws : float
        How many were made, and how many equal ones they are worth.
    grade : str
        "good" or "poor"; or "unverified" if the sample is too poor to tell.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_ep([1, 0, 2, 4, 9, 14, 12, 20], effects={"trend": vb.AR1(range(8))})
    >>> vb.check(fit, rng=0).sampling.grade
    'good'
    """

    loglik: float
    standard_error: float
    gap: float
    shift: float
    draws: int
    effective_draws: float
    grade: str

    @property
    def verdict(self) -> str:
        """The grade and its reasons, in plain words."""
        if not self.draws:
            return "EP is unverified: sampling needs a converged fit of up to 100,000 rows."
        if self.grade == "unverified":
            return (
                f"EP is unverified: the sample is too poor to tell. Its {self.draws:,} draws are "
                f"worth {self.effective_draws:,.0f}, and a few carry much of the weight."
            )
        return (
            f"EP is {self.grade}: importance sampling puts the log-likelihood {self.gap:+.3f} ± "
            f"{self.standard_error:.3f} from it, and moves the effects by {self.shift:.2f} sd."
        )


def settled_sites(fit: Fit) -> Sites:
    """Return EP's sites at the estimates of a vector's fit."""
    model = replace(fit._model, likelihood=EXACT)
    (sites,) = over_batches(fit._solver.data, lambda batch: batch.sites(model))
    sites.settle(model, fit._solution.theta[0], 0)
    return sites


def importance_sample(fit: Fit, rng: np.random.Generator) -> Sampling:
    """Weigh draws of the effects by each row's exact likelihood over its site."""
    if fit.shape[0] > _MOST_ROWS or not fit.converged:
        return Sampling(np.nan, np.nan, np.nan, np.nan, 0, 0.0, "unverified")
    sites, count = settled_sites(fit), int(np.clip(_WORK / fit.shape[0], _FEWEST, _MOST))
    field, rows, var = sites.field, sites.weight > 0, fit._solution.theta[0, -1]
    (tau, nu), weight, (mean, spread) = (
        sites.sites[:, rows],
        sites.weight[rows],
        field.margins()[:, rows],
    )
    # The log of the sites' integral under the prior.
    scale = field.log_det - field.condition(sites.weight, sites.sites)
    scale += np.einsum("i,i,i", weight, nu, mean)
    logs, sums = np.empty(count), np.zeros(mean.size)
    for span in chunks(count, max(1, (1 << 18) // max(fit.shape[0], field.factor.size))):
        apart = field.seen(field.factor.draws(span.stop - span.start, rng))[:, rows]
        f, x = mean + apart, np.tile(sites.rows.x[rows], len(apart))
        exact = EXACT.terms(x, (sites.eta[rows] + f).ravel(), var)[0].reshape(f.shape)
        before = logs[: span.start].max(initial=-np.inf)
        logs[span] = np.einsum("di,i->d", exact - f * (nu - tau * f / 2), weight)
        top = logs[: span.stop].max()
        sums = sums * np.exp(before - top) + np.einsum("d,di->i", np.exp(logs[span] - top), apart)
    shares: Floats = np.exp(logs - top)
    loglik, total = float(scale / 2 + top + np.log(shares.mean())), shares.sum()
    effective, gap = float(total**2 / (shares**2).sum()), loglik - float(fit._solution.value[0])
    error = float(shares.std() / shares.mean() / count**0.5)
    # The sampling error of the means is taken out.
    square = np.mean((sums / total) ** 2 / np.maximum(spread, 1e-100)) - 1 / effective
    shift = float(max(square, 0) ** 0.5)
    grade = "good" if abs(gap) + 2 * error < GOOD_GAP and shift < GOOD_SHIFT else "poor"
    sound = effective >= _LEAST_EFFECTIVE and shares.max() <= _HEAVIEST * total
    return Sampling(loglik, error, gap, shift, count, effective, grade if sound else "unverified")
