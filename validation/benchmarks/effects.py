"""EP fits of series, crossed groups and maps: in floors, and beside gpboost and R's mgcv."""

import contextlib
import io
from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np

import vebpm_py as vb
from validation.benchmarks.timing import (
    best,
    duration,
    floor,
    header,
    in_floors,
    peak_bytes,
    row,
    with_moments,
)
from validation.simulate import ar1, around, grid_car, grid_pairs
from validation.studies.effects import in_r

N = 10**7
SD = 0.5**0.5
# mgcv has no AR(1) for counts, and an effect for each row would be a dense column for each. So
# these have smooths of low rank, and a negative binomial for the rows' own variance.
MGCV = """
    {setup}
    job <- function() bam(x ~ offset(log(s)) + {smooth}, nb(), d, discrete = TRUE);
    cat(min(replicate(3, system.time(job())[['elapsed']])))
"""
SPLINE = MGCV.format(setup="", smooth="s(i, bs = 'cr', k = 100)")
FIELD = MGCV.format(
    setup="""apart <- as.matrix(dist(expand.grid(1:sqrt(nrow(d)), 1:sqrt(nrow(d)))));
    near <- lapply(setNames(d$i, d$i), function(i) which(apart[i, ] == 1)); d$a <- factor(d$i);""",
    smooth="s(a, bs = 'mrf', k = 100, xt = list(nb = near))",
)


def _with_errors(fit: Any) -> object:
    return fit.standard_error, [effect.standard_error for effect in fit.effects.values()]


def _ours(case: str, fit: Any, n: int, unit: float) -> float:
    """Time the fit, and then a new one with its posterior, since a fit keeps what it computes."""
    seconds = in_floors(case, lambda: _with_errors(fit()), unit * n / N)
    averaged = best(with_moments(fit), 3)
    row(f"{case}, with the rows' averaged posteriors", averaged, averaged / seconds, "fits")
    return seconds


def fit_gpboost(x: Any, s: Any, **options: Any) -> Any:
    import gpboost

    with contextlib.redirect_stdout(io.StringIO()):
        model = gpboost.GPModel(likelihood="poisson", **options)
        model.fit(y=x, X=np.ones((x.size, 1)), offset=np.log(s))
    return model


def _gpboost(case: str, ours: float, x: Any, s: Any, **options: Any) -> None:
    theirs = best(lambda: fit_gpboost(x, s, matrix_inversion_method="cholesky", **options), 3)
    row(f"{case}, gpboost", theirs, theirs / ours, "times ours")


def _mgcv(case: str, ours: float, x: Any, s: Any, script: str) -> None:
    if (theirs := in_r("mgcv", script, x, s)) is not None:
        row(f"{case}, mgcv of rank 100", theirs[0], theirs[0] / ours, "times ours")


def _series(rng: np.random.Generator, n: int, unit: float) -> None:
    x, s, _ = around(rng, SD * ar1(rng, n, 0.9), 0.2)
    case, time = f"An AR(1) of {n:,} points", np.arange(n)

    def fit() -> Any:
        return vb.fit_ep(x, s, effects={"t": vb.AR1(time)})

    seconds = _ours(case, fit, n, unit)
    if n > 2000:
        row(
            f"{case}, peak memory", None, peak_bytes(lambda: _with_errors(fit())) / n, "bytes a row"
        )
        return
    # In time's order one neighbour is exact. The groups give each row its own effect.
    vecchia = {"gp_approx": "vecchia", "num_neighbors": 1, "vecchia_ordering": "none"}
    model = {"gp_coords": time * 1.0, "cov_function": "exponential", "group_data": time}
    _gpboost(case, seconds, x, s, **model, **vecchia)
    _mgcv(case, seconds, x, s, SPLINE)


def _crossed(rng: np.random.Generator, n: int, unit: float) -> None:
    a, b = rng.integers(1000, size=n), rng.integers(200, size=n)
    x, s, _ = around(rng, rng.normal(0, SD, 1000)[a] + rng.normal(0, SD, 200)[b], 0.2)
    case = f"{n:,} rows in 1,000 by 200 crossed levels"

    def fit(method: Any) -> Any:
        return method(x, s, effects={"a": vb.Groups(a), "b": vb.Groups(b)})

    seconds = _ours(case, partial(fit, vb.fit_ep), n, unit)
    in_floors(f"{case}, variational", partial(fit, vb.fit_variational), unit * n / N)
    _gpboost(case, seconds, x, s, group_data=np.column_stack([a, b, np.arange(n)]))


def _map(rng: np.random.Generator, side: int, unit: float) -> None:
    x, s, _ = around(rng, SD * grid_car(rng, side), 0.2)
    case, area, pairs = f"A map of {side} by {side}", np.arange(x.size), grid_pairs(side)

    def fit() -> Any:
        return vb.fit_ep(x, s, effects={"a": vb.Neighbours(area, pairs)})

    seconds = _ours(case, fit, x.size, unit)
    if side == 30:
        _mgcv(case, seconds, x, s, FIELD)


def run(options: Namespace) -> None:
    unit = floor(N)
    print(f"One floor of 10^7 rows is {duration(unit)}.")
    header()
    for case, sizes in ((_series, (2000, 30_000, 300_000)), (_crossed, [10**5]), (_map, (30, 100))):
        for size in sizes:
            case(np.random.default_rng(options.seed), size, unit)
