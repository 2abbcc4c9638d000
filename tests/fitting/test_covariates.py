import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import vebpm_py as vb
from tests.support import A, assert_close, assert_same_fit, dataset, stored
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
        fit.posterior_for(new.x, new.s, covariates=new).log_marginal,
        fit.posterior.log_marginal[new.index],
        1e-12,
    )
    assert_close(
        fit.predictive(new.s, covariates=new).logpmf(new.x),
        fit.predictive(SHIPS.s, covariates=SHIPS).logpmf(SHIPS.x)[new.index],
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


@pytest.mark.parametrize("x", [[*A, 0, 0], np.c_[[*A, 0, 0], [*A, 1, 4]]])
@pytest.mark.parametrize("level", ["c", "0"])
def test_a_level_with_only_zeros_has_a_rate_of_zero(x, level):
    fit = vb.fit_exact(x, covariates={"g": [*"aabbaabb", level, level]})
    fit = fit.column(0) if np.ndim(x) == 2 else fit
    rest = vb.fit_exact(A, covariates={"g": list("aabbaabb")})
    assert_close([fit.prior.var, fit.loglik], [rest.prior.var, rest.loglik], 1e-10)
    assert_close(fit.plug_in_posterior.rate, [*rest.plug_in_posterior.rate, 0, 0], 1e-10)
    found, z = fit.confidence_interval(), np.array([0] * 8 + [1, 1])
    if level == "c":
        assert_close([fit.prior.mean, *fit.coef], [rest.prior.mean, *rest.coef, -np.inf], 1e-10)
        low, high = found.coef[1]
        held = vb.fit_exact([*A, 0, 0], np.exp(high * z), covariates={"g": list("aabbaabbaa")})
    else:
        assert [fit.prior.mean, *fit.coef] == [-np.inf, np.inf, np.inf]
        assert np.isfinite(found.coef[:, 0]).all()
        low, high = found.mean
        held = vb.fit_exact([*A, 0, 0], mean=high, covariates={"g": list("aabbaabb00")})
    assert low == -np.inf
    assert 2 * (fit.loglik - held.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-6)


def test_a_number_that_singles_out_zeros_has_no_estimate():
    with pytest.warns(vb.FitWarning, match="unbounded"):
        assert not vb.fit_exact(A, covariates=np.equal(A, 0)).converged


@pytest.mark.parametrize("level", "0c")
def test_a_level_of_omitted_rows_alone_is_dropped(level):
    rest = vb.fit_exact(A, covariates={"g": list("aabbaabb")})
    covariates = {"g": [*"aabbaabb", level]}
    for options in ({"x": [*A, np.nan]}, {"x": [*A, 3], "weights": [1] * 8 + [0]}):
        found = vb.fit_exact(**options, covariates=covariates, nan_policy="omit")
        assert found.coef_names == ("g[b]",)
        assert_same_fit(found, rest)
    both = vb.fit_exact(np.c_[[*A, np.nan], [*A, 3]], covariates=covariates, nan_policy="omit")
    assert_close(both.prior.var[0], rest.prior.var, 1e-10)
    assert_close(both.plug_in_posterior[8, 0].mean, rest.prior.mean + rest.coef / 2, 1e-10)


@pytest.mark.parametrize(
    "form", [pd.Categorical, lambda g: list(map(str, g)), lambda g: np.array(g, "U1")]
)
def test_levels_without_a_frame(form):
    levels = [1, 2, 3, 1, 2, 3, 1, 2]
    assert_close(vb.fit_exact(A, covariates=form(levels)).coef, [1.9834, 0.0726], 1e-4)


@given(seed=st.integers(0, 999), held=st.sampled_from([{}, {"mean": 1}, {"var": 0}]))
def test_several_categories_equal_their_dense_indicators(seed, held):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.choice(list(name), 300) for name in ("ab", "cdefg", "hij")})
    frame.insert(1, "z", rng.normal(size=300))
    x, dense = rng.poisson(np.exp(rng.normal(1, 0.7, 300))), pd.get_dummies(frame, drop_first=True)
    order = np.array([1, 0, *range(2, 8)])
    found = vb.fit_exact(x, covariates=frame, **held)
    expected = vb.fit_exact(x, covariates=dense.to_numpy(float)[:, order], **held)
    assert_same_fit(found, expected)
    assert_close(found.coef, expected.coef, 1e-9)
    assert_allclose(found.standard_error.coef, expected.standard_error.coef, rtol=1e-5)
    assert_close(found.confidence_interval().coef, expected.confidence_interval().coef, 1e-7)


