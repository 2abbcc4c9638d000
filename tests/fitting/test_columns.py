import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import vebpm_py as vb
from tests.support import assert_close, assert_same_fit, stored
from vebpm_py._data import counts

RNG = np.random.default_rng(0)
S = np.exp(RNG.normal(0, 1.5, 400))
X = RNG.poisson(
    S[:, None] * np.exp(RNG.normal([-5, -2, 0, 3, 20, 1], [1, 2, 1, 0.5, 1e-4, 0], (400, 6)))
)


@pytest.mark.parametrize("fit", [vb.fit_exact, vb.fit_variational])
@pytest.mark.parametrize(
    "options", [{}, {"s": S}, {"s": S, "weights": np.arange(400) % 3}, {"s": 2, "mean": 0.5}]
)
def test_each_column_equals_its_own_fit(fit, options):
    found = fit(sparse.csr_array(X), **options)
    for j in range(X.shape[1]):
        alone = fit(X[:, j], **options)
        assert_same_fit(found.column(j), alone)
        assert_close(found.posterior[:, j].mean, alone.posterior.mean, 1e-9)
        if alone.method == "exact":
            assert_allclose(found.standard_error.var[j], alone.standard_error.var, rtol=1e-5)


@pytest.mark.parametrize("kind", ["csc", "csr", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("container", [sparse.coo_array, sparse.coo_matrix])
def test_every_sparse_format(kind, container):
    assert_same_fit(vb.fit_exact(container(X).asformat(kind), S), vb.fit_exact(X, S))


def test_duplicates_and_stored_zeros_and_the_input_is_untouched():
    x = sparse.csc_array(([2.0, 5, 0, 1, 9], [0, 0, 1, 2, 3], [0, 5]), (5, 1))
    assert_same_fit(vb.fit_exact(x), vb.fit_exact([[7], [0], [1], [9], [0]]))
    assert x.nnz == 5


def test_empty_and_unbounded_columns_do_not_stop_the_rest():
    x = np.column_stack([X[:, 2], np.zeros((400, 2))])
    with pytest.warns(vb.FitWarning, match="no_counts in 2 of 3") as caught:
        assert list(vb.fit_exact(x).status) == ["converged", "no_counts", "no_counts"]
    assert len(caught) == 1
    with pytest.warns(vb.FitWarning, match="unbounded in 2 of 3"):
        assert vb.fit_exact(x, mean=0).converged.tolist() == [True, False, False]


def test_missing_entries_and_rows_without_exposure():
    x, s = X[:, :4].astype(float), S.copy()
    x[5, 1], x[9], s[9] = np.nan, 0, 0
    with pytest.raises(ValueError, match=r"x\[5, 1\] = nan"):
        vb.fit_exact(x, s)
    found = vb.fit_exact(sparse.csr_array(x), s, nan_policy="omit")
    assert_same_fit(found.column(1), vb.fit_exact(np.delete(x[:, 1], [5, 9]), np.delete(s, [5, 9])))
    assert_allclose(found.plug_in_posterior[[5, 9], 1].var, found.prior.var[1])
    x[9, 3] = 1
    with pytest.raises(ValueError, match=r"s\[9\] = 0"):
        vb.fit_exact(x, s, nan_policy="omit")


@pytest.mark.parametrize(
    "key",
    [
        np.s_[3],
        np.s_[:, 2],
        np.s_[5, 1],
        np.s_[::-7, [3, 0, 3]],
        np.s_[[1, 4], [2, 0]],
        np.s_[S > 9],
    ],
)
def test_blocks_index_like_an_array(key):
    fit = vb.fit_exact(sparse.csr_array(X), S)
    whole = vb.exact_posterior(X, S[:, None], mean=fit.prior.mean, var=fit.prior.var)
    assert_allclose(fit.plug_in_posterior[key].mean, whole.mean[key], atol=1e-12)
    assert_allclose(fit.plug_in_posterior.rate, whole.rate)
    assert_allclose(fit.posterior[key].mean, fit.posterior.mean[key], atol=1e-10)


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
def test_a_huge_sparse_matrix_is_never_made_dense():
    x = sparse.coo_array(([3, 1, 9], ([0, 5, 999_999], [0, 0, 19_999])), (10**6, 20_000))
    fit = vb.fit_variational(x)
    assert fit.converged.sum() == 2
    assert fit.posterior[:10, -1].shape == (10,)
    with pytest.raises(ValueError, match="index a part"):
        _ = fit.posterior.mean


def test_names_frames_pickles_and_intervals():
    fit = vb.fit_exact(pd.DataFrame(X, columns=list("abcdef")), S)
    frame = pickle.loads(pickle.dumps(fit)).to_frame()
    assert list(frame.index) == list("abcdef")
    assert_array_equal(frame["se_var"], fit.standard_error.var)
    assert_allclose(
        fit.confidence_interval().var[2],
        vb.fit_exact(X[:, 2], S).confidence_interval().var,
        rtol=1e-6,
    )


def test_tall_columns_of_large_counts_take_the_vector_path():
    x = np.random.default_rng(1).poisson(np.exp(RNG.normal([0, 12], 1, (80_000, 2))))
    s = np.linspace(1, 2, len(x))
    found = vb.fit_exact(x, s)
    for j in range(2):
        assert_same_fit(found.column(j), vb.fit_exact(x[:, j], s))


def test_a_mapped_matrix_is_read_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "_ENTRIES_IN_MEMORY", 200)
    np.save(tmp_path / "x.npy", X)
    found, expected = (
        vb.fit_exact(np.load(tmp_path / "x.npy", mmap_mode="r"), S),
        vb.fit_exact(X, S),
    )
    assert_same_fit(found, expected)
    assert_close(found.posterior[:, 1].mean, expected.posterior[:, 1].mean, 1e-9)


@pytest.mark.parametrize("x_storage", ["dense", "sparse", "mapped", "hdf5", "dask", "sparse dask"])
@pytest.mark.parametrize("s_storage", ["dense", "sparse", "hdf5", "dask"])
@pytest.mark.parametrize("covariates", [None, np.arange(400) % 7])
def test_an_exposure_for_each_entry(x_storage, s_storage, covariates, tmp_path):
    s = S[:, None] * np.random.default_rng(1).uniform(0.5, 2, X.shape)
    s[3, 0] = 0
    given = stored(X, x_storage, tmp_path), stored(s, s_storage, tmp_path)
    found = vb.fit_exact(*given, covariates=covariates)
    for j in (0, 3, 5):
        alone = vb.fit_exact(X[:, j], s[:, j], covariates=covariates)
        assert_same_fit(found.column(j), alone)
        assert_close(found.posterior[:, j].mean, alone.posterior.mean, 1e-9)
    s[300, 4] = -1
    with pytest.raises(vb.BadValueError, match=r"s\[300, 4\] = -1"):
        vb.fit_exact(given[0], stored(s, s_storage, tmp_path), covariates=covariates)


def test_a_sparse_matrix_of_one_column_and_empty_blocks():
    fit = vb.fit_exact(sparse.csr_array(X[:, 2:3]))
    assert_close(fit.column(0).posterior.mean, vb.fit_exact(X[:, 2]).posterior.mean, 1e-9)
    assert fit.posterior[:0].mean.shape == (0, 1)
    assert vb.fit_exact(sparse.csr_array(X)).posterior[:, :0].mean.shape == (400, 0)
