"""The Gaussian q against the exact posterior, with Laplace's approximation beside it."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import vebpm_py as vb
from validation.markdown import print_table
from validation.simulate import counts
from vebpm_py import plots


def laplace(x: Any, mean: Any, var: Any) -> tuple[vb.GaussianPosterior, Any]:
    """Return the Gaussian at the posterior mode, and its estimate of log p(x), for s = 1."""
    w = special.wrightomega(np.log(var) + mean + var * x)
    mode = np.log(w / var)
    log_marginal = (
        stats.poisson.logpmf(x, w / var) - (mode - mean) ** 2 / (2 * var) - np.log1p(w) / 2
    )
    return vb.GaussianPosterior(mode, var / (1 + w)), log_marginal


def panels() -> Figure:
    """Counts 0 to 11 under N(0, 1), and the likelihood of the variance at n = 1,000."""
    figure = Figure(figsize=(12, 10), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=[3, 1.3])
    q, p = (
        make(np.arange(12), mean=0, var=1)
        for make in (vb.variational_posterior, vb.exact_posterior)
    )
    for x, ax in enumerate(top.subplots(3, 4).flat):
        plots.density(q, p, x, ax=ax).set_title(f"x = {x}: {ax.get_title()}", fontsize=10)
    x, _ = counts(1000, 0, 1, exposures=False)
    fit = vb.fit_exact(x, mean=0)
    plots.profile(fit, ax=bottom.subplots()).set_title("n = 1,000 from N(0, 1), mean held at 0")
    found = vb.divergences(q, p)
    print(
        f"Overlap {found.overlap.min():.3f} to {found.overlap.max():.3f}; "
        f"KL at most {found.kl_qp.max():.4f}."
    )
    print(
        f"var: exact {fit.prior.var:.3f}, "
        f"variational {vb.fit_variational(x, mean=0).prior.var:.3f}."
    )
    return figure


def report() -> Figure:
    """The checker's report on the doctor visits, which the README shows."""
    x = np.loadtxt(
        Path(__file__).parents[1] / "data" / "doctor_visits.csv",
        delimiter=",",
        skiprows=1,
        usecols=0,
    )
    found = vb.check(vb.fit_variational(x), rng=0)
    print(found.verdict)
    return plots.report(found, figure=Figure(figsize=(10, 7), layout="constrained"))


def divergence_map() -> Figure:
    """KL and overlap over the count, and the prior's mean and variance."""
    mean, var = np.linspace(-8, 6, 57), np.geomspace(0.03, 100, 45)[:, None]
    figure, rows = Figure(figsize=(13, 10), layout="constrained"), []
    axes = figure.subplots(4, 4, sharex=True, sharey=True)
    for column, x in zip(axes.T, (0, 1, 5, 50), strict=True):
        p = vb.exact_posterior(x, mean=mean, var=var)
        gaussians = {
            "variational": vb.variational_posterior(x, mean=mean, var=var),
            "Laplace": laplace(x, mean, var)[0],
        }
        found = {name: vb.divergences(q, p) for name, q in gaussians.items()}
        for k, (name, apart) in enumerate(found.items()):
            kl = column[k].pcolormesh(
                mean, var[:, 0], apart.kl_qp.clip(1e-4, 1), norm=LogNorm(1e-4, 1), cmap="magma_r"
            )
            overlap = column[2 + k].pcolormesh(
                mean, var[:, 0], apart.overlap, norm=Normalize(0.75, 1)
            )
            column[k].set(title=f"x = {x}, {name}: KL", yscale="log")
            column[2 + k].set(title=f"x = {x}, {name}: overlap")
        rows.append(
            [
                x,
                *(f"{d.kl_qp.max():.2g}" for d in found.values()),
                *(f"{d.overlap.min():.3f}" for d in found.values()),
            ]
        )
    figure.colorbar(kl, ax=axes[:2], label="KL(q || p), nats", extend="both")
    figure.colorbar(overlap, ax=axes[2:], label="overlap", extend="min")
    figure.supxlabel("prior mean"), figure.supylabel("prior variance")
    print_table(
        ["x", "Largest KL, variational", "Laplace", "Least overlap, variational", "Laplace"], rows
    )
    return figure


def _population(mean: float, var: float) -> tuple[Any, Any]:
    """Return counts and weights that stand for infinitely many rows.

    Past 2,000 the pmf is smooth, so sparse counts with trapezoid weights replace the sum.
    """
    x = np.unique(np.append(np.arange(2000), np.geomspace(2000, 1e9, 1500).round()))
    return x, vb.PoissonLogNormal(mean, var).pmf(x) * np.gradient(x)


def _laplace_var(x: Any, weights: Any, mean: float, var: float) -> float:
    def loss(theta: Any) -> float:
        return float(-weights @ laplace(x, theta[0], np.exp(theta[1]))[1])

    options = {"xatol": 1e-5, "fatol": 1e-13}
    return float(
        np.exp(
            optimize.minimize(loss, [mean, np.log(var)], method="Nelder-Mead", options=options).x[1]
        )
    )


def bias_map() -> Figure:
    """Each method's estimate of var over the true var, at infinite n and s = 1."""
    means, variances = [-4, -2, 0, 2], [0.1, 0.5, 1, 2, 4]
    ratios = np.empty((3, len(means), len(variances)))
    for i, j in np.ndindex(ratios.shape[1:]):
        x, weights = _population(means[i], variances[j])
        fitted = [fit(x, weights=weights).prior.var for fit in (vb.fit_variational, vb.fit_exact)]
        ratios[:, i, j] = (
            np.array([*fitted, _laplace_var(x, weights, means[i], variances[j])]) / variances[j]
        )
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    for ax, name, ratio in zip(
        figure.subplots(1, 3), ("variational", "exact", "Laplace"), ratios, strict=True
    ):
        ax.imshow(ratio, aspect="auto", cmap="RdBu_r", norm=LogNorm(0.4, 2.5))
        for (i, j), value in np.ndenumerate(ratio):
            ax.text(
                j,
                i,
                f"{value:.3f}",
                ha="center",
                va="center",
                color="black" if 0.55 < value < 1.8 else "white",
            )
        ax.set_xticks(range(len(variances)), variances), ax.set_yticks(range(len(means)), means)
        ax.set(title=f"{name}: estimated var / true var", xlabel="true var", ylabel="true mean")
        print(f"{name}: {ratio.min():.3f} to {ratio.max():.3f}")
    return figure
