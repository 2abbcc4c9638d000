import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import vebpm_py as vb
from vebpm_py._data import cell_totals
from vebpm_py.anndata import fit, highly_variable_genes

RNG = np.random.default_rng(0)
X = RNG.poisson(np.exp(RNG.normal([-1, 0, 2, 1], 1, (200, 4)))).astype(np.float32)
X[7] = 0
EXPECTED = vb.fit_exact(X, X.sum(axis=1), share=True)


def cells(x=X):
    obs = pd.DataFrame(
        {"depth": np.linspace(1, 2, 200), "batch": list("ab") * 100}, map(str, range(200))
    )
    return anndata.AnnData(x.copy(), obs=obs, var=pd.DataFrame(index=list("ABCD")))


def assert_results(adata):
    assert_allclose(adata.var["vebpm_var"], EXPECTED.prior.var, rtol=1e-9)
    for field in ("mean", "sd"):
        stored = adata.obsm[f"vebpm_{field}"]
        assert list(stored) == ["A", "C"]
        assert_allclose(stored, getattr(EXPECTED.posterior[:, [0, 2]], field), rtol=1e-9)
        assert f"vebpm_{field}" not in adata.layers


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("backed", [None, "r"])
def test_files_in_memory_or_backed(tmp_path, form, backed):
    cells(form(X)).write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed=backed)
    assert fit(adata, genes=["C", "A"]) is None
    assert_results(adata)
    adata.to_memory().write_h5ad(tmp_path / "fitted.h5ad")
    assert_results(anndata.read_h5ad(tmp_path / "fitted.h5ad"))


def test_dask_and_copy():
    adata = cells(da.from_array(X, (70, 3)))
    assert_results(fit(adata, genes=["A", "C"], copy=True))
    assert adata.var.columns.empty


def test_normalised_data_is_refused_with_a_hint():
    adata = cells(np.log1p(X) - 0.5)
    adata.layers["counts"] = X
    with pytest.raises(ValueError, match=r"log-normalised.*layer=.*\['counts'\]"):
        fit(adata)
    fit(adata, layer="counts", genes=["A", "C"])
    assert_results(adata)


def test_columns_of_obs_and_a_second_run():
    adata = cells()
    found = fit(adata, s="depth", covariates=["batch"], inplace=False)
    assert_allclose(found.coef, vb.fit_exact(X, adata.obs.depth, covariates=adata.obs.batch).coef)
    fit(adata, genes="A")
    fit(adata, method="variational")
    assert "vebpm_elbo" in adata.var
    assert "vebpm_se_var" not in adata.var
    assert "vebpm_mean" not in adata.obsm


def test_a_view_receives_its_own_results():
    view = cells()[:100]
    fit(view)
    assert_allclose(view.var["vebpm_var"], vb.fit_exact(X[:100], X[:100].sum(axis=1)).prior.var)


