"""The error of each fit's posterior mean of mu, against that under the true prior."""

from typing import Any

import numpy as np
from scipy import stats

import vebpm_py as vb
from validation.markdown import print_table

N, SEEDS = 40_000, 5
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
        vb.fit_exact(x, s),
        *(vb.fit_mixture(x, s, family=family) for family in ("scale", "nonparametric")),
    )
    return [np.mean((fit.posterior.mean - mu) ** 2) / least for fit in fits]


def errors() -> None:
    """Mean squared error in excess of the true prior's: the mean and the worst of five seeds."""
    rows = []
    for name, density in _DENSITIES.items():
        excess = np.array([_ratios(density / density.sum(), seed) for seed in range(SEEDS)]) - 1
        rows.append([name, *(f"{column.mean():.1%} ({column.max():.1%})" for column in excess.T)])
    print_table(["Truth", "One normal", "scale", "nonparametric"], rows)
