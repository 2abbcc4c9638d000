"""The ``vebpm`` command, from start to exit."""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import polars as pl

from validation.benchmarks.timing import SIZES, best, duration, header, row
from validation.markdown import print_row
from validation.simulate import counts

SMALL = Path(__file__).parents[1] / "data" / "doctor_visits.csv"


def _python(*arguments: object, repeats: int = 7, **environment: str) -> float:
    command = [sys.executable, *map(str, arguments)]
    return best(
        lambda: subprocess.run(
            command, check=True, capture_output=True, env=os.environ | environment
        ),
        repeats,
    )


def _write(path: Path, n: int, seed: int) -> None:
    pl.DataFrame(dict(zip("xs", counts(n, 0, 1, seed=seed), strict=True))).write_csv(path)


def run(options: Namespace) -> None:
    numba = _python("-c", "import numba")
    print(f"Importing numba takes {duration(numba)}.")
    header()
    fit = "-m", "vebpm_py", "fit"
    seconds = _python("-m", "vebpm_py", "--help")
    row("--help", seconds, seconds / numba, "numba imports")
    start_up = _python(*fit, SMALL, "--counts", "x")
    row("a small table, warm", start_up, start_up / numba, "numba imports")
    with tempfile.TemporaryDirectory() as folder:
        seconds = _python(*fit, SMALL, "--counts", "x", repeats=1, NUMBA_CACHE_DIR=folder)
        row("the first run, compiling", seconds, seconds, "s")
        large = Path(folder, "large.csv")
        _write(large, 10**7, options.seed)
        reader = best(lambda: pl.read_csv(large))
        seconds = _python(*fit, large, "--counts", "x", "--exposure", "s")
        row(
            f"a CSV of 10^7 rows, less start-up; polars reads it in {duration(reader)}",
            seconds - start_up,
            (seconds - start_up) / reader,
            "reads",
        )


def by_size(options: Namespace) -> None:
    header("Command, warm", *(f"n = {n:,}" for n in SIZES))
    with tempfile.TemporaryDirectory() as folder:
        for n in SIZES:
            _write(Path(folder, f"{n}.csv"), n, options.seed)
        for command, *flags in (
            ["fit"],
            ["fit", "--output", f"{folder}/out.parquet"],
            ["fit", "--plot", f"{folder}/out.png"],
            ["check"],
        ):
            call = "-m", "vebpm_py", command, *flags, "--counts", "x", "--exposure", "s"
            times = [duration(_python(*call, Path(folder, f"{n}.csv"), repeats=2)) for n in SIZES]
            print_row(" ".join(["vebpm", command, *flags[:1]]), *times)
