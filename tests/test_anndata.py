import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import vebpm_py as vb
from vebpm_py.anndata import fit

RNG = np.random.default_rng(0)
X = RNG.poisson(np.exp(RNG.normal([-1, 0, 2, 1], 1, (200, 4)))).astype(np.float32)
X[7] = 0
EXPECTED = vb.fit_exact(X, X.sum(axis=1))


def cells(x=X):
    obs = pd.DataFrame(
        {"depth": np.linspace(1, 2, 200), "batch": list("ab") * 100}, map(str, range(200))
    )
    return anndata.AnnData(x.copy(), obs=obs, var=pd.DataFrame(index=list("ABCD")))


def assert_results(adata):
    assert_allclose(adata.var["vebpm_var"], EXPECTED.prior.var, rtol=1e-9)
    assert_allclose(
        adata.layers["vebpm_sd"][:, [0, 2]].toarray(), EXPECTED.posterior[:, [0, 2]].sd, rtol=1e-9
    )
    assert adata.var["vebpm_in_layers"].tolist() == [True, False, True, False]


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
    assert "vebpm_mean" not in adata.layers


def test_a_view_receives_its_own_results():
    view = cells()[:100]
    fit(view)
    assert_allclose(view.var["vebpm_var"], vb.fit_exact(X[:100], X[:100].sum(axis=1)).prior.var)
