"""Matrices of genes, in the layouts that pipelines write."""

import shutil

import anndata
import h5py
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy import io, sparse

import vebpm_py as vb

GENES = np.array([[5, 1, 9], [2, 8, 4]])
START = "%%MatrixMarket matrix coordinate integer general\n"
ENTRIES = "1 1 5\n1 2 1\n1 3 9\n2 1 2\n2 2 8\n"
MATRIX = f"{START}2 3 6\n{ENTRIES}2 3 4\n"
SQUARE = np.array([[5, 1, 9], [2, 8, 4], [30, 3, 0]])


def assert_fit(found, cells_by_genes):
    expected = vb.fit_exact(cells_by_genes, cells_by_genes.sum(axis=1), allow_fractional=True)
    assert_allclose(found["exact"]["loglik"], expected.loglik, rtol=1e-9)


def write(path, matrix):
    io.mmwrite(path, sparse.coo_array(matrix))
    return path


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("cells-by-genes/DGE_filtered", "cells-by-genes"),
        ("cells-by-genes/DGE_filtered/count_matrix.mtx", "cells-by-genes"),
        ("geo-prefixes/raw/GSM102_treated_matrix.mtx.gz", "geo-prefixes"),
        ("tenx-h5/filtered_feature_bc_matrix.h5", "tenx-h5"),
    ],
)
def test_a_layout_gives_the_results_of_its_clean_twin(vebpm, name, clean):
    for source, stem in ((name, "found"), (f"{clean}/clean", "clean")):
        for suffix in ("csv", "h5ad"):
            vebpm.json("fit", vebpm.inputs / source, "--output", vebpm.folder / f"{stem}.{suffix}")
    assert (vebpm.folder / "found.csv").read_text() == (vebpm.folder / "clean.csv").read_text()
    saved, table = (
        anndata.read_h5ad(vebpm.folder / "found.h5ad"),
        pl.read_csv(vebpm.folder / "clean.csv"),
    )
    twin = vebpm.inputs / clean / "clean"
    assert list(saved.obs_names) == (twin / "barcodes.tsv").read_text().split()
    assert (list(saved.var_names), list(saved.var["name"])) == (
        list(table["gene"]),
        list(table["name"]),
    )
    assert_array_equal(saved.X.toarray(), io.mmread(twin / "matrix.mtx").T.toarray())
    assert_allclose(saved.var["vebpm_var"], table["var"])
    assert_allclose(saved.var["vebpm_variational_var"], table["variational_var"])


@pytest.mark.parametrize(
    "text",
    [
        MATRIX[:-1] + " ",
        MATRIX[:-1],
        MATRIX.replace("\n", "\r\n"),
        MATRIX.replace("\n", "\r"),
        MATRIX.replace("2 3 4", " 2\t3   4.0\n"),
        MATRIX.replace("2 3 4", "2 3 40e-1"),
        MATRIX.encode("utf-16"),
        "%%MatrixMarket matrix array integer general\n%\n2 3\n5\n2\n1\n8\n9\n4",
    ],
)
def test_matrix_market_as_it_is_saved(vebpm, text):
    found = vebpm.json("fit", vebpm.file(text, "m.mtx"))["exact"]
    assert (found["mean"][0], found["var"][0]) == approx((-0.7201, 0.1010), abs=5e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.coo_array])
def test_a_symmetric_matrix(vebpm, form):
    io.mmwrite(vebpm.folder / "m.mtx", form(SQUARE + SQUARE.T), symmetry="symmetric")
    assert_fit(vebpm.json("fit", vebpm.folder), SQUARE + SQUARE.T)


def test_no_count_is_cut_short(vebpm):
    found = vebpm.json("fit", vebpm.file(MATRIX.replace("3 4", "3 1e3"), "m.mtx"))["exact"]
    assert (found["mean"][0], found["var"][0]) == approx((-2.6265, 3.2532), abs=5e-5)
    path = vebpm.file(MATRIX.replace("3 4", "3 3.7"), "m.mtx")
    assert "cell 3, gene 2: 3.7 is not a whole" in vebpm.error("fit", path)
    assert_fit(
        vebpm.follow("--allow-fractional", "fit", path), np.array([[5, 2], [1, 8], [9, 3.7]])
    )