@pytest.mark.parametrize("storage", ["sparse", "mapped", "hdf5", "dask", "sparse dask"])
@pytest.mark.parametrize("entries", [1 << 24, 500])
def test_covariates_with_any_storage(storage, entries, tmp_path, monkeypatch):
    monkeypatch.setattr("vebpm_py._data.counts._ENTRIES_IN_MEMORY", entries)
    rng = np.random.default_rng(0)
    z, s = {"g": rng.choice(list("abc"), 200), "z": rng.normal(size=200)}, rng.uniform(1, 2, 200)
    x = rng.poisson(np.exp(rng.normal([-1, 0, 2, 8, 1], 1, (200, 5))))
    found = vb.fit_exact(stored(x, storage, tmp_path), s, covariates=z)
    intervals = found.confidence_interval()
    for j in range(5):
        alone = vb.fit_exact(x[:, j], s, covariates=z)
        assert_same_fit(found.column(j), alone)
        assert_allclose(found.standard_error.coef[j], alone.standard_error.coef, rtol=1e-5)
        assert_close(intervals.coef[j], alone.confidence_interval().coef, 1e-8)
        assert_close(found.posterior[:, j].mean, alone.posterior.mean, 1e-9)
        assert_close(found.column(j).posterior[5:9].mean, alone.posterior.mean[5:9], 1e-9)
    if "sparse" not in storage:
        assert_same_fit(vb.fit_exact(stored(x[:, 4], storage, tmp_path), s, covariates=z), alone)


def test_a_rare_category_that_samples_miss():
    x, s, z = regression(200_000)
    rare = np.isin(np.arange(x.size), [1, 2, 3])
    x[rare] = [40, 90, 20]
    found = vb.fit_exact(x, s, covariates=np.column_stack([z[:, 0], rare]))
    mean = found.prior.mean + z[rare, 0] * found.coef[0] + found.coef[1]
    assert found.converged
    assert (
        abs((found.plug_in_posterior.mean[rare] - mean).sum()) < 1e-7
    )  # The score of its coefficient.


def test_missing_covariates():
    z = pd.DataFrame({"dose": [1, 2, np.nan, 4, 5, 6, 7, 9]})
    with pytest.raises(ValueError, match=r"'dose'\]\[2\] = nan.*nan_policy"):
        vb.fit_exact(A, covariates=z)
    found = vb.fit_exact(A, covariates=z, nan_policy="omit")
    assert_same_fit(found, vb.fit_exact(np.delete(A, 2), covariates=z.dropna()))
    assert found.plug_in_posterior.var[2] == pytest.approx(found.prior.var)


def test_a_matrix_shares_one_design():
    z = pd.DataFrame({"site": list("abababab")})
    x = np.array([A, np.zeros(8), [0, 3, 0, 1, 0, 8, 0, 2]]).T
    with pytest.warns(vb.FitWarning):
        found = vb.fit_exact(x, covariates=z)
    alone = vb.fit_exact(A, covariates=z)
    assert list(found.status) == ["converged", "no_counts", "converged"]
    assert_allclose(found.standard_error.coef[0], alone.standard_error.coef)
    assert_close(vb.check(found, rng=0).kl[0], vb.check(alone, rng=0).divergences.kl_qp.sum(), 1e-8)
    assert_allclose(found.posterior[:, 0].mean, alone.posterior.mean)


def test_too_many_levels_are_refused():
    with pytest.raises(ValueError, match=r"limit of 500.*'id'"):
        vb.fit_exact(np.ones(1000), covariates=pd.DataFrame({"id": np.arange(1000).astype(str)}))
