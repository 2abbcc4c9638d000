"""Grouped fits: in floors, beside gpboost (the ``benchmark`` group), and at scale."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import vebpm_py as vb
from validation.benchmarks.timing import best, duration, floor, header, in_floors, peak_bytes, row
from validation.simulate import grouped
from validation.studies.groups import fit_gpboost

N = 10**7


def _fit(x: Any, s: Any, z: Any, labels: Any, method: Callable[..., Any] = vb.fit_exact) -> Any:
    return method(x, s, covariates=z, effects={"g": vb.Groups(labels)})


def _with_errors(*data: Any) -> Callable[[], object]:
    def job() -> object:
        fit = _fit(*data)
        return fit.standard_error, fit.effects["g"].standard_error

    return job


def _posteriors(case: str, data: Any, fitting: float) -> None:
    """Time a new fit with each posterior's moments, since a fit keeps what it has computed."""
    for name, pick in (("rows", lambda fit: fit), ("levels", lambda fit: fit.effects["g"])):

        def job(pick: Any = pick) -> object:
            posterior = pick(_fit(*data)).posterior
            return posterior.mean, posterior.var

        seconds = best(job, 3)
        row(f"{case}, with the {name}' averaged posteriors", seconds, seconds / fitting, "fits")


def _cells(path: Path, unit: float) -> None:
    with np.load(path) as data:
        x, patient, condition = data["counts"], data["patient"], data["condition"]
    samples = np.char.add(np.char.add(patient, " "), condition)
    case, given = (
        f"{x.shape[1]:,} real genes",
        (x, x.sum(axis=1), {"condition": condition}, samples),
    )
    seconds = in_floors(f"{case}, in floors of 10^7 rows", _with_errors(*given), unit, 3)
    _posteriors(case, given, seconds)


def run(options: Namespace) -> None:
    unit = floor(N)
    print(f"One floor of 10^7 rows is {duration(unit)}.")
    x, s, z, labels = grouped(200, 20, 0)
    _with_errors(x, s, z, labels)(), fit_gpboost(x, s, labels, z)  # Imports are not timed.
    header()
    for n, groups, mean in (
        (20_000, 500, 0),
        (10**6, 10**4, 0),
        (400_000, 10**5, -3),
        (N, 10**5, 0),
    ):
        x, s, z, labels = data = grouped(n, groups, mean, options.seed)
        case, job = (
            f"{n:,} {'sparse ' if mean else ''}rows in {groups:,} groups",
            _with_errors(*data),
        )
        seconds = in_floors(case, job, unit * n / N)
        if n >= 10**6:
            row(f"{case}, peak memory", None, peak_bytes(job) / n, "bytes a row")
        if n == 10**6:
            in_floors(
                f"{case}, variational", lambda a=data: _fit(*a, vb.fit_variational), unit * n / N
            )
        if n < N:
            _posteriors(case, data, seconds)
        if n < N and not mean:
            theirs = best(lambda a=(x, s, labels, z): fit_gpboost(*a), 1)
            row(f"{case}, gpboost", theirs, theirs / seconds, "times ours")
    if options.cells:
        _cells(options.cells, unit)
