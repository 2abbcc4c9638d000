"""Labels and masks are honoured, or the call is refused: in fits and in predictions alike."""

import datetime

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import vebpm_py as vb
from tests.support import A, assert_close, assert_same_fit

X, S, Z = pd.Series(A), pd.Series([1, 2, 0.5, 1, 4, 1, 2, 2]), pd.Series([0] * 4 + [1] * 4)
D = pd.DataFrame({"a": A, "b": [50, 90, 20, 70, 400, 30, 60, 150]})
MASKED = np.ma.array(S, mask=np.arange(8) == 4)
SWAPPED = pd.Series({"b": 0.1, "a": 2})


def regression():
    return vb.fit_exact(A, covariates={"z": Z})


@pytest.mark.parametrize(
    "call",
    [
        lambda: vb.fit_exact(X, covariates={"z": Z[::-1]}),
        lambda: vb.fit_exact(A, covariates={"y": S, "z": Z[::-1]}),
        lambda: vb.fit_exact(X, upper=X[::-1] + 20),
        lambda: vb.fit_mixture(X, weights=S[::-1]),
        lambda: regression().posterior_for(X, covariates=Z[::-1].to_frame("z")),
        lambda: regression().predictive(S, covariates={"z": Z[::-1]}),
        lambda: vb.fit_exact(D).posterior_for(D, S[::-1]),
        lambda: vb.fit_exact(D).posterior_for(D[["b", "a"]]),
        lambda: vb.fit_exact(pl.from_pandas(D)).posterior_for(pl.from_pandas(D[["b", "a"]])),
        lambda: vb.fit_exact(D).posterior_for(D.iloc[0][::-1]),
        lambda: vb.fit_exact(D).predictive(D[["b", "a"]]),
        lambda: vb.fit_exact(D, D[["b", "a"]] + 1),
        lambda: vb.fit_exact(D, var=SWAPPED),
        lambda: vb.fit_variational(D, mean=SWAPPED),
        lambda: vb.exact_posterior(D, mean=0, var=SWAPPED),
        lambda: vb.exact_posterior(X, mean=Z[::-1], var=1),
        lambda: vb.PoissonLogNormal(Z, S[::-1]),
    ],
)
def test_labels_in_another_order(call):
    with pytest.raises(ValueError, match=r"differ, first at position 0: (\d|'\w') against"):
        call()


def test_labels_in_one_order():
    assert_close(vb.fit_exact(X, covariates={"z": Z}).coef, 1.6537, 1e-4)
    assert_close(regression().predictive(S, covariates={"z": Z}).mean()[0], 1.0845, 1e-4)
    assert vb.fit_exact(D, var=SWAPPED[::-1]).prior.var.tolist() == [2, 0.1]


def test_a_mask_in_new_rows():
    fit = vb.fit_exact(D)
    with pytest.raises(vb.BadValueError, match=r"s\[4.* is missing; pass nan_policy"):
        fit.posterior_for(D.values, MASKED)
    with pytest.raises(vb.BadValueError, match=r"s\[4.* is missing$"):  # It has no such keyword.
        fit.predictive(MASKED)
    assert_close(
        fit.posterior_for(D.values, MASKED, nan_policy="omit").mean[4],
        fit.posterior_for(0, 0).mean,
        1e-12,
    )


def test_a_missing_covariate_in_new_rows():
    fit, new = regression(), {"z": [0, np.nan]}
    with pytest.raises(vb.BadValueError, match="nan_policy"):
        fit.posterior_for([1, 2], covariates=new)
    found = fit.posterior_for([1, 2], covariates=new, nan_policy="omit")
    assert_close(found.mean[1], fit.posterior_for(0, 0, covariates={"z": [0.5]}).mean, 1e-12)


@pytest.mark.parametrize(
    ("x", "s"),
    [
        (np.array(A), da.from_array(MASKED, 4)),
        (da.from_array(np.array(A), 3), MASKED),
        (da.from_array(np.ma.array(A, mask=MASKED.mask), 3), S),
        (sparse.csr_array(np.c_[A]), da.from_array(MASKED, 4)),
        ([np.ma.array([k], mask=[hidden]) for k, hidden in zip(A, MASKED.mask, strict=True)], S),
    ],
)
def test_a_mask_in_any_container(x, s):
    with pytest.raises(vb.BadValueError, match=r"\[4.* is missing"):
        vb.fit_exact(x, s)
    prior = vb.fit_exact(x, s, nan_policy="omit").prior
    assert_close(np.ravel([prior.mean, prior.var]), [-0.1250, 0.9324], 1e-4)


@pytest.mark.parametrize("kind", ["coo", "csr", "csc"])
def test_duplicate_entries_do_not_wrap_around(kind):
    values, rows = np.array([200, 100, 3, 9, 40], np.uint8), [0, 0, 1, 2, 3]
    x = {
        "coo": sparse.coo_array((values, (rows, [0] * 5))),
        "csr": sparse.csr_array((values, [0] * 5, [0, 2, 3, 4, 5])),
        "csc": sparse.csc_array((values, rows, [0, 5])),
    }[kind]
    assert_same_fit(vb.fit_exact(x), vb.fit_exact([[300], [3], [9], [40]]))
    assert_same_fit(
        vb.fit_exact(sparse.coo_array((values, (rows,)))), vb.fit_exact([300, 3, 9, 40])
    )


@pytest.mark.parametrize("value", [datetime.date(2020, 1, 1), datetime.timedelta(1), [1], b"\xff"])
def test_columns_that_are_not_numbers_are_named(value):
    frame = pl.DataFrame({"x": A, "odd": [value] * 8})
    for given in ({"x": frame}, {"x": frame["odd"]}, {"x": A, "covariates": frame}):
        with pytest.raises(TypeError, match="'odd'"):
            vb.fit_exact(**given)


def test_wide_integers():
    wide = pl.DataFrame({"x": A, "z": Z}).cast(pl.Int128)
    assert_same_fit(vb.fit_exact(wide["x"], covariates=wide[["z"]]), regression())
    assert_same_fit(vb.fit_exact(wide), vb.fit_exact(np.c_[A, Z]))


def test_errors_have_fields_and_plain_values():
    fit = vb.fit_exact(A, covariates={"g": pd.Categorical([1, 2] * 4)})
    with pytest.raises(vb.BadValueError, match=r"^covariates\['g'\]\[1\] = 9 is") as caught:
        fit.predictive(covariates={"g": np.array([1, 9])})
    assert (caught.value.argument, caught.value.column, caught.value.position) == (
        "covariates",
        "g",
        (1,),
    )
