"""EP fits of series, maps, crossed groups and slopes: coverage, and sparse series."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import vebpm_py as vb
from validation.markdown import print_row, print_table
from validation.simulate import ar1, around, grid_car, grid_pairs

ep = partial(vb.fit_ep, threads=1)
AHEAD = 5
NEW_COUNTS = 20


class Sample(NamedTuple):
    """The fit's arguments, each row's sum of effects, each effect's levels, and future effects."""

    model: dict[str, Any]
    shift: Any
    levels: dict[str, Any]
    future: Any = None


def _series(n: int, rho: float, rng: np.random.Generator) -> Sample:
    b = 0.5**0.5 * ar1(rng, n, rho)
    future = rng.normal(rho**AHEAD * b[-1], (0.5 * (1 - rho ** (2 * AHEAD))) ** 0.5, NEW_COUNTS)
    return Sample({"effects": {"t": vb.AR1(np.arange(n))}}, b, {"t": b}, future)


def _map(side: int, rng: np.random.Generator) -> Sample:
    b = 0.5**0.5 * grid_car(rng, side)
    return Sample(
        {"effects": {"a": vb.Neighbours(np.arange(b.size), grid_pairs(side))}}, b, {"a": b}
    )


def _crossed(rng: np.random.Generator) -> Sample:
    i, j = np.divmod(np.arange(200), 10)
    a, b = rng.normal(0, 0.5**0.5, 20), rng.normal(0, 0.5**0.5, 10)
    return Sample(
        {"effects": {"a": vb.Groups(i), "b": vb.Groups(j)}}, a[i] + b[j], {"a": a, "b": b}
    )


def _slopes(rng: np.random.Generator) -> Sample:
    g, z = np.arange(200) // 10, rng.normal(size=(200, 1))
    b = rng.multivariate_normal([0, 0], [[0.5, 0.125], [0.125, 0.125]], 20, method="cholesky")
    model = {"effects": {"g": vb.Groups(g, slopes=z)}, "covariates": z}
    return Sample(model, b[g, 0] + (0.3 + b[g, 1]) * z[:, 0], {"g": b})


# Each has its mean, how to draw it, and how many samples.
COVERED: dict[str, tuple[float, Callable[[np.random.Generator], Sample], int]] = {
    "Series of 40, rho 0.8": (1, partial(_series, 40, 0.8), 200),
    "Series of 500, rho 0.9": (0, partial(_series, 500, 0.9), 200),
    "Series of 500, rho 0.95": (-2, partial(_series, 500, 0.95), 200),
    "Map of 8 by 8": (1, partial(_map, 8), 200),
    "Map of 15 by 15": (0, partial(_map, 15), 200),
    "20 by 10 crossed levels": (0, _crossed, 200),
    "20 groups of 10, with slopes": (0, _slopes, 200),
}


def _plug_in_forecast(fit: Any) -> Any:
    """Carry the last time's plug-in posterior forward, under the estimates."""
    effect = fit.effects["t"]
    last, kept = effect.plug_in_posterior[-1:], np.nan_to_num(effect.rho) ** AHEAD
    var = kept**2 * last.var[0] + (1 - kept**2) * effect.var
    return vb.PoissonLogNormal(mean=fit.prior.mean + kept * last.mean[0], var=fit.prior.var + var)


