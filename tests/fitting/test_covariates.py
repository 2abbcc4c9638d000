import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import vebpm_py as vb
from tests.support import A, assert_close, assert_same_fit, dataset
from validation.simulate import regression

SHIPS = dataset("ships")


@pytest.mark.parametrize("fit", [vb.fit_exact, vb.fit_variational])
def test_badly_scaled_columns_give_the_same_fit(fit):
    x, s, z = regression(20_000)
    scale, shift = np.array([1e9, 1e-9, 1, 3e4]), np.array([0, 0, 1e6, 5e4])
    plain, moved = fit(x, s, covariates=z), fit(x, s, covariates=z * scale + shift)
    assert_close(moved.coef * scale, plain.coef, 1e-8)
    assert_close(moved.posterior.mean, plain.posterior.mean, 1e-8)


@pytest.mark.parametrize(
    "frame", [lambda f: f, lambda f: f.astype({"type": "category"}), pl.from_pandas]
)
def test_categories_equal_their_indicators(frame):
    found = vb.fit_exact(SHIPS.x, SHIPS.s, covariates=frame(SHIPS[["type", "year"]]))
    by_hand = np.column_stack([*(SHIPS.type == level for level in "BCDE"), SHIPS.year])
    assert found.coef_names == ("type[B]", "type[C]", "type[D]", "type[E]", "year")
    assert_allclose(found.coef, vb.fit_exact(SHIPS.x, SHIPS.s, covariates=by_hand).coef)
    assert "type[B]" in repr(found)


def test_new_rows_use_the_coding_of_the_fit():
    fit = vb.fit_exact(SHIPS.x, SHIPS.s, covariates=SHIPS[["type", "year"]])
    new = SHIPS[SHIPS.type == "C"]
    assert_close(
        fit.posterior_for(new.x, new.s, covariates=new).mean, fit.posterior.mean[new.index], 1e-12
    )
    assert_close(
        fit.predictive(new.s, covariates=new).logpmf(new.x),
        fit.posterior.log_marginal[new.index],
        1e-12,
    )
    with pytest.raises(ValueError, match=r"'Z'.*not seen"):
        fit.predictive(covariates=pd.DataFrame({"type": ["Z"], "year": [60]}))
    with pytest.raises(ValueError, match="covariates"):
        fit.predictive()


def test_collinear_columns_are_named():
    z = pd.DataFrame(
        {"a": np.arange(8.0), "fine": np.arange(8.0) ** 2, "b": 3 - 2 * np.arange(8.0)}
    )
    with pytest.raises(ValueError, match="collinear: 'a', 'b'\\. "):
        vb.fit_exact(A, covariates=z)
    with pytest.raises(ValueError, match="collinear: 'z0'"):
        vb.fit_exact(A, covariates=np.full(8, 0.1))


@pytest.mark.parametrize("level", ["a", "z"])
def test_a_category_with_only_zeros_is_named(level):
    group = pd.DataFrame({"site": [level, "m", level, "m", "n", "n", "m", "n"]})
    with pytest.raises(ValueError, match=f"'site' has only zero counts in the category '{level}'"):
        vb.fit_exact(A, covariates=group)


def test_a_rare_category_that_samples_miss():
    x, s, z = regression(200_000)
    rare = np.isin(np.arange(x.size), [1, 2, 3])
    x[rare] = [40, 90, 20]
    found = vb.fit_exact(x, s, covariates=np.column_stack([z[:, 0], rare]))
    mean = found.prior.mean + z[rare, 0] * found.coef[0] + found.coef[1]
    assert found.converged
    assert abs((found.posterior.mean[rare] - mean).sum()) < 1e-7  # The score of its coefficient.


def test_missing_covariates():
    z = pd.DataFrame({"dose": [1, 2, np.nan, 4, 5, 6, 7, 9]})
    with pytest.raises(ValueError, match=r"'dose'\]\[2\] = nan.*nan_policy"):
        vb.fit_exact(A, covariates=z)
    found = vb.fit_exact(A, covariates=z, nan_policy="omit")
    assert_same_fit(found, vb.fit_exact(np.delete(A, 2), covariates=z.dropna()))
    assert found.posterior.var[2] == pytest.approx(found.prior.var)


def test_a_matrix_shares_one_design():
    z = pd.DataFrame({"site": list("abababab")})
    x = np.array([A, np.zeros(8), [0, 3, 0, 1, 0, 8, 0, 2]]).T
    with pytest.warns(vb.FitWarning):
        found = vb.fit_exact(x, covariates=z)
    alone = vb.fit_exact(A, covariates=z)
    assert list(found.status) == ["converged", "no_counts", "unbounded"]
    assert_allclose(found.standard_error.coef[0], alone.standard_error.coef)
    assert vb.check(found, rng=0).grade[2] == "poor"
    assert_allclose(found.posterior[:, 0].mean, alone.posterior.mean)


def test_too_many_levels_are_refused():
    with pytest.raises(ValueError, match=r"limit of 500.*'id'"):
        vb.fit_exact(np.ones(1000), covariates=pd.DataFrame({"id": np.arange(1000).astype(str)}))
