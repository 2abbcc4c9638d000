"""Every public function at three sizes, and every kind of input, to find the worst gaps."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from anndata import AnnData
from matplotlib.figure import Figure
from scipy import sparse

import vebpm_py as vb
from validation.benchmarks.timing import SIZES, best, duration, header, with_moments
from validation.simulate import counts
from vebpm_py import anndata, plots


def _jobs(n: int, seed: int) -> dict[str, Callable[[], object]]:
    x, s = counts(n, -0.5, 1.7, seed=seed)
    z, prior = np.random.default_rng(seed).normal(size=(n, 2)), {"mean": -0.5, "var": 1.7}
    exact, variational = vb.fit_exact(x, s), vb.fit_variational(x, s)
    other = vb.GaussianPosterior(variational.posterior.mean, variational.posterior.var)
    mixture, report = vb.fit_mixture(x, s, family="nonparametric"), vb.check(variational, rng=0)
    marginal, seen = vb.PoissonLogNormal(**prior, s=s), x > 0
    matrix = sparse.csr_matrix(x.reshape(-1, 10 if n < 10**6 else 1000))
    inputs = {
        "lists": (x.tolist(), s.tolist()),
        "int32": (x.astype(np.int32), s),
        "float32": (x.astype(np.float32), s.astype(np.float32)),
        "pandas": (pd.Series(x), pd.Series(s)),
        "polars": (pl.Series(x), pl.Series(s)),
    }

    def p() -> vb.ExactPosterior:
        return vb.exact_posterior(x, s, **prior)

    return {
        "fit_variational": with_moments(vb.fit_variational, x, s),
        "fit_exact": with_moments(vb.fit_exact, x, s),
        **{
            f"fit_exact, {kind}": with_moments(vb.fit_exact, *data) for kind, data in inputs.items()
        },
        "fit_exact, two covariates": with_moments(vb.fit_exact, x, s, covariates=z),
        "fit_exact, zero-truncated": with_moments(
            vb.fit_exact, x[seen], s[seen], zero_truncated=True
        ),
        "fit_exact, censored at 10": with_moments(
            vb.fit_exact, x.clip(max=10), s, censored=x >= 10
        ),
        "fit_mixture, scale": with_moments(vb.fit_mixture, x, s),
        "fit_mixture, nonparametric": with_moments(vb.fit_mixture, x, s, family="nonparametric"),
        "anndata.fit": lambda: anndata.fit(AnnData(matrix)),
        "confidence_interval": exact.confidence_interval,
        "overdispersion_test": exact.overdispersion_test,
        "profile": exact.profile,
        "summary": lambda: replace(exact).summary(),
        "posterior.to_frame": lambda: replace(exact).posterior.to_frame(),
        "variational_posterior, elbo": lambda: vb.variational_posterior(x, s, **prior).elbo,
        "exact_posterior, log_marginal": lambda: p().log_marginal,
        "exact_posterior, rate": lambda: p().rate,
        "exact_posterior, pdf": lambda: p().pdf(0),
        "exact_posterior, sf": lambda: p().sf(0),
        "exact_posterior, interval": lambda: p().interval(),
        "exact_posterior, sample": lambda: p().sample(rng=0),
        "exact_posterior, a var per row": lambda: vb.exact_posterior(x, s, mean=0, var=s).mean,
        "mixture posterior, sf": lambda: mixture.posterior.sf(0),
        "mixture posterior, interval": mixture.posterior.interval,
        "PoissonLogNormal, logpmf": lambda: marginal.logpmf(x),
        "PoissonLogNormal, cdf": lambda: marginal.cdf(x),
        "PoissonLogNormal, ppf": lambda: marginal.ppf(0.9),
        "PoissonLogNormal, sample": lambda: marginal.sample(rng=0),
        "divergences, any Gaussian": lambda: vb.divergences(other, exact.plug_in_posterior),
        "poisson_trick, n draws": lambda: vb.poisson_trick(
            lambda k, rng: rng.normal(size=k), replicates=n // 10
        ),
        "poisson_trick_kl, 10 rows": lambda: vb.poisson_trick_kl(
            other[:10], exact.plug_in_posterior[:10]
        ),
        "check": lambda: vb.check(variational, rng=0),
        "goodness_of_fit": lambda: vb.goodness_of_fit(exact),
        "goodness_of_fit, pvalue": lambda: vb.goodness_of_fit(exact).pvalue,
        "goodness_of_fit, residuals": lambda: vb.goodness_of_fit(exact).residuals,
        "plots.shrinkage": lambda: plots.shrinkage(exact, ax=Figure().subplots()),
        "plots.report": lambda: plots.report(report, figure=Figure()),
    }


def run(options: Namespace) -> None:
    times: dict[str, list[Any]] = {}
    for n in SIZES:
        for name, job in _jobs(n, options.seed + 1).items():
            times.setdefault(name, []).append(duration(best(job, 4, budget=1 if n > 10**6 else 20)))
    header("Call, all s different", *(f"n = {n:,}" for n in SIZES))
    for name, cells in times.items():
        print(f"| {name} | {' | '.join(cells)} |")
