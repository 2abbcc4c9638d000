"""Pictures of fits and checks. Needs the ``plot`` extra.

Each function draws on the axes given, or on new ones, and returns them. Large inputs are sampled.
"""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vebpm_py._checking.checker import exact_under
from vebpm_py._checking.divergence import divergences
from vebpm_py._checking.goodness import GoodnessOfFit, goodness_of_fit
from vebpm_py._checking.reports import GOOD_OVERLAP, POOR_OVERLAP, ColumnsReport, Report
from vebpm_py._data.checks import check_count
from vebpm_py._data.effects.series import AR1
from vebpm_py._fit import both_fits
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.gaussian import GaussianPosterior
from vebpm_py._results.effects import FittedEffect
from vebpm_py._results.exact_fit import ExactFit
from vebpm_py._results.fits import Fit
from vebpm_py._results.mixture_fit import MixtureFit

__all__ = [
    "density",
    "levels",
    "prior",
    "profile",
    "report",
    "rootogram",
    "series",
    "shrinkage",
    "trace",
    "variances",
]

EXACT, VARIATIONAL, NEUTRAL = "#0072B2", "#D55E00", "#999999"
_MOST_TIMES = 3000


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _vector(fit: Fit) -> None:
    if len(fit.shape) != 1:
        raise ValueError("this plot shows one vector; pass fit.column(j) for a matrix")


def density(q: Posterior, p: Posterior, row: Any = 0, *, ax: Axes | None = None) -> Axes:
    """Draw one row's exact posterior density against q, and shade their overlap.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> prior = {"mean": 0, "var": 1}
    >>> density(vb.variational_posterior(0, **prior), vb.exact_posterior(0, **prior)).get_title()
    'overlap 96.2%, KL 0.0075'
    """
    ax = _axes(ax)
    q, p = ((side[row] if side.shape else side).compute() for side in (q, p))
    found = divergences(q, p)
    ends = np.nan_to_num([*q.interval(0.9995), *p.interval(0.9995)], neginf=0)
    mu = np.linspace(ends.min(), ends.max(), 400)
    for side, colour, label, style in ((p, EXACT, "exact", "-"), (q, VARIATIONAL, "q", "--")):
        if side.var > 0:
            ax.plot(mu, side.pdf(mu), style, color=colour, label=label)
        else:
            ax.axvline(side.mean, ls=style, color=colour, label=f"{label}: a point mass")
    if p.var > 0 and q.var > 0:
        ax.fill_between(mu, np.minimum(q.pdf(mu), p.pdf(mu)), color=NEUTRAL, alpha=0.3, lw=0)
    ax.set(
        xlabel="mu",
        ylabel="density",
        ylim=(0, None),
        title=f"overlap {found.overlap:.1%}, KL {found.kl_qp:.2g}",
    )
    ax.legend(frameon=False)
    return ax


