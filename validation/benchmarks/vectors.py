"""Fits and checks of one vector, in floors."""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from typing import Any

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
from validation.simulate import PRIORS, counts, regression

N = 10**7

_FIRST_FIT = """
import time, vebpm_py as vb
fit, start = vb.fit_variational, time.perf_counter()
fit([0, 1, 0, 3, 12], [1, 2, 1, 1, 3]).posterior.mean
print(time.perf_counter() - start)
"""


def _begin(n: int) -> float:
    unit = floor(n)
    print(f"One floor at n = {n:,} is {duration(unit)}.")
    header()
    return unit


def _fit_table(
    fit: Callable[..., Any], targets: list[float], small: int, memory: int, seed: int
) -> float:
    unit = _begin(N)
    cases = [
        ("no s", "ordinary", False),
        ("all s different, ordinary", "ordinary", True),
        ("all s different, sparse", "sparse", True),
        ("counts around 10^5", "large", True),
    ]
    peak = 0
    for (label, kind, exposures), target in zip(cases, targets, strict=True):
        job = with_moments(fit, *counts(N, *PRIORS[kind], exposures=exposures, seed=seed))
        in_floors(label, job, unit, target)
        peak = max(peak, peak_bytes(job))
    row("peak memory, worst of those", None, peak / N, "bytes a row", memory)
    seconds = best(with_moments(fit, *counts(1000, 0, 1, seed=seed)), 200)
    row("n = 1,000, all s different", seconds, seconds / unit * N, "rows' floor", small)
    return unit


def variational(options: Namespace) -> None:
    _fit_table(vb.fit_variational, [1.5, 3, 3, 10], 10**5, 40, options.seed)
    x, s = counts(10 * N, 0, 1, seed=options.seed)
    seconds = best(with_moments(vb.fit_variational, x, s), 3)
    ratio = seconds / best(with_moments(vb.fit_variational, x[:N], s[:N]))
    row("n = 10^8", seconds, ratio, "times n = 10^7", 12)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        seconds = float(
            subprocess.check_output([sys.executable, "-c", _FIRST_FIT], env=environment)
        )
    row("first fit, compiling", seconds, seconds, "s", 10)


def exact(options: Namespace) -> None:
    unit = _fit_table(vb.fit_exact, [1.5, 5, 5, 15], 5 * 10**5, 56, options.seed)
    x, s = counts(N, 0, 1, seed=options.seed)
    in_floors(
        "95% intervals, known prior",
        lambda: vb.exact_posterior(x, s, mean=0, var=1).interval(),
        unit,
        8,
    )


def checker(options: Namespace) -> None:
    unit = _begin(N)
    for kind in ("ordinary", "sparse"):
        fit = vb.fit_variational(*counts(N, *PRIORS[kind], seed=options.seed))
        in_floors(f"check, all s different, {kind}", lambda fit=fit: vb.check(fit, rng=0), unit, 15)
    fit = vb.fit_variational(*counts(1000, 0, 1, seed=options.seed))
    seconds = best(lambda: vb.check(fit, rng=0))
    row("check, n = 1,000", seconds, seconds, "s", 0.1)


def models(options: Namespace) -> None:
    n = 10**6
    unit = _begin(n)
    x, s, z = regression(n, options.seed)
    job = with_moments(vb.fit_exact, x, s, covariates=z)
    in_floors("four covariates, exact", job, unit, 50)
    row("its peak memory", None, peak_bytes(job) / z.nbytes, "designs", 2)
    for family in ("scale", "nonparametric"):
        for kind in ("ordinary", "sparse"):
            job = with_moments(
                vb.fit_mixture, *counts(n, *PRIORS[kind], seed=options.seed), family=family
            )
            in_floors(f"{family} mixture, {kind}", job, unit, 500, repeats=3)
