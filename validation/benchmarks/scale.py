"""Matrices, and a vector of 10^9 rows on a local Dask cluster."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import mmread

import vebpm_py as vb
from validation.benchmarks.peers import fit_glmm
from validation.benchmarks.timing import best, duration, floor, header, in_floors, peak_bytes, row
from validation.simulate import cells_by_genes, counts


def real_genes(folder: Path) -> tuple[Any, Any]:
    """Return the cells x genes of a 10x folder, and the cells' totals."""
    x = mmread(folder / "matrix.mtx.gz").T.tocsr()
    return x, np.ravel(x.sum(axis=1))


def matrix(options: Namespace) -> None:
    unit = floor(10**7)
    print(f"One floor of 10^7 rows is {duration(unit)}.")
    header()
    if options.genes:
        x, s = real_genes(options.genes)
        genes = x.shape[1]
        in_floors(f"{genes:,} real genes, variational", lambda: vb.fit_variational(x, s), unit)
        seconds = in_floors(f"{genes:,} real genes, exact", lambda: vb.fit_exact(x, s), unit)
        expressed = np.flatnonzero(np.ravel(x.sum(axis=0)))
        sample = x[:, np.random.default_rng(options.seed).choice(expressed, 100)].toarray().T
        each = best(lambda: [fit_glmm(gene, s) for gene in sample], 1) / len(sample)
        row(
            "glmm, for each of 100 expressed genes",
            each,
            each * expressed.size / seconds,
            "times ours",
        )
    header(
        "Cells x genes, CSR",
        "Non-zeros",
        "Exact fit",
        "Per non-zero",
        "Peak memory over the matrix's",
    )
    for cells, density in ((100_000, 0.05), (100_000, 0.0125), (25_000, 0.05)):
        x, s = cells_by_genes(cells, 20_000, density, options.seed)
        x = x.tocsr()
        seconds, own = best(lambda a=(x, s): vb.fit_exact(*a), 2), x.data.nbytes + x.indices.nbytes
        peak = peak_bytes(lambda a=(x, s): vb.fit_exact(*a))
        print(
            f"| {cells:,} x 20,000 | {x.nnz:,} ({x.nnz / cells / 20_000:.1%}) | "
            f"{duration(seconds)} | {1e9 * seconds / x.nnz:.0f} ns | {peak / own:.2f} |",
            flush=True,
        )


def _chunk(size: int, seed: int, block_id: tuple[int, ...] = ()) -> Any:
    # Cheap to make, so that producing the chunks does not hide the fit.
    x, s = counts(size // 100, 0, 1, seed=[seed, *block_id])
    return np.tile(np.array([x, s]), 100)


def _peak_resident_bytes() -> int:
    # Linux only. getrusage would report the peak of the parent that started this worker.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def cluster(options: Namespace) -> None:
    import pickle

    import dask
    import dask.array as da
    from distributed import Client, LocalCluster

    n, size = 10**9, 5 * 10**6
    both = da.map_blocks(
        _chunk, size, options.seed, chunks=((2,), (size,) * (n // size)), meta=np.empty((0, 0))
    )
    x, s = both[0], both[1]
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as workers,
        Client(workers) as client,
    ):
        vb.fit_exact(x[: 4 * size], s[: 4 * size])
        summed = best(lambda: dask.compute(x.sum(), s.sum()), 2, budget=60)
        print(f"Dask produces and sums the chunks in {duration(summed)}.")
        header()
        seconds = best(lambda: vb.fit_exact(x, s), 2, budget=60)
        row(
            "exact fit, n = 10^9, all s different",
            seconds,
            seconds,
            "s",
        )
        row(
            "peak memory of a worker",
            None,
            max(client.run(_peak_resident_bytes).values()) / 1e9,
            "GB",
        )
    summary = vb.fit_exact(*counts(10**7, 0, 1, seed=options.seed))._solver.data.summaries
    print(f"\nThe summary of 10^7 ordinary rows is {len(pickle.dumps(summary)) / 1e3:.0f} kB.")