def profile(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the profile log-likelihood of var against the ELBO, each maximised over the rest.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> len(profile(vb.fit_exact([0, 1, 0, 3, 12, 2, 0, 7])).lines)
    4
    """
    _vector(fit)
    ax = _axes(ax)
    curve = (fit if isinstance(fit, ExactFit) else both_fits(fit)[1]).profile()
    for values, colour, label in (
        (curve.loglik, EXACT, "log-likelihood"),
        (curve.elbo, VARIATIONAL, "ELBO"),
    ):
        if not np.isnan(values).all():
            drop = values - curve.loglik.max()
            ax.plot(curve.var, drop, color=colour, label=label)
            ax.plot(curve.var[drop.argmax()], drop.max(), "o", color=colour)
    ax.set(xlabel="prior variance", ylabel="nats below the maximum")
    ax.legend(frameon=False)
    return ax


def shrinkage(fit: Fit, *, level: float = 0.95, most: int = 300, ax: Axes | None = None) -> Axes:
    """Draw raw rates x / s against posterior rates with their intervals, for `most` rows or fewer.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> shrinkage(vb.fit_exact([0, 1, 0, 3, 12, 2, 0, 7])).get_xlabel()
    'raw rate x / s'
    """
    _vector(fit)
    ax, size = _axes(ax), fit.shape[0]
    # Draw from many rows along the order of their rates, so that rare high counts are seen.
    pool: Any = fit.posterior[:: -(-size // 20_000)].compute()
    x, log_s = (np.broadcast_to(values, pool.shape) for values in pool.observations.arrays[:2])
    exposed = np.flatnonzero(log_s > -np.inf)
    raw = x[exposed] * np.exp(-log_s[exposed])
    order = np.unique(raw + 1j * log_s[exposed], return_index=True)[1]
    chosen = order[np.unique(np.linspace(0, order.size - 1, most).round().astype(int))]
    rows, raw = pool[exposed[chosen]], raw[chosen]
    low, high = np.exp(rows.interval(level))
    ax.vlines(raw, low, high, color=EXACT, alpha=0.25, label=f"{100 * level:g}% interval")
    ax.plot(raw, rows.rate, ".", color=EXACT, label="posterior mean")
    positive = raw[raw > 0]
    if positive.size:
        line = np.geomspace(positive.min(), positive.max(), 50)
        ax.plot(line, line, color=NEUTRAL, lw=1, label="no shrinkage")
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())), linscale=0.5)
        ax.set_xlim(
            left=None
            if positive.size == raw.size
            else -0.15 * 10 ** np.floor(np.log10(positive.min()))
        )
        ax.set_yscale("log")
    ax.set(xlabel="raw rate x / s", ylabel="shrunken rate", title=f"{raw.size:,} of {size:,} rows")
    ax.legend(frameon=False)
    return ax


def levels(
    fit: Fit, name: Any = None, *, level: float = 0.95, most: int = 60, ax: Axes | None = None
) -> Axes:
    """Draw an effect's levels in order, each with its interval.

    `name` chooses among several effects. Of more than `most` levels, that many are shown: evenly
    by rank, with both extremes. Of an effect with slopes, the first coefficient is shown.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_exact([9, 14, 1, 2, 30, 21], effects={"site": vb.Groups(list("aabbcc"))})
    >>> [label.get_text() for label in levels(fit).get_yticklabels()]
    ['b', 'a', 'c']
    """
    check_count("most", most)
    effect = _chosen(fit, name, "levels", list(fit.effects))
    posterior = effect.posterior[:, 0] if len(effect.posterior.shape) > 1 else effect.posterior
    names, order = effect.levels, np.argsort(posterior.mean, kind="stable")
    chosen = order[np.unique(np.linspace(0, order.size - 1, most).round().astype(int))]
    shown, places = posterior[chosen], np.arange(chosen.size)
    low, high = shown.interval(level)
    ax, colour = _axes(ax), EXACT if fit.method != "variational" else VARIATIONAL
    ax.axvline(0, color=NEUTRAL, lw=1)
    ax.hlines(places, low, high, color=colour, alpha=0.5, label=f"{100 * level:g}% interval")
    ax.plot(shown.mean, places, "o", ms=3, color=colour, label="posterior mean")
    labels = [str(names[k])[:40] for k in chosen]
    ax.set_yticks(places, labels, parse_math=False, fontsize=min(10, 320 / chosen.size))
    ax.set_ylabel(str(effect.name), parse_math=False)
    title = f"{chosen.size:,} of {order.size:,} levels"
    ax.set(xlabel="effect on the log rate", ylim=(-1, chosen.size), title=title)
    ax.legend(frameon=False, loc="lower right")
    return ax


def _chosen(fit: Fit, name: Any, kind: str, names: list[Any]) -> FittedEffect:
    _vector(fit)
    if not names:
        raise ValueError(f"this fit has no {kind}; give it effects")
    if name not in names and (name is not None or len(names) > 1):
        raise ValueError(f"name must be one of the fit's {kind}, {names}, but is {name!r}")
    return fit.effects[names[0] if name is None else name]


def series(
    fit: Fit,
    name: Any = None,
    *,
    forecast: Any = None,
    by: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw an `AR1` effect over time, with its band and a forecast.

    If the fit has nothing else, the picture is of the rate, with the raw rates x / s.

    Parameters
    ----------
    fit : Fit
    name : str, optional
        Chooses among several series.
    forecast : int or array_like, optional
        How many median gaps to look ahead, or the times. The default is a tenth of the series.
    by : optional
        The label whose series to draw, if there is one for each. The default is the first.
    level : float
        Of the band.
    ax : Axes, optional

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_ep([1, 0, 2, 4, 9, 14, 12, 20], effects={"year": vb.AR1(range(8))})
    >>> series(fit, forecast=2).lines[1].get_xdata().tolist()
    [7, 8, 9]
    """
    import pandas as pd

    effect = _chosen(
        fit, name, "series", [k for k, own in fit.effects.items() if hasattr(own, "rho")]
    )
    every = effect._effect.levels
    if every.nlevels > 1:
        by = every[0][0] if by is None else by
    if by is not None and (every.nlevels == 1 or by not in every.get_level_values(0)):
        raise ValueError(f"the effect {effect.name!r} has no series by {by!r}")
    times = (
        every if by is None else every[every.get_level_values(0) == by].get_level_values(1)
    ).sort_values()
    ahead = _ahead(every.get_level_values(-1), times, forecast)
    past = times[np.unique(np.linspace(0, len(times) - 1, _MOST_TIMES).round().astype(int))]
    shown = past.append(ahead) if len(ahead) else past
    given = AR1(shown, None if by is None else [by] * len(shown))
    alone, ax = len(fit.effects) == 1 and not fit.coef_names, _axes(ax)
    posterior = (
        fit.posterior_for(0, 0, effects={effect.name: given})
        if alone
        else effect.posterior_for(given)
    )
    middle, low, high = (np.exp if alone else np.asarray)(
        [posterior.mean, *posterior.interval(level)]
    )
    places: Any = (shown.to_timestamp() if isinstance(shown, pd.PeriodIndex) else shown).to_numpy()
    places = places / np.timedelta64(1, "D") if places.dtype.kind == "m" else places
    colour, band = EXACT if fit.method != "variational" else VARIATIONAL, f"{100 * level:g}% band"
    for span, style, label in (
        (slice(len(past)), "-", "fitted"),
        (slice(len(past) - 1, None), "--", "forecast"),
    )[: 1 + bool(len(ahead))]:
        ax.plot(places[span], middle[span], style, color=colour, label=label)
        first = label == "fitted"
        ax.fill_between(
            places[span],
            low[span],
            high[span],
            color=colour,
            alpha=0.25 if first else 0.12,
            lw=0,
            label=band if first else None,
        )
    if alone:
        rows, coded = fit._solver.data.rows(), effect._effect
        at = np.append(past.get_indexer(every.get_level_values(-1)), -1)
        at[:-1][every.get_level_values(0) != by if by is not None else []] = -1
        seen = np.flatnonzero(rows.counted & (at[coded.codes] >= 0))
        seen = seen[:: -(-seen.size // _MOST_TIMES) or 1]
        raw = rows[seen].x * np.exp(-rows[seen].log_s)
        ax.plot(
            places[at[coded.codes[seen]]], raw, ".", ms=3, color=NEUTRAL, label="x / s", zorder=0
        )
    ax.set_xlabel(str(effect.name) + ("" if by is None else f", for {by}"), parse_math=False)
    ax.set_ylabel("rate" if alone else "effect on the log rate")
    ax.legend(frameon=False)
    return ax


def _ahead(every: Any, times: Any, forecast: Any) -> Any:
    """Return the times of a forecast."""
    import pandas as pd

    if np.ndim(forecast):
        ahead = pd.Index(forecast).sort_values()
        if len(ahead) and ahead[0] <= times[-1]:
            raise ValueError(f"the forecast's times must come after {times[-1]}, the series' last")
        return ahead
    steps = max(len(times) // 10, 1) if forecast is None else forecast
    if steps:
        check_count("forecast", steps)
    spaced = every.unique().sort_values()
    gaps = np.diff(spaced.asi8) if isinstance(spaced, pd.PeriodIndex) else spaced[1:] - spaced[:-1]
    gap = pd.Series(gaps).quantile(0.5, "lower")
    return pd.Index(
        [
            times[-1] + int(k) * gap
            for k in np.unique(np.linspace(1, steps, min(steps, 200)).round())
        ]
    )


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the objective at each step of the ascent.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> trace(vb.fit_variational([0, 1, 0, 3, 12, 2, 0, 7])).get_ylabel()
    'ELBO'
    """
    _vector(fit)
    ax, exact = _axes(ax), fit.method != "variational"
    ax.plot(fit.trace, "o-", color=EXACT if exact else VARIATIONAL)
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="log-likelihood" if exact else "ELBO")
    return ax


def prior(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the fitted prior: a normal's density, or a mixture's weights over the best normal.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> prior(vb.fit_mixture([0, 1, 0, 3, 12, 2, 0, 7])).get_xlabel()
    'mu'
    """
    _vector(fit)
    ax = _axes(ax)
    normal = (fit.normal if isinstance(fit, MixtureFit) else fit).prior
    curves = [("one normal", EXACT, np.ones(1), np.array([normal.mean]), np.array([normal.var]))]
    if isinstance(fit, MixtureFit):
        curves.append(
            (
                f"{fit.family} mixture",
                VARIATIONAL,
                fit.prior.weights,
                fit.prior.means,
                fit.prior.variances,
            )
        )
    for label, colour, weights, means, variances in curves:
        smooth = variances > 0
        if smooth.any():
            parts = GaussianPosterior(means[smooth], variances[smooth])
            mu = np.sort((parts.mean + parts.sd * np.linspace(-3.5, 3.5, 101)[:, None]).ravel())
            ax.plot(mu, parts.pdf(mu[:, None]) @ weights[smooth], color=colour, label=label)
        for weight, mean in zip(weights[~smooth], means[~smooth], strict=True):
            ax.axvline(mean, color=colour, ls="--", label=f"{label}: point mass of {weight:.0%}")
    at_zero = ", where every covariate is 0" * bool(fit.coef.size) + ", in the median level" * bool(
        fit.effects
    )
    ax.set(xlabel=f"mu{at_zero}", ylabel="prior density", ylim=(0, 1.2 * ax.get_ylim()[1]))
    ax.legend(frameon=False)
    return ax


def rootogram(found: GoodnessOfFit | Fit, *, ax: Axes | None = None) -> Axes:
    """Hang the observed frequencies from the expected ones; a good fit ends every bar near 0.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> len(rootogram(vb.goodness_of_fit(vb.fit_exact([0, 1, 0, 3, 1, 2]))).containers[0])
    4
    """
    found = found if isinstance(found, GoodnessOfFit) else goodness_of_fit(found)
    ax, places = _axes(ax), np.arange(found.counts.size)
    observed, expected = np.sqrt(found.observed), np.sqrt(found.expected)
    ax.bar(places, observed, bottom=expected - observed, color=NEUTRAL, alpha=0.6, label="observed")
    ax.plot(places, expected, ".-", color=EXACT, label="expected")
    ax.axhline(0, color="black", lw=0.8)
    every = -(-places.size // 10)
    ax.set_xticks(places[::every], found.labels[::every], rotation=30)
    pooled = np.flatnonzero(np.diff(found.counts, append=np.inf) > 1)[0]
    ax.axvspan(
        pooled - 0.5, places[-1] + 0.5, color=NEUTRAL, alpha=0.12, lw=0, label="pooled counts"
    )
    ax.set(xlabel="count", ylabel="square root of frequency")
    ax.use_sticky_edges = False
    ax.legend(frameon=False)
    return ax


def variances(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw each column's prior variance against its prior mean, for the fit of a matrix.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> variances(vb.fit_exact([[0, 9], [7, 3], [0, 8]])).get_ylabel()
    'prior variance'
    """
    ax = _axes(ax)
    ax.plot(fit.prior.mean, fit.prior.var, ".", ms=3, alpha=0.4, color=EXACT, rasterized=True)
    ax.set_yscale("symlog", linthresh=0.1)
    ax.set(xlabel="prior mean", ylabel="prior variance", ylim=(-0.01, None))
    return ax


def report(found: Report | ColumnsReport, *, figure: Figure | None = None) -> Figure:
    """Draw a report on one page, and return the figure. A matrix shows its worst column.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> len(report(vb.check(vb.fit_variational([0, 1, 0, 3, 12, 2, 0, 7]), rng=0)).axes)
    4
    """
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(10, 8), layout="constrained")
    title = found.verdict
    if isinstance(found, ColumnsReport):
        title += f" Below: the worst, {found.variational.column_names[found.ranking[0]]}."
        found = found.worst
    figure.suptitle(textwrap.fill(title, 110), fontsize=11, parse_math=False)
    worst, overlaps, likelihood, trick = figure.subplots(2, 2).flat
    fit, row = found.variational, found.rows[found.worst_rows[0]]
    density(found.q, exact_under(fit), row, ax=worst)
    worst.set_title(f"Worst row, {row}: {worst.get_title()}")

    overlap = found.divergences.overlap
    overlaps.hist(
        overlap[:: -(-overlap.size // 10**6)],
        np.linspace(min(overlap.min(), 0.85), 1, 61),
        color=EXACT,
        log=True,
    )
    for threshold, label, style in (
        (GOOD_OVERLAP, "good from here", ":"),
        (POOR_OVERLAP, "poor below here", "--"),
    ):
        overlaps.axvline(threshold, color="black", lw=1, ls=style, label=label)
    overlaps.set(xlabel="overlap of q and the exact posterior", ylabel="rows", title="All rows")
    overlaps.legend(framealpha=1)

    profile(found.exact, ax=likelihood).set_title("The prior's variance")

    kl = found.divergences.kl_qp[found.trick_rows]
    trick.axline((0, 0), slope=1, color=NEUTRAL, lw=1)
    trick.errorbar(kl, found.trick.kl, 2 * found.trick.standard_error, fmt="o", ms=4, color=EXACT)
    trick.set(
        xlabel="KL by quadrature",
        ylabel="KL by the trick, ± 2 std. errors",
        title="Two independent methods",
    )
    return figure