@pytest.mark.parametrize("last", ["2 3 4x", "2 3 1,000", "2 3 4 5", "2 3", "2.5 3 4", "2 3 -4"])
def test_a_bad_line_is_named(vebpm, last):
    assert f"line 8: '{last}'" in vebpm.error(
        "fit", vebpm.file(MATRIX.replace("2 3 4", last), "m.mtx")
    )


def test_an_entry_outside_the_matrix(vebpm):
    text = MATRIX.replace("2 3 4", "3 3 4").replace(START, START + "%a\n%b\n")
    assert "Line 10: Row index out of bounds" in vebpm.error("fit", vebpm.file(text, "m.mtx"))


def test_repeated_entries_add_up_without_wrapping(vebpm):
    text = f"{START}2 3 7\n{ENTRIES}" + "2 3 2000000000\n" * 2
    assert_fit(
        vebpm.json("fit", vebpm.file(text, "m.mtx")), np.array([[5, 2], [1, 8], [9, 4 * 10**9]])
    )
    text = f"{START}2 3 9\n{ENTRIES}" + f"2 3 {2**62}\n" * 4
    assert "2^53" in vebpm.error("fit", vebpm.file(text, "m.mtx"))


@pytest.mark.parametrize(
    ("name", "third"),
    [
        ("GSM1_features.tsv", "c\tC\tAntibody Capture"),
        ("features.txt", "c\tC\tCRISPR Guide Capture"),
        ("genes.tsv", "__no_feature\t\tGene Expression"),
    ],
)
def test_the_only_features_file_is_used(vebpm, name, third):
    write(vebpm.folder / "matrix.mtx", np.r_[GENES, [[900, 40, 300]]])
    vebpm.file("\0\5\26\7", "._matrix.mtx")
    listing = vebpm.file(f"a\tA\tGene Expression\nb\tB\tGene Expression\n{third}\n", name)
    found = vebpm.json("fit", vebpm.folder)
    assert (found["gene"], found["other_features"]) == (["a", "b"], 1)
    assert_fit(found, GENES.T)
    if name.endswith(".tsv"):
        assert "never overwritten" in vebpm.error("fit", vebpm.folder, "--output", listing)


@pytest.mark.parametrize("separator", [",", ";", " \t "])
def test_a_listing_saved_from_a_spreadsheet(vebpm, separator):
    write(vebpm.folder / "matrix.mtx", np.r_[GENES, [[900, 40, 300]]])
    text = "id,type\na,Gene Expression\nb,Gene\xa0Expression\nc,Antibody Capture\n"
    vebpm.file(text.replace(",", separator).encode("utf-16"), "features.tsv")
    assert vebpm.json("fit", vebpm.folder)["gene"] == ["a", "b"]


def test_a_listing_that_does_not_fit_is_named(vebpm):
    vebpm.file(MATRIX, "matrix.mtx")
    listing = vebpm.file("a\nb\nc\nd\n", "GSM1_features.tsv")
    result = vebpm.run("fit", vebpm.folder)
    assert (result.exit_code, "GSM1_features.tsv" in result.stderr) == (0, True)
    listing.rename(vebpm.folder / "features.tsv")
    assert "features.tsv lists 4 genes" in vebpm.error("fit", vebpm.folder)


@pytest.mark.parametrize("x", [GENES.T, SQUARE])
def test_the_layout_of_kallisto(vebpm, x):
    write(vebpm.folder / "cells_x_genes.mtx", x)
    names = list("abc")[: x.shape[1]]
    vebpm.file("\n".join(names), "cells_x_genes.genes.txt")
    vebpm.file("AA\nCC\nGG\n", "cells_x_genes.barcodes.txt")
    found = vebpm.json("fit", vebpm.folder)
    assert found["gene"] == names
    assert_fit(found, x)


def test_the_direction_by_barcodes_alone_or_by_flag(vebpm):
    path = write(vebpm.folder / "matrix.mtx", GENES.T)
    assert_fit(vebpm.json("fit", path, "--genes-in", "columns"), GENES.T)
    vebpm.file("AA\nCC\nGG\n", "barcodes.tsv")
    assert_fit(vebpm.json("fit", path), GENES.T)
    assert_fit(vebpm.follow("--genes-in columns", "fit", path, "--genes-in", "rows"), GENES.T)


def test_samples_in_one_folder_that_share_their_features(vebpm):
    folder = shutil.copytree(vebpm.inputs / "geo-prefixes" / "raw", vebpm.folder / "raw")
    (folder / "GSM101_ctrl_features.tsv.gz").unlink()
    (folder / "GSM102_treated_features.tsv.gz").rename(folder / "GSE1_features.tsv.gz")
    samples = vebpm.error("fit", folder).split("'")[1::2]
    assert [vebpm.json("fit", sample)["gene"][0] for sample in samples] == ["GEOG001"] * 2