FORMS = [np.asarray, sparse.csr_matrix, sparse.csc_matrix, lambda x: da.from_array(x, (70, 3))]
MIXED = np.random.default_rng(0).poisson(
    np.exp(np.random.default_rng(1).normal([2, 2, 2, 5], 1, (200, 4)))
)
TYPES = ["Gene Expression"] * 3 + ["Antibody Capture"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("last", ["antibody", "__no_feature", "N_unmapped"])
def test_totals_are_over_genes_only(form, last):
    adata = anndata.AnnData(form(MIXED), var=pd.DataFrame(index=[*"ABC", last]))
    if last == "antibody":
        adata.var["feature_types"] = pd.Categorical(TYPES)
    fit(adata)
    assert_allclose(
        adata.var.loc["A", ["vebpm_mean", "vebpm_var"]].tolist(), [-1.3509, 0.4968], atol=5e-5
    )


def test_a_cell_with_antibodies_but_no_genes_adds_nothing():
    adata = anndata.AnnData(np.r_[MIXED, [[0, 0, 0, 90]]], var={"feature_types": TYPES})
    fit(adata, genes="0")
    expected = vb.fit_exact(MIXED, MIXED[:, :3].sum(axis=1), share=True)
    assert_allclose(adata.var["vebpm_var"], expected.prior.var, rtol=1e-6)
    unseen = expected.posterior_for(0, 0).mean[0]
    assert_allclose(adata.obsm["vebpm_mean"].iloc[-1, 0], unseen, rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_totals_over_many_tiles_leave_out_what_is_missing(form, monkeypatch):
    monkeypatch.setattr(cell_totals, "_TILE_ENTRIES", 100)
    x, counted = X.copy(), np.array([True, False, True, True])
    x[3, 2] = np.nan
    assert_allclose(cell_totals.row_totals(form(x), counted), np.nansum(x[:, counted], axis=1))


def test_a_tall_sparse_matrix_is_cut_by_its_entries(monkeypatch):
    tiles, add_up = [], cell_totals._tile_totals
    monkeypatch.setattr(cell_totals, "_tile_totals", lambda *a: tiles.append(1) or add_up(*a))
    rows = np.arange(400_000)
    x = sparse.csc_matrix((np.ones(rows.size), (rows // 2, rows % 2000)))
    assert (set(cell_totals.row_totals(x)), len(tiles)) == ({2}, 1)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_names_with_a_slash_are_saved_and_stay_apart(tmp_path):
    adata = cells()
    adata.obs["type"], adata.var_names = ["B", "T/NK", "T_NK", "B"] * 50, ["A/1", *"BCD"]
    fit(adata, covariates=["type"], genes="A/1")
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata.write_zarr(tmp_path / "a.zarr")
    for saved in (anndata.read_h5ad(tmp_path / "a.h5ad"), anndata.read_zarr(tmp_path / "a.zarr")):
        assert {"vebpm_coef_type[T%2FNK]", "vebpm_coef_type[T_NK]"} < set(saved.var)
        assert list(saved.obsm["vebpm_sd"]) == ["A%2F1"]
        fit(saved)
        assert not saved.obsm


MASK = [True, False, True, False]


@pytest.mark.parametrize(
    "genes", [MASK, np.array(MASK), pd.Series(MASK, list("ABCD")), pd.Index(["A", "C"]), {"A", "C"}]
)
def test_genes_by_mask_or_by_name(genes):
    assert_results(fit(cells(), genes=genes, copy=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"genes": pd.Series(MASK, list("DCBA"))}, "indexes"),
        ({"genes": MASK[:3]}, "mask of length 4"),
        ({"genes": [False] * 4}, "no gene"),
        ({"var": pd.Series([1, 2, 3, 4], list("DCBA"))}, "labels"),
        ({"covariates": {"z": cells().obs.depth[::-1]}}, "indexes"),
        ({"s": cells().to_df()[list("DCBA")] + 1}, "labels"),
        ({"s": "size"}, "'size'.*'depth'.*layer"),
    ],
)
def test_what_cannot_be_matched_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(cells(), **options)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_advice_works_when_followed(tmp_path):
    adata = cells(X / 2)
    with pytest.raises(ValueError, match="allow_fractional=True"):
        fit(adata)
    fit(adata, allow_fractional=True)
    adata.raw = cells()
    with pytest.raises(ValueError, match=r"scaled, fit adata.raw.to_adata\(\)"):
        fit(adata)
    assert_results(fit(adata.raw.to_adata(), genes=MASK, copy=True))

    adata = cells()
    adata.var_names = list("AACD")
    with pytest.raises(ValueError, match="var_names_make_unique"):
        fit(adata, genes=["A", "C"])
    adata.var_names_make_unique()
    assert_results(fit(adata, genes=["A", "C"], copy=True))

    cells().write_h5ad(tmp_path / "a.h5ad")
    view = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")[:200]
    with pytest.raises(ValueError, match="copy=True"):
        fit(view)
    assert_results(fit(view, genes=MASK, copy=True))


def test_an_exposure_for_each_entry_from_a_layer():
    adata = cells()
    adata.layers["effort"] = s = np.random.default_rng(2).uniform(1, 9, X.shape)
    fit(adata, s="effort", genes="C", share=False)
    own = [vb.fit_exact(X[:, j], s[:, j]) for j in range(4)]
    assert_allclose(adata.var["vebpm_var"], [one.prior.var for one in own], rtol=1e-6)
    assert_allclose(adata.obsm["vebpm_mean"]["C"], own[2].posterior.mean, atol=1e-6)


def test_a_gene_that_is_silent_in_one_kind_of_cell():
    adata = cells(sparse.csr_matrix(X * (np.arange(200)[:, None] % 2 < [1, 2, 2, 2])))
    fit(adata, s="depth", covariates=["batch"])
    rest = vb.fit_exact(X[::2, 0], adata.obs.depth.to_numpy()[::2])
    assert adata.var.loc["A", "vebpm_coef_batch[b]"] == -np.inf
    assert_allclose(adata.var.loc["A", "vebpm_var"], rest.prior.var, rtol=1e-6)


def test_highly_variable_genes_go_by_evidence_and_not_by_var():
    rng = np.random.default_rng(0)
    x = rng.poisson(np.exp(rng.normal(1, [0, 0, 0.8, 0.5, 0, 0], (300, 6))))
    x[:, 4:], x[0, 4] = 0, 3
    adata = anndata.AnnData(x)
    with pytest.warns(vb.FitWarning, match="no_counts"):
        highly_variable_genes(adata, n_top_genes=2, s=1)
    assert adata.var["vebpm_var"].idxmax() == "4"
    assert adata.var["highly_variable"].tolist() == [False, False, True, True, False, False]
    assert adata.var["vebpm_qvalue"].iloc[2] < 1e-10
    highly_variable_genes(adata, n_top_genes=1)  # The stored fit serves, so nothing warns.
    assert adata.var["highly_variable_rank"].dropna().to_dict() == {"2": 0}


def test_ranking_genes_leaves_a_variational_fit_as_it_is():
    adata = cells()
    fit(adata, method="variational")
    highly_variable_genes(adata, 1)
    assert "vebpm_elbo" in adata.var
    assert adata.var["highly_variable"].argmax() == EXPECTED.to_frame()["statistic"].argmax()


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
def test_genes_with_no_counts_are_never_highly_variable():
    adata = anndata.AnnData(np.array([[0, 0, 9], [0, 7, 3], [0, 0, 8], [0, 1, 12]]))
    highly_variable_genes(adata, n_top_genes=3)
    assert adata.var["highly_variable"].tolist() == [False, True, True]