def _covered(rng: np.random.Generator, mean: float, sample: Sample) -> list[float]:
    """Return whether it converged, then the averaged and plug-in coverage of each quantity."""
    x, s, mu = around(rng, mean + sample.shift, 0.2)
    fit, rows = ep(x, s, **sample.model), np.s_[:: x.size // 40]
    kinds = "posterior", "plug_in_posterior"
    cdfs = [getattr(fit, kind)[rows].cdf(mu[rows]) for kind in kinds]
    for kind in kinds:
        own = [getattr(fit.effects[name], kind).cdf(b) for name, b in sample.levels.items()]
        cdfs.append(np.concatenate(own, axis=None))
    if sample.future is not None:
        new = rng.poisson(np.exp(rng.normal(mean + sample.future, 0.2**0.5)))
        u = rng.random(new.shape)  # A count's interval is randomised, so that 95% is attainable.
        forecast = fit.predictive(effects={"t": [x.size - 1 + AHEAD]})
        cdfs += [own.cdf(new) - u * own.pmf(new) for own in (forecast, _plug_in_forecast(fit))]
    return [fit.converged, *(np.mean(abs(cdf - 0.5) < 0.475) for cdf in cdfs)]


def coverage() -> None:
    """How often 95% intervals cover, averaged and, in brackets, plug-in."""
    names = "Rows' mu", "Levels' effects", f"A count {AHEAD} steps ahead"
    print_table(["Setting", "Mean", "Converged", *names])
    for seed, (name, (mean, draw, samples)) in enumerate(COVERED.items()):
        rngs = (np.random.default_rng([seed, j]) for j in range(samples))
        converged, *found = np.transpose([_covered(rng, mean, draw(rng)) for rng in rngs])
        shown = [f"{100 * share.mean():.1f} ± {100 * stats.sem(share):.1f}" for share in found]
        cells = [f"{a} ({p})" for a, p in zip(shown[::2], shown[1::2], strict=True)]
        print_row(name, mean, f"{converged.sum():.0f} of {samples}", *[*cells, ""][:3])


def in_r(package: str, script: str, x: Any, s: Any) -> Any:
    """Run R on the data frame ``d`` of x, s and i from 1, and return the numbers that it prints.

    Without R or the package, say so and return None.
    """
    setup = f"if (!require({package})) quit(status = 3); d <- read.csv('stdin')"
    table = "x,s,i\n" + "".join(f"{x[i]},{s[i]},{i + 1}\n" for i in range(x.size))
    if shutil.which("Rscript"):
        command = ["Rscript", "-e", setup, "-e", " ".join(script.split())]
        done = subprocess.run(command, input=table, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return np.array(done.stdout.split(), dtype=float)
        if done.returncode != 3:
            raise RuntimeError(done.stderr)
    print(f"\n{package} is skipped: it needs Rscript on the PATH, with that package.")
    return None


GLMMTMB = """
    d$t <- factor(d$i); d$all <- factor(1);
    fit <- glmmTMB(x ~ offset(log(s)) + ar1(t + 0 | all) + (1 | i), d, poisson);
    theta <- getME(fit, 'theta');
    cat(theta[2] / sqrt(1 + theta[2]^2), exp(2 * theta[c(1, 3)]))
"""


def _estimates(method: Callable[..., Any], x: Any, s: Any) -> list[float]:
    fit = method(x, s, effects={"t": vb.AR1(np.arange(x.size))}, threads=1)
    return [fit.effects["t"].rho, fit.effects["t"].var, fit.prior.var]


def _quartiles(name: str, estimates: Any) -> None:
    quartiles = np.nanquantile(estimates, [0.5, 0.25, 0.75], axis=0).T
    cells = ("{:.3f} ({:.3f} to {:.3f})".format(*each) for each in quartiles)
    print_row(name, len(estimates), *cells, np.sum(~(np.array(estimates)[:, 0] > 0.9)))


def sparse_series(samples: int = 200, peer_samples: int = 10) -> None:
    """The median and quartiles of the estimates, for 2,000 points at mean -3."""
    for seed, var in enumerate((0.3, 1)):
        rngs = (np.random.default_rng([seed, j]) for j in range(samples))
        data = [around(rng, ar1(rng, 2000, 0.98) - 3, var)[:2] for rng in rngs]
        names = "rho (0.98)", "Series' variance (1)", f"Rows' variance ({var:g})"
        print_table(["Method", "Samples", *names, "rho below 0.9"])
        ours = [_estimates(vb.fit_ep, *each) for each in data]
        _quartiles("`fit_ep`", ours)
        _quartiles("`fit_variational`", [_estimates(vb.fit_variational, *each) for each in data])
        if (first := in_r("glmmTMB", GLMMTMB, *data[0])) is not None:
            rest = (in_r("glmmTMB", GLMMTMB, *each) for each in data[1:peer_samples])
            _quartiles("`fit_ep`", ours[:peer_samples])
            _quartiles("glmmTMB", [first, *rest])
