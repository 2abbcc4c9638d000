"""Mixtures on simulated rates: the error of their means, and how often their intervals cover."""

from typing import Any

import numpy as np
from scipy import stats

import vebpm_py as vb
from validation.markdown import print_row, print_table

N, SEEDS = 40_000, 5
FAMILIES = "scale", "nonparametric"
GRID = np.linspace(-14, 12, 1301)

# Each truth is a probability on the grid, so that the best possible answer is a plain sum.
_DENSITIES = {
    "spike and slab": 0.2 * 0.02 * stats.norm.pdf(GRID, 1, 1.5) + 0.8 * np.isclose(GRID, 1),
    "bimodal": stats.norm.pdf(GRID, 0, 0.3) + stats.norm.pdf(GRID, 2.5, 0.3),
    "bimodal, low counts": stats.norm.pdf(GRID, -2, 0.5) + stats.norm.pdf(GRID, 2, 0.5),
    "gamma rates, shape 2": stats.loggamma.pdf(GRID, 2),
    "heavy-tailed, t(3)": stats.t.pdf(GRID, 3, 1, 0.6),
}


def _ratios(prior: Any, seed: int) -> list[float]:
    rng = np.random.default_rng(seed)
    mu, s = rng.choice(GRID, N, p=prior), np.exp(rng.normal(0, 0.7, N))
    x = rng.poisson(s * np.exp(mu))
    log_likelihood = x[:, None] * GRID - s[:, None] * np.exp(GRID)
    joint = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True)) * prior
    least = np.mean((joint @ GRID / joint.sum(axis=1) - mu) ** 2)
    fits = (
        vb.fit_exact(x, s, threads=1),
        *(vb.fit_mixture(x, s, family=family, threads=1) for family in FAMILIES),
    )
    return [np.mean((fit.posterior.mean - mu) ** 2) / least for fit in fits]


def errors() -> None:
    """Mean squared error in excess of the true prior's: the mean and the worst of five seeds."""
    rows = []
    for name, density in _DENSITIES.items():
        excess = np.array([_ratios(density / density.sum(), seed) for seed in range(SEEDS)]) - 1
        rows.append([name, *(f"{column.mean():.1%} ({column.max():.1%})" for column in excess.T)])
    print_table(["Truth", "One normal", *FAMILIES], rows)


TRUTHS = {
    "normal, N(0, 1)": lambda rng, n: rng.normal(0, 1, n),
    "narrow normal, N(1, 0.1)": lambda rng, n: rng.normal(1, 0.1**0.5, n),
    "heavy-tailed, t(3)": lambda rng, n: 1 + 0.6 * rng.standard_t(3, n).clip(-25, 25),
    "two peaks": lambda rng, n: rng.normal(rng.choice([0, 2.5], n), 0.3),
    "two peaks, low counts": lambda rng, n: rng.normal(rng.choice([-2, 2], n), 0.5),
}


def covered(truth: str, family: str, n: int, samples: int) -> Any:
    """Return the share of rows in their 95% intervals: by `posterior`, then by the plug-in."""
    shares = []
    for seed in range(samples):
        rng = np.random.default_rng([7000, n, seed])
        mu, s = TRUTHS[truth](rng, n), np.exp(rng.normal(0, 0.7, n))
        fit = vb.fit_mixture(rng.poisson(s * np.exp(mu)), s, family=family, threads=1)
        both = fit.posterior, fit.plug_in_posterior
        shares.append([np.mean(abs(posterior.cdf(mu) - 0.5) < 0.475) for posterior in both])
    return np.mean(shares, axis=0)


def coverage() -> None:
    """How often 95% intervals cover mu; in brackets, the plug-in posterior's."""
    sizes = {50: 100, 500: 30}  # Rows, and samples.
    print_table(["Truth", *(f"{family}, n = {n}" for n in sizes for family in FAMILIES)])
    for truth in TRUTHS:
        shares = (covered(truth, family, *size) for size in sizes.items() for family in FAMILIES)
        print_row(truth, *(f"{widened:.1%} ({plug_in:.0%})" for widened, plug_in in shares))
