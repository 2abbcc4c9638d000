import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from tests.support import assert_close, reference
from vebpm_py import PoissonLogNormal


@pytest.mark.parametrize("name", ["logpmf", "logcdf", "logsf"])
def test_every_reference_row(name):
    table = reference("distribution")
    counts = PoissonLogNormal(table["mean"], table["var"], table.s)
    assert_close(getattr(counts, name)(table.x), table[name], 1e-10)


@pytest.mark.parametrize(
    ("x", "mean", "var", "expected", "digits"),
    [
        (0, 4, 3600, -0.755867464005, 12),
        (2_000_000, 3, 6.25, -26.93982197, 8),
        (500, 0, 0.01, -1459.76239018, 8),
        (2, -20, 10, -21.523, 3),
    ],
)
def test_hard_values(x, mean, var, expected, digits):
    assert round(PoissonLogNormal(mean, var).logpmf(x), digits) == expected


def test_grundys_table():
    """Grundy 1951, Biometrika 38:427-434."""
    published = [
        [[0.9749, 0.0234], [0.9022, 0.0538], [0.8317, 0.0593]],
        [[0.1792, 0.1512], [0.2908, 0.1123], [0.3416, 0.0879]],
        [[0.0000, 0.0000], [0.0069, 0.0065], [0.0365, 0.0193]],
    ]
    counts = PoissonLogNormal(np.log(10) * np.array([-2, 0.5, 3])[:, None, None], [[2], [8], [16]])
    assert_allclose(counts.pmf([0, 1]), published, atol=1e-4)


@given(mean=st.floats(-8, 4), var=st.floats(0, 20))
def test_pmf_sums_to_the_cdf_and_to_one(mean, var):
    counts, k = PoissonLogNormal(mean, var), np.arange(60)
    assert_allclose(np.cumsum(counts.pmf(k)), counts.cdf(k), rtol=1e-10)
    assert_close(counts.pmf(k).sum() + counts.sf(59), 1, 1e-12)


def test_ppf_inverts_cdf():
    counts, k = PoissonLogNormal(1, 2, s=3), np.array([0, 1, 2, 17, 400, 10**4])
    assert_array_equal(counts.ppf(counts.cdf(k)), k)
    assert_array_equal(counts.ppf(counts.cdf(k) + 1e-11), k + 1)
    assert_array_equal(counts.ppf([0, 1]), [0, np.inf])


def test_no_variance_is_the_poisson():
    k, poisson = np.array([-1, 0, 2.5, 7, 80]), stats.poisson(6)
    for name in ("logpmf", "logcdf", "logsf"):
        assert_close(
            getattr(PoissonLogNormal(np.log(3), 0, 2), name)(k), getattr(poisson, name)(k), 1e-12
        )


def test_a_mean_at_the_edge_of_floating_point():
    assert_array_equal(PoissonLogNormal([705, 708, 709, 720], 0).sf(0), 1)


def test_no_exposure_means_no_counts():
    counts = PoissonLogNormal(0, 1, s=0)
    assert_close([counts.pmf(0), counts.pmf(1), counts.cdf(0), counts.sf(3)], [1, 0, 1, 0], 1e-14)


def test_moments_and_samples_follow_the_pmf():
    counts, k = PoissonLogNormal(0.5, 0.3, 2), np.arange(3000)
    expected = stats.rv_discrete(values=(k, counts.pmf(k))).stats(moments="mvsk")
    assert_allclose(
        [counts.mean(), counts.var(), counts.skewness(), counts.kurtosis()], expected, 1e-8
    )
    draws = counts.sample(50_000, rng=0)
    assert_allclose((draws[:, None] <= k[:10]).mean(axis=0), counts.cdf(k[:10]), atol=0.008)


def test_tabulated_tails_match_direct_ones():
    s = np.exp(np.random.default_rng(0).normal(size=20_000))
    assert_close(
        PoissonLogNormal(0, 0.2, s).logsf(3)[:300],
        PoissonLogNormal(0, 0.2, s[:300]).logsf(3),
        1e-10,
    )


@pytest.mark.parametrize("k", [1e60, 1e100, 1e308])
def test_counts_beyond_any_data(k):
    counts = PoissonLogNormal(0, 1)
    assert (counts.cdf(k), counts.sf(k)) == (1, 0)
    assert counts.logsf(k) == pytest.approx(stats.norm.logsf(np.log(k)), rel=1e-12)
    assert counts.logpmf(k) == pytest.approx(stats.norm.logpdf(np.log(k)) - np.log(k), rel=1e-12)
