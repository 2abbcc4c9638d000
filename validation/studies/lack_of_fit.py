"""How often `goodness_of_fit` rejects at the 5% level, when the model is right and when not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import vebpm_py as vb
from validation.markdown import print_row, print_table
from validation.simulate import counts, regression

Setting = Callable[[np.random.Generator], vb.Fit]
exact = partial(vb.fit_exact, threads=1)


def _normal(n: int, mean: float, var: float, fit: Any = exact, exposures: bool = True) -> Setting:
    return lambda rng: fit(*counts(n, mean, var, exposures=exposures, seed=rng))


def _covariates(n: int, rng: np.random.Generator) -> vb.Fit:
    x, s, z = regression(n, rng)
    return exact(x, s, covariates=z)


def _table(x: Any, _: None) -> vb.Fit:
    values, frequencies = np.unique(x, return_counts=True)
    return exact(values, weights=frequencies)


def _positive(x: Any, s: Any, zero_truncated: bool = True) -> vb.Fit:
    return exact(x[x > 0], s[x > 0], zero_truncated=zero_truncated)


def _ranges(x: Any, s: Any) -> vb.Fit:
    low = np.where(x < 3, 0, x.clip(max=12))
    return exact(low, s, upper=np.select([x < 3, x >= 12], [2, np.inf], x))


def _rates(n: int, log_s: float, draw: Any) -> Setting:
    def fit(rng: np.random.Generator) -> vb.Fit:
        s = np.exp(rng.normal(log_s, 1, n))
        return exact(rng.poisson(s * np.exp(draw(rng, n))), s)

    return fit


mixture = partial(vb.fit_mixture, threads=1)
RIGHT: dict[str, Setting] = {
    "25 rows, N(1, 0.5)": _normal(25, 1, 0.5),
    "100 rows, N(0, 1)": _normal(100, 0, 1),
    "300 rows, N(0, 1), equal exposures": _normal(300, 0, 1, exposures=False),
    "100 rows, N(1, 0)": _normal(100, 1, 0),
    "2,000 sparse rows, N(-4, 2)": _normal(2000, -4, 2),
    "336 large counts, N(6, 0.06)": _normal(336, 6, 0.06),
    "30 rows, four covariates": partial(_covariates, 30),
    "300 rows, four covariates": partial(_covariates, 300),
    "10,000 rows as weights, N(0, 1)": _normal(10_000, 0, 1, _table, exposures=False),
    "100 rows less their zeros, truncated": _normal(100, 0, 1, _positive),
    "300 rows with ranges 0-2 and 12+": _normal(300, 1, 1, _ranges),
    "100 rows, scale mixture": _normal(100, 0, 1, mixture),
    "100 rows, nonparametric mixture": _normal(100, 0, 1, partial(mixture, family="nonparametric")),
}
WRONG: dict[str, Setting] = {
    "two rates": _rates(336, 6, lambda rng, n: rng.choice([-0.25, 0.25], n)),
    "heavy tails": _rates(336, 6, lambda rng, n: 0.2 * rng.standard_t(3, n).clip(-25, 25)),
    "skewed rates": _rates(336, 6, lambda rng, n: np.log(rng.gamma(2, 1, n))),
    "a fifth of rates at 0": _rates(336, 2, lambda rng, n: -50.0 * (rng.random(n) < 0.2)),
    "forgotten truncation": _normal(336, 1, 1, partial(_positive, zero_truncated=False)),
}


def rejected(setting: Setting, samples: int) -> float:
    fits = (setting(np.random.default_rng(seed)) for seed in range(samples))
    return float(np.mean([vb.goodness_of_fit(fit).pvalue < 0.05 for fit in fits]))


def _report(settings: dict[str, Setting], samples: int) -> None:
    print_table(["Data", "Rejected at 5%"])
    for name, setting in settings.items():
        print_row(name, f"{rejected(setting, samples):.1%}")


def size(samples: int = 100) -> None:
    """The model is right."""
    _report(RIGHT, samples)


def power(samples: int = 150) -> None:
    """One normal is wrong."""
    _report(WRONG, samples)
