import gzip
import subprocess
import sys

import anndata
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import io, sparse

import vebpm_py as vb
from tests.support import DATA, ROOT, A, dataset

GENES = np.array([A, A[::-1], [3] * 8, [0] * 8]).T


def test_flags_reach_the_fit(vebpm):
    ships = dataset("ships")
    flags = [
        "--exposure",
        "s",
        "--covariate",
        "type",
        "--category",
        "year",
        "--var",
        "0.1",
        "--weights",
        "period",
    ]
    found = vebpm.json("fit", DATA / "ships.csv", "--counts", "x", *flags)
    covariates = ships[["type", "year"]].astype(str)
    for name, fit in (("exact", vb.fit_exact), ("variational", vb.fit_variational)):
        expected = fit(ships.x, ships.s, weights=ships.period, covariates=covariates, var=0.1)
        assert found[name]["coef_year[70]"] == pytest.approx(expected.to_dict()["coef_year[70]"])


def test_truncation_censoring_and_mixtures(vebpm):
    rows = "".join(f"{x},{n},no\n" for x, n in dataset("corbet_butterflies").to_numpy())
    path, flags = vebpm.file(f"x,n,more\n{rows}25,119,Yes\n"), ["--counts", "x", "--weights", "n"]
    found = vebpm.json("fit", path, *flags, "--zero-truncated", "--censored", "more")
    assert (round(found["unseen"]["total"]), found["variational"]) == (813, None)
    found = vebpm.json(
        "fit", path, *flags, "--mixture", "nonparametric", "--plot", vebpm.folder / "m.pdf"
    )
    assert found["mixture"]["loglik"] > found["exact"]["loglik"]
    assert "--zero-truncated is not supported with --mixture" in vebpm.error(
        "fit", path, *flags, "--mixture", "scale", "--zero-truncated"
    )


def test_json_is_strict_when_the_mean_is_infinite(vebpm):
    found = vebpm.json("fit", vebpm.file("0\n0\n"))["exact"]
    assert (found["mean"], found["status"]) == (None, "no_counts")


def test_check(vebpm):
    arguments = "check", DATA / "us_fatalities.csv", "--counts", "x", "--exposure", "s"
    assert "The approximation is good" in vebpm.run(*arguments).stdout
    assert vebpm.json(*arguments, "--plot", vebpm.folder / "r.png")["trick_agrees"] is True
    assert (vebpm.folder / "r.png").read_bytes().startswith(b"\x89PNG")


def test_output_keeps_every_row_and_text_as_text(vebpm):
    path = vebpm.file("id,=x,m,d\n007,0,=1+1,-2.50\n008,9,@a,3\n009,NA,b,\n")
    for name in ("o.csv", "o.parquet"):
        vebpm.json("fit", path, "--counts", "=x", "--omit-missing", "--output", vebpm.folder / name)
    text, typed = (
        pl.read_csv(vebpm.folder / "o.csv", infer_schema=False),
        pl.read_parquet(vebpm.folder / "o.parquet"),
    )
    assert text.columns[:5] == ["id", "'=x", "m", "d", "vebpm_m"]
    assert text.row(0)[:4] == ("007", "0", "'=1+1", "-2.50")
    assert typed["vebpm_omitted"].to_list() == [False, False, True]
    assert typed["m"].to_list() == ["=1+1", "@a", "b"]
    posterior = vb.fit_exact([0, 9, None], nan_policy="omit").posterior
    assert_allclose(typed["vebpm_rate"], posterior.rate)
    assert_allclose(text["vebpm_rate_high"].cast(float), np.exp(posterior.interval()[1]))


def test_existing_files_survive(vebpm):
    good, bad, old = (
        vebpm.file("1\n5\n"),
        vebpm.file("1\n-5\n", "bad.csv"),
        vebpm.file("old", "old.csv"),
    )
    (link := vebpm.folder / "link.csv").symlink_to(good)
    assert "never overwritten" in vebpm.error("fit", good, "--output", link)
    vebpm.error("fit", bad, "--output", old)
    vebpm.error("fit", good, "--output", old, "--plot", vebpm.folder / "absent" / "p.png")
    assert (good.read_text(), old.read_text()) == ("1\n5\n", "old")
    assert len(list(vebpm.folder.iterdir())) == 4


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
@pytest.mark.parametrize("source", [".", "matrix.mtx", "cells.h5ad"])
def test_one_output_row_per_gene(vebpm, source):
    io.mmwrite(vebpm.folder / "matrix.mtx", sparse.coo_array(GENES.T))
    vebpm.file(
        gzip.compress("".join(f"{k}\tG{k}\tGene Expression\n" for k in range(4)).encode()),
        "features.tsv.gz",
    )
    anndata.AnnData(sparse.csr_matrix(GENES)).write_h5ad(vebpm.folder / "cells.h5ad")
    output = vebpm.folder / "genes.parquet"
    assert (
        vebpm.json(
            "fit", vebpm.folder / source, "--output", output, "--plot", vebpm.folder / "g.svg"
        )["genes"]
        == 4
    )
    found = pl.read_parquet(output)
    assert found["gene"].to_list() == list("0123")
    assert_allclose(found["var"], vb.fit_exact(GENES, GENES.sum(axis=1)).prior.var)
    assert vebpm.json("check", vebpm.folder / source)["trick_agrees"]


def test_raw_counts_and_other_features_in_an_h5ad_file(vebpm):
    adata = anndata.AnnData(
        GENES, var={"feature_types": ["Gene Expression"] * 3 + ["Antibody Capture"]}
    )
    adata.raw, adata.X = adata.copy(), np.log1p(GENES)
    adata.write_h5ad(path := vebpm.folder / "cells.h5ad")
    assert "--layer raw" in vebpm.error("fit", path)
    assert vebpm.json("fit", path, "--layer", "raw")["gene"] == list("012")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_help_does_not_import_numba():
    result = python("-X", "importtime", "-m", "vebpm_py", "fit", "--help")
    assert "--counts" in result.stdout
    assert "numba" not in result.stderr


def test_without_the_extra_it_says_what_to_install():
    result = python(
        "-c",
        "import sys, runpy; sys.modules['typer'] = None; "
        "runpy.run_module('vebpm_py', run_name='__main__')",
    )
    assert (result.returncode, '".[cli]"' in result.stderr) == (1, True)


@pytest.mark.parametrize("name", ["o.csv", "o.parquet", "o.h5ad"])
def test_a_write_that_fails_gets_one_line(vebpm, name):
    pytest.importorskip("resource")
    source = vebpm.inputs / "tenx-h5" / "clean"
    vebpm.json("fit", source)  # Compiled code is cached before the limit applies.
    result = python(
        "-c",
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)); "
        "runpy.run_module('vebpm_py', run_name='__main__')",
        *("fit", source, "--output", vebpm.folder / name),
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, name in line, "File too large" in line) == (1, True, True)
    assert not list(vebpm.folder.iterdir())


def test_names_that_the_terminal_cannot_show_are_escaped(vebpm, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    result = python("-m", "vebpm_py", "fit", vebpm.file("\n".join(["病例", *map(str, A)])))
    assert (result.returncode, r"\u75c5\u4f8b" in result.stdout) == (0, True)
    assert "1.9847" in result.stdout
