"""Errors, warnings and notices, restated in the terms of the user's file and flags."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event

from vebpm_py.cli.datasets import Dataset
from vebpm_py.cli.request import Request
from vebpm_py.data.checks import BadValueError
from vebpm_py.fitting.status import FitWarning

_AS_FLAGS = {
    'nan_policy="omit"': "--omit-missing",
    "allow_fractional=True": "--allow-fractional",
    "zero_truncated=True": "--zero-truncated",
}


@contextmanager
def in_the_files_terms(data: Dataset, request: Request) -> Iterator[None]:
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
            place = f"{place}: {error.value}"
        if request.file.suffix == ".h5ad" and error.argument == "x" and "missing" not in reason:
            reason = "is not a raw count; name the counts with --layer, or --layer raw for .raw"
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
def notices() -> Iterator[None]:
    """Say when numba compiles, and give each warning one line."""
    listening = event.install_listener("numba:compile", _CompileNotice())
    with listening, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        yield
    for warning in caught:
        print(f"vebpm: warning: {warning.message}", file=sys.stderr)
