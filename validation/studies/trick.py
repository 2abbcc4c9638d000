"""The Poisson trick: its bias and variance, and its agreement with quadrature."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import vebpm_py as vb
from validation.markdown import print_table

THETA = 1.0


def _normal(sd: float) -> Any:
    return lambda size, rng: rng.normal(THETA, sd, size)


def bias_and_variance() -> Figure:
    """The naive exp(estimate) against the trick, and measured against predicted variance."""
    figure, rng = Figure(figsize=(11, 4.2), layout="constrained"), np.random.default_rng(0)
    bias, spread = figure.subplots(1, 2)
    sds = np.linspace(0.25, 3, 12)
    naive = [np.exp(_normal(sd)((200_000, 10), rng).mean(axis=1) - THETA).mean() for sd in sds]
    trick = [
        vb.poisson_trick(_normal(sd), 10, None, 200_000, rng).value / np.exp(THETA) for sd in sds
    ]
    bias.plot(sds, naive, "o-", label="exp(mean of 10 draws)")
    bias.plot(sds, trick, "o-", label="Poisson trick, lam = 10")
    bias.set(xlabel="sd of one draw", ylabel="mean estimate / exp(theta)")
    bias.legend(frameon=False)
    print(
        f"At sd 3 the naive estimate is {naive[-1]:.2f} times the truth; "
        f"the trick is within {np.max(np.abs(np.subtract(trick, 1))):.1%} at every sd."
    )

    errors = []
    for lam in (2, 5, 10, 30):
        shifts = THETA - lam + np.sqrt(lam) * np.linspace(-1, 1, 9)
        measured = [
            vb.poisson_trick(_normal(1), lam, c, 200_000, rng).estimates.var() for c in shifts
        ]
        predicted = vb.poisson_trick_variance(THETA, 1, lam, shifts)
        (line,) = spread.semilogy(shifts - THETA + lam, predicted, label=f"lam = {lam}")
        spread.plot(shifts - THETA + lam, measured, "o", color=line.get_color())
        errors.extend(abs(measured / predicted - 1))
    spread.set(xlabel="c - (theta - lam)", ylabel="variance: measured (dots), predicted (lines)")
    spread.legend(frameon=False)
    print(
        f"Measured against predicted variance: "
        f"median error {np.median(errors):.1%}, largest {max(errors):.1%}."
    )
    return figure


def against_quadrature() -> Figure:
    """p(x) by the trick and by a fixed 20-node Gauss-Hermite rule, against this quadrature."""
    x = np.array([0, 1, 2, 3, 5, 8, 11, 15, 20, 30, 50, 100])
    nodes, weights = np.polynomial.hermite.hermgauss(20)
    figure, rows = Figure(figsize=(11, 4.2), layout="constrained"), []
    for ax, var in zip(figure.subplots(1, 2, sharey=True), (1, 10), strict=True):
        q, p = (make(x, mean=0, var=var) for make in (vb.variational_posterior, vb.exact_posterior))
        trick = vb.poisson_trick_kl(q, p, 200_000, rng=var)
        fixed = (
            stats.poisson.pmf(x[:, None], np.exp(np.sqrt(2 * var) * nodes))
            @ weights
            / np.sqrt(np.pi)
        )
        fixed_error, trick_error = (
            abs(fixed / np.exp(p.log_marginal) - 1),
            abs(np.expm1(trick.log_marginal - p.log_marginal)),
        )
        ax.semilogy(fixed_error, "o-", label="fixed 20-node rule")
        ax.semilogy(trick_error, "o", label="Poisson trick")
        ax.semilogy(
            2 * trick.standard_error, ":", color="black", label="2 std. errors of the trick"
        )
        ax.set_xticks(range(x.size), x)
        ax.set(
            title=f"prior N(0, {var})",
            xlabel="x",
            ylabel="relative difference from quadrature in p(x)",
        )
        ax.legend(frameon=False)
        z = abs(trick.log_marginal - p.log_marginal) / trick.standard_error
        rows.append(
            [
                var,
                f"{trick_error.max():.1e}",
                f"{z.max():.1f}",
                f"{fixed_error[8]:.0%}",
                f"{fixed_error.max():.0%}",
            ]
        )
    print_table(
        [
            "var",
            "Trick, largest error",
            "In std. errors",
            "20 nodes at x = 20",
            "20 nodes, largest error",
        ],
        rows,
    )
    return figure