def cell_ranger_2(path, **genomes):
    with h5py.File(path, "w") as file:
        for genome, genes in genomes.items():
            x = sparse.csc_array(genes)
            parts = {"data": x.data, "indices": x.indices, "indptr": x.indptr, "shape": x.shape}
            parts |= {"genes": [b"a", b"b"], "gene_names": [b"A", b"B"], "barcodes": [b"AC"] * 3}
            file.create_group(genome).update({key: np.array(part) for key, part in parts.items()})
    return path


def test_cell_ranger_version_2(vebpm):
    found = vebpm.json("fit", cell_ranger_2(vebpm.folder / "one.h5", GRCh38=GENES))
    assert found["gene"] == ["a", "b"]
    assert_fit(found, GENES.T)
    two = cell_ranger_2(vebpm.folder / "two.h5", hg19=GENES, mm10=GENES + 1)
    assert_fit(vebpm.follow("--layer hg19", "fit", two), GENES.T)


def test_an_index_out_of_range_in_hdf5_is_refused(vebpm):
    anndata.AnnData(sparse.csr_matrix(GENES)).write_h5ad(vebpm.folder / "a.h5ad")
    cell_ranger_2(vebpm.folder / "a.h5", X=GENES)
    for path in (vebpm.folder / "a.h5ad", vebpm.folder / "a.h5"):
        with h5py.File(path, "r+") as file:
            file["X/indices"][0] = 10**9
        assert "indices must be <" in vebpm.error("fit", path)


def test_an_h5ad_file_from_early_anndata(vebpm):
    with h5py.File(vebpm.folder / "old.h5ad", "w") as file:
        x = sparse.csr_matrix(GENES.T)
        file.create_group("X").update({"data": x.data, "indices": x.indices, "indptr": x.indptr})
        file["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": x.shape})
        file["obs"] = np.array([(b"p",), (b"q",), (b"r",)], [("index", "S1")])
        file["var"] = np.array([(b"a",), (b"b",)], [("index", "S1")])
    found = vebpm.json("fit", vebpm.folder / "old.h5ad")
    assert found["gene"] == ["a", "b"]
    assert_fit(found, GENES.T)


def test_advice_names_the_layers_that_exist(vebpm):
    adata, path = anndata.AnnData(SQUARE / 2), vebpm.folder / "a.h5ad"
    adata.write_h5ad(path)
    assert_fit(vebpm.follow("--allow-fractional", "fit", path), SQUARE / 2)
    adata.layers["raw counts"], adata.raw = SQUARE, anndata.AnnData(SQUARE + 1)
    adata.write_h5ad(path)
    assert_fit(vebpm.follow("--layer 'raw counts'", "fit", path), SQUARE)
    assert_fit(vebpm.follow("--layer raw", "fit", path), SQUARE + 1)


def test_h5ad_output_keeps_what_the_input_held(vebpm):
    x = np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(2, 1, (40, 3))))
    adata = anndata.AnnData(x, obs={"type": ["B", "T/NK"] * 20}, obsm={"X_umap": x[:, :2]})
    adata.write_h5ad(path := vebpm.folder / "a.h5ad")
    found = vebpm.json("fit", path, "--covariate", "Type", "--output", vebpm.folder / "o.h5ad")
    saved = anndata.read_h5ad(vebpm.folder / "o.h5ad")
    assert_array_equal(saved.obsm["X_umap"], x[:, :2])
    assert_allclose(saved.var["vebpm_coef_Type[T%2FNK]"], found["exact"]["coef_Type[T/NK]"])


def test_an_exposure_for_each_entry(vebpm):
    s, path = np.arange(1.0, 10).reshape(3, 3), vebpm.folder / "a.h5ad"
    anndata.AnnData(SQUARE, layers={"effort": s, "log": s - 2}).write_h5ad(path)
    found = vebpm.json("fit", path, "--exposure", "effort")["exact"]["loglik"]
    assert_allclose(found, [vb.fit_exact(SQUARE[:, j], s[:, j]).loglik for j in range(3)])
    assert "cell 1, gene '0', 'log': -1.0 is negative" in vebpm.error(
        "fit", path, "--exposure", "log"
    )
