"""Levels, profile intervals, averaged posteriors and tests."""

from argparse import Namespace

import numpy as np

import vebpm_py as vb
from validation.benchmarks.scale import real_genes
from validation.benchmarks.timing import best, duration, floor, header, in_floors, row, with_moments
from validation.markdown import print_table
from validation.simulate import PRIORS, counts, regression, two_groups
from validation.studies.averaging import fit_pydeseq2

N = 10**7


def levels(options: Namespace) -> None:
    """Time against the number of rows, and against the number of levels."""
    sizes, (x, s, z) = (
        (1024, 2048, 4096, 8192, 8193, 16384, 32768, 65536),
        regression(65536, options.seed),
    )
    times = [best(lambda n=n: vb.fit_exact(x[:n], s[:n], covariates=z[:n]), 30) for n in sizes]
    print_table(["Rows", *(f"{n:,}" for n in sizes)], [["Four covariates", *map(duration, times)]])
    x, s = counts(10**5, 1, 1, seed=options.seed)
    labels = [{"g": (np.arange(x.size) % k).astype(str)} for k in (5, 500)]
    few, many = (best(lambda z=z: vb.fit_exact(x, s, covariates=z).standard_error) for z in labels)
    header()
    row("500 levels on 10^5 rows, with standard errors", many, many / few, "times 5 levels")


def averaging(options: Namespace) -> None:
    unit = floor(N)
    print(f"One floor of 10^7 rows is {duration(unit)}.")
    header()
    seconds = best(
        with_moments(vb.fit_exact, *counts(1000, *PRIORS["sparse"], seed=options.seed)), 50
    )
    row("1,000 sparse rows, averaged", seconds, seconds / unit * N, "rows' floor")
    # Half of such samples have their estimate at 0, where averaging always matters.
    fits = (counts(N, 0, 0, seed=[options.seed, k]) for k in range(100))
    poisson = next(data for data in fits if vb.fit_exact(*data).prior.var == 0)
    in_floors("10^7 rows at var = 0, averaged", with_moments(vb.fit_exact, *poisson), unit, 3)
    if options.genes:
        x, s = real_genes(options.genes)
        rng = np.random.default_rng(options.seed)
        z = {"kind": rng.choice(list("abc"), s.size), "z": rng.normal(size=s.size)}
        jobs = {
            "a three-level category and a number": lambda: vb.fit_exact(x, s, covariates=z),
            "their profile intervals": vb.fit_exact(x, s).confidence_interval,
            "sharing, and one gene's posterior": lambda: (
                vb.fit_exact(x, s, share=True).posterior[:, 9].mean
            ),
        }
        for case, job in jobs.items():
            in_floors(f"{x.shape[1]:,} real genes: {case}", job, unit, 2)
    x, s, group, _ = two_groups(3000, options.seed)
    ours = best(lambda: vb.fit_exact(x, s, covariates={"g": group}, share=True).test("g[b]").qvalue)
    theirs = best(lambda: fit_pydeseq2(x, group), 2, budget=60)
    row(
        "3,000 genes, 4 against 4, shared and tested",
        ours,
        theirs / ours,
        "times faster than pydeseq2",
    )
