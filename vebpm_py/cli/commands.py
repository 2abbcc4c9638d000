"""Carrying out `vebpm fit` and `vebpm check`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from numba.core import event

import vebpm_py as vb  # Its first use loads every module, which a plain fit does not need.
from vebpm_py.cli.datasets import Dataset
from vebpm_py.cli.output import as_json, staging, write_rows
from vebpm_py.cli.request import Request
from vebpm_py.data.checks import BadValueError
from vebpm_py.display import table
from vebpm_py.fitting.normal import both_fits, fit_exact
from vebpm_py.fitting.results import ExactFit, VariationalFit
from vebpm_py.fitting.status import FitWarning

_AS_FLAGS = {
    'nan_policy="omit"': "--omit-missing",
    "allow_fractional=True": "--allow-fractional",
    "zero_truncated=True": "--zero-truncated",
}


def run(command: str, request: Request, data: Dataset) -> str:
    """Do the work, write any files, and return what to print."""
    with _in_the_files_terms(data, request), _notices(), staging() as stage:
        found, text, figure = (_fit if command == "fit" else _check)(request, data, stage)
        if request.plot:
            figure().savefig(stage(request.plot), dpi=150)
    return (
        as_json(data.about | found)
        if request.json
        else f"{_what_was_read(data, request)}\n\n{text}"
    )


def _options(request: Request) -> dict[str, Any]:
    policy = "omit" if request.omit_missing else "raise"
    return {
        "nan_policy": policy,
        "allow_fractional": request.allow_fractional,
        "threads": request.threads,
    }


def _exact_fit(request: Request, data: Dataset) -> ExactFit:
    return fit_exact(
        **data.arguments,
        mean=request.mean,
        var=request.var,
        zero_truncated=request.zero_truncated,
        **_options(request),
    )


def _check(request: Request, data: Dataset, _: Any) -> tuple[dict[str, Any], str, Any]:
    report = vb.check(_labelled(_exact_fit(request, data), data), request.seed)

    def figure() -> Any:
        from vebpm_py import plots

        return plots.report(report, figure=_figure(10, 8))

    found = report.to_dict()
    if isinstance(report, vb.ColumnsReport):
        found = {"ranking": found, "trick_agrees": report.trick_agrees, "verdict": report.verdict}
    return found, repr(report), figure


def _labelled(fit: ExactFit, data: Dataset) -> ExactFit:
    return fit.with_column_names(data.carried()[0][1].to_list()) if len(fit.shape) == 2 else fit


def _fit(request: Request, data: Dataset, stage: Any) -> tuple[dict[str, Any], str, Any]:
    exact = _labelled(_exact_fit(request, data), data)
    variational = None if request.zero_truncated or request.censored else both_fits(exact)[0]
    mixture = (
        vb.fit_mixture(**data.arguments, family=request.mixture.value, **_options(request))
        if request.mixture
        else None
    )
    found: dict[str, Any] = {
        "exact": exact.to_dict(),
        "variational": variational and variational.to_dict(),
    }
    if len(exact.shape) == 2:
        assert variational
        found = {"gene": exact.column_names} | found
        text = f"{exact!r}\n\n{variational!r}" + "\n\nPass --output genes.csv for every gene." * (
            not request.output
        )
    else:
        text = _side_by_side(exact, variational)
    if request.zero_truncated:
        found["unseen"], text = asdict(unseen := exact.unseen()), f"{text}\n\n{unseen!r}"
    if mixture:
        found["mixture"], text = mixture.to_dict(), f"{text}\n\n{mixture!r}"
    if request.output:
        write_rows(stage(request.output), data.carried(), _results(exact, variational, mixture))
    return found, text, lambda: _fit_figure(mixture or exact)


def _results(
    exact: ExactFit, variational: VariationalFit | None, mixture: vb.MixtureFit | None
) -> dict[str, Any]:
    if variational and len(exact.shape) == 2:
        return exact.to_dict() | {
            f"variational_{name}": values for name, values in variational.to_dict().items()
        }
    columns = (
        {"m": variational.posterior.mean, "v": variational.posterior.var} if variational else {}
    )
    for prefix, fit in (("", exact), ("mixture_", mixture)):
        if fit:
            low, high = np.exp(fit.posterior.interval(0.95))
            columns |= {
                f"{prefix}rate": fit.posterior.rate,
                f"{prefix}rate_low": low,
                f"{prefix}rate_high": high,
            }
    return columns


def _side_by_side(exact: ExactFit, variational: VariationalFit | None) -> str:
    errors = exact.standard_error
    columns: list[list[Any]] = [
        [
            "",
            "mean",
            *exact.coef_names,
            "var",
            "loglik / elbo" if variational else "loglik",
            "status",
        ],
        ["exact", exact.prior.mean, *exact.coef, exact.prior.var, exact.loglik, exact.status],
        ["std. error", errors.mean, *errors.coef, errors.var, "", ""],
    ]
    if variational:
        prior = variational.prior
        columns.append(
            [
                "variational",
                prior.mean,
                *variational.coef,
                prior.var,
                variational.elbo,
                variational.status,
            ]
        )
    return table(list(zip(*columns, strict=True)))


def _what_was_read(data: Dataset, request: Request) -> str:
    about = data.about
    size = (
        f"{about['rows']:,} rows"
        if "rows" in about
        else f"{about['cells']:,} cells x {about['genes']:,} genes"
    )
    source = "standard input" if str(request.file) == "-" else request.file
    return f"Read {size} from {source}; " + ", ".join(
        f"{role}: {name!r}" for role, name in about["columns"].items()
    )


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _fit_figure(fit: ExactFit | vb.MixtureFit) -> Any:
    from vebpm_py import plots

    if isinstance(fit, ExactFit) and len(fit.shape) == 2:
        return plots.variances(fit, ax=_figure(7, 5).subplots()).figure
    figure = _figure(11, 4.5)
    left, right = figure.subplots(1, 2)
    plots.prior(fit, ax=left)
    plots.shrinkage(fit, ax=right)
    return figure


@contextmanager
def _in_the_files_terms(data: Dataset, request: Request) -> Iterator[None]:
    """Restate a bad value by its row and column, and keywords by their flags."""
    try:
        yield
    except BadValueError as error:
        reason = error.reason
        for keyword, flag in _AS_FLAGS.items():
            reason = reason.replace(keyword, flag)
        if not error.position:
            raise ValueError(f"--{error.argument} {error.value} {reason}") from None
        place = data.where(error.argument, error.position)
        if "genes" in data.about:
            hint = "; for normalised data, name the raw counts with --layer" * (
                request.file.suffix == ".h5ad"
            )
            place, reason = f"{place}: {error.value}", reason + hint
        raise ValueError(f"{place} {reason}") from None


class _CompileNotice(event.Listener):  # type: ignore[misc]
    said = False

    def on_start(self, _: object) -> None:
        if not self.said:
            print("vebpm: compiling for this machine; later runs will be quick", file=sys.stderr)
        self.said = True

    def on_end(self, _: object) -> None:
        pass


@contextmanager
def _notices() -> Iterator[None]:
    """Say when numba compiles, and give each warning one line."""
    with (
        event.install_listener("numba:compile", _CompileNotice()),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", FitWarning)
        yield
    for warning in caught:
        print(f"vebpm: warning: {warning.message}", file=sys.stderr)
