"""The sparse algebra against dense."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse

import vebpm_py as vb
from tests.support import assert_close
from vebpm_py._kernels.sites.factor import Factor
from vebpm_py._kernels.sites.takahashi import count_work


def random_precision(rng, size, density):
    links = np.triu(rng.random((size, size)) < density, 1) * rng.normal(size=(size, size))
    links += links.T
    return links + np.diag(abs(links).sum(axis=0) + rng.uniform(0.01, 1, size))


@given(
    seed=st.integers(0, 999),
    size=st.integers(4, 90),
    density=st.sampled_from([0, 0.03, 0.2, 1]),
    sums=st.integers(0, 2),
)
def test_a_factor_matches_dense_algebra(seed, size, density, sums):
    rng = np.random.default_rng(seed)
    matrix, sets = (
        random_precision(rng, size, density),
        np.array_split(rng.permutation(size), 2)[:sums],
    )
    pairs = np.nonzero(np.triu(matrix))
    factor = Factor(size, pairs, sets)
    factor.update(np.bincount(factor.places, np.eye(size)[pairs]))  # Zeros must keep their places.
    factor.covariances()
    log_det = factor.update(np.bincount(factor.places, matrix[pairs]))
    basis = (
        linalg.null_space([1.0 * np.isin(range(size), own) for own in sets])
        if sums
        else np.eye(size)
    )
    inner = basis.T @ matrix @ basis
    covariance, vectors = basis @ np.linalg.inv(inner) @ basis.T, rng.normal(size=(3, size))
    assert_close(factor.covariances()[factor.places], covariance[pairs], 1e-10)
    assert_close(factor.solve(vectors), vectors @ covariance, 1e-10)
    assert_close(log_det, np.linalg.slogdet(inner)[1] + np.log(list(map(len, sets))).sum(), 1e-10)


def test_draws_have_the_covariance():
    rng = np.random.default_rng(0)
    matrix = random_precision(rng, 6, 0.4)
    pairs = np.nonzero(np.triu(matrix))
    factor = Factor(6, pairs, [np.arange(3)])
    factor.update(np.bincount(factor.places, matrix[pairs]))
    assert_close(np.cov(factor.draws(20_000, rng).T), factor.solve(np.eye(6)), 0.04)


@given(seed=st.integers(0, 999), density=st.floats(0, 0.3))
def test_the_work_is_counted_before_factoring(seed, density):
    matrix = random_precision(np.random.default_rng(seed), 25, density)
    pattern = sparse.csc_array(np.triu(matrix))
    count = count_work(pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64), 10**6)
    below = np.count_nonzero(np.tril(np.linalg.cholesky(matrix), -1), axis=0)
    assert count == np.sum(below * (below + 1) // 2)


def test_a_factor_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("vebpm_py._kernels.sites.factor.MAX_WORK", 20_000)
    rng = np.random.default_rng(0)
    x, (a, b) = rng.poisson(2, 2000), rng.integers(300, size=(2, 2000))
    with pytest.raises(ValueError, match="limit of 2e\\+04 multiplications"):
        vb.fit_ep(x, effects={"a": vb.Groups(a), "b": vb.Groups(b)})
    # In the order given this one would fill in, but in a good order it does not.
    assert vb.fit_ep(x, effects={"few": vb.Groups(a % 2), "b": vb.Groups(b)}).converged
