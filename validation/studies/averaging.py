"""Whether averaged intervals cover, and what tests and sharing find."""

from typing import Any

import numpy as np
from scipy import special, stats

import vebpm_py as vb
from validation.markdown import print_table
from validation.simulate import two_groups

# Rows, mean, var and covariates.
SETTINGS = (
    (10, 0, 0.1, 0),
    (20, -1, 1, 0),
    (56, 1, 0.03, 0),
    (200, -1, 0.1, 0),
    (1000, -3, 0.5, 0),
    (30, 2, 4, 0),
    (30, 1, 0, 0),
    (30, 1, 0.5, 3),
)


def coverage(samples: int = 1000) -> None:
    """How often 95% intervals hold mu, among samples that have a count."""
    rows, rng = [], np.random.default_rng(0)
    for n, mean, var, k in SETTINGS:
        z = rng.normal(size=(n, k))
        s = np.exp(rng.normal(0, 0.7, (n, samples)))
        mu = rng.normal(mean, var**0.5, s.shape) + z.sum(axis=1, keepdims=True) * 0.3
        x = rng.poisson(s * np.exp(mu))
        seen = x.any(axis=0)
        fit = vb.fit_exact(x[:, seen], s[:, seen], covariates=z if k else None)
        cells, mu = [], mu[:20, seen]
        for posterior in (fit.plug_in_posterior, fit.posterior):
            covered = (abs(posterior[:20].cdf(mu) - 0.5) < 0.475).mean(axis=0)
            cells.append(f"{covered.mean():.1%} ± {covered.std() / covered.size**0.5:.1%}")
        rows.append([f"{n:,}", f"N({mean}, {var})", k, *cells])
    print_table(["Rows", "Prior", "Covariates", "Plug-in covers", "Averaged covers"], rows)


def size(samples: int = 10_000) -> None:
    """How often a test at the 5% level rejects a true null."""
    rows, rng = [], np.random.default_rng(0)
    for n, mean, sd in ((8, 4, 0.3), (8, 4, 1), (8, 0, 0.5), (8, 4, 0), (30, 1, 1), (200, -2, 1)):
        x = rng.poisson(np.exp(rng.normal(mean, sd, (n, samples))))
        fit = vb.fit_exact(x[:, x.any(axis=0)], covariates={"g": list("ab") * (n // 2)})
        wald = 2 * stats.norm.sf(abs(fit.coef / fit.standard_error.coef))[:, 0]
        rejected = (np.mean(p < 0.05) for p in (wald, fit.test("g[b]").pvalue))
        rows.append(
            [f"{n // 2} against {n // 2}", f"N({mean}, {sd**2:g})", *map("{:.1%}".format, rejected)]
        )
    print_table(["Rows", "Prior", "Wald", "`test`"], rows)


def _under_the_true_prior(x: Any, s: Any, group: Any) -> Any:
    """Average over the sds that `two_groups` draws from, with a fit at each."""
    z = np.linspace(-3.5, 3.5, 25)
    logs, tails = [], []
    for sd, log_weight in zip(0.3 * np.exp(0.4 * z), -(z**2) / 2, strict=True):
        fit = vb.fit_exact(x, s, covariates={"g": group}, var=sd**2)
        errors, pvalue = fit.standard_error, fit.test("g[b]").pvalue
        # The two groups' means are independent, which gives Laplace's determinant.
        volume = errors.mean * np.sqrt(errors.coef[:, 0] ** 2 - errors.mean**2)
        logs.append(log_weight + fit.loglik + np.nan_to_num(np.log(volume)))
        tails.append(np.where(fit.coef[:, 0] > 0, pvalue / 2, 1 - pvalue / 2))
    below = np.sum(special.softmax(logs, axis=0) * tails, axis=0)
    return 2 * np.minimum(below, 1 - below)


def fit_pydeseq2(x: Any, group: Any) -> Any:
    """Return its p-values, with its own size factors."""
    import pandas as pd
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.default_inference import DefaultInference
    from pydeseq2.ds import DeseqStats

    samples, options = (
        list(map(str, range(len(x)))),
        {"inference": DefaultInference(), "quiet": True},
    )
    counts = pd.DataFrame(x, samples, list(map(str, range(x.shape[1]))))
    data = DeseqDataSet(
        counts=counts, metadata=pd.DataFrame({"g": group}, samples), design="~g", **options
    )
    data.deseq2()
    found = DeseqStats(data, contrast=["g", "b", "a"], **options)
    found.summary()
    return found.results_df["pvalue"].to_numpy()


def sharing(seeds: int = 3) -> None:
    """Discoveries among 3,000 genes with 4 against 4 samples. It needs the ``benchmark`` group."""
    tallies: dict[str, list[Any]] = {}
    for seed in range(seeds):
        x, s, group, changed = two_groups(3000, seed)
        alone, shared = (
            vb.fit_exact(x, s, covariates={"g": group}, share=k) for k in (False, True)
        )
        pvalues = {
            "Wald": 2 * stats.norm.sf(abs(alone.coef / alone.standard_error.coef))[:, 0],
            "`test`": alone.test("g[b]").pvalue,
            "`test`, sharing": shared.test("g[b]").pvalue,
            "The true prior": _under_the_true_prior(x, s, group),
            "pydeseq2": fit_pydeseq2(x, group),
        }
        for name, p in pvalues.items():
            found = stats.false_discovery_control(np.nan_to_num(p, nan=1).clip(0, 1)) < 0.1
            tally = np.sum(found & changed), np.mean(~changed[found]), np.mean(p[~changed] < 0.05)
            tallies.setdefault(name, []).append(tally)
    means = {name: np.mean(own, axis=0) for name, own in tallies.items()}
    print_table(
        ["Method", "True discoveries at q < 0.1", "False among discoveries", "Nulls with p < 0.05"],
        [[name, f"{a:.0f}", f"{b:.1%}", f"{c:.1%}"] for name, (a, b, c) in means.items()],
    )
