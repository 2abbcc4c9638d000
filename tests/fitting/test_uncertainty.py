import numpy as np
import pytest
from scipy import stats

import vebpm_py as vb
from tests.support import A, assert_close, dataset

DROP = stats.chi2.ppf(0.9, 1) / 2


@pytest.mark.parametrize("x", [A, [2, 3, 3, 4, 3, 3], [0] * 50 + [1, 9]])
def test_interval_ends_lie_on_the_likelihood_contour(x):
    fit = vb.fit_exact(x)
    found = fit.confidence_interval(0.9)
    for name in ("mean", "var"):
        low, high = getattr(found, name)
        assert low <= getattr(fit.prior, name) < high
        for end in (low, high):
            drop = fit.loglik - vb.fit_exact(x, **{name: end}).loglik
            assert drop < DROP if end == 0 else drop == pytest.approx(DROP, abs=1e-7)


def test_intervals_of_the_intercept_and_coefficients():
    data = dataset("us_fatalities")
    fit = vb.fit_exact(data.x, data.s, covariates=data[["beertax", "income"]])
    found = fit.confidence_interval(0.9)
    for end in found.coef[1]:
        held = vb.fit_exact(data.x, data.s * np.exp(end * data.income), covariates=data.beertax)
        assert fit.loglik - held.loglik == pytest.approx(DROP, abs=1e-7)
    held = vb.fit_exact(data.x, data.s, mean=found.mean[0], covariates=data[["beertax", "income"]])
    assert fit.loglik - held.loglik == pytest.approx(DROP, abs=1e-7)


def test_the_intercept_of_a_covariate_far_from_zero():
    rng = np.random.default_rng(0)
    z = rng.normal(size=500)
    x = rng.poisson(np.exp(1 + 0.3 * z + 0.5 * rng.normal(size=500)))
    fit = vb.fit_exact(x, covariates=z + 1e5)
    found = fit.confidence_interval()
    np.testing.assert_allclose(found.mean, -1e5 * found.coef[0, ::-1], rtol=1e-3)
    assert vb.fit_exact(x, covariates=z + 1e5, start=fit).n_iter == 1


def test_an_interval_that_never_closes():
    x = np.add(A, 1)
    assert vb.fit_exact(x, zero_truncated=True).confidence_interval().mean[0] == -np.inf
    z = [0.1, -0.1, 0.6, 0.1, -0.5, 0.4, 1.3, 0.9]
    fit = vb.fit_exact(x, zero_truncated=True, censored=x > 11, covariates=z)
    assert fit.confidence_interval().var[1] == np.inf


def test_what_does_not_apply_is_nan_and_says_so():
    fit = vb.fit_exact([2, 3, 3, 4, 3, 3])
    assert np.isnan(fit.standard_error.var)
    assert "no standard error" in repr(fit)
    assert vars(fit.overdispersion_test()) == {"statistic": 0, "pvalue": 1}
    held = vb.fit_exact(A, var=1)
    assert np.isnan([held.standard_error.var, *held.confidence_interval().var]).all()
    with pytest.raises(ValueError, match="held"):
        held.overdispersion_test()


def test_overdispersion_uses_the_boundary_null():
    fit = vb.fit_exact(A)
    statistic = 2 * (fit.loglik - stats.poisson.logpmf(A, np.mean(A)).sum())
    found = fit.overdispersion_test()
    assert found.statistic == pytest.approx(statistic)
    assert found.pvalue == pytest.approx(stats.chi2.sf(statistic, 1) / 2)
    null = vb.fit_exact(np.random.default_rng(0).poisson(4, (1000, 3000))).overdispersion_test()
    assert 0.035 < np.mean(null.pvalue < 0.05) < 0.06


def test_the_profile_peaks_at_each_fit():
    fit = vb.fit_exact(A)
    curve = fit.profile()
    assert curve.var[curve.loglik.argmax()] == fit.prior.var
    assert_close(curve.elbo.max(), vb.fit_variational(A).elbo, 1e-12)
    assert_close(fit.profile([0.5]).loglik, vb.fit_exact(A, var=0.5).loglik, 1e-12)


@pytest.mark.parametrize("x", [[9516583, 102818], [7, 4 * 10**7, 10**6]])
def test_the_lower_end_of_var_for_a_few_large_counts(x):
    fit = vb.fit_exact(x)
    drop = fit.loglik - vb.fit_exact(x, var=fit.confidence_interval(0.9).var[0]).loglik
    assert drop == pytest.approx(DROP, abs=1e-6)


@pytest.mark.parametrize("dummy", [False, True])
def test_an_extreme_covariate_leaves_intervals_finite(dummy):
    rng = np.random.default_rng(0)
    x = rng.poisson(np.exp(rng.normal(0, 0.9, 200)))
    z = (np.arange(200) % 10 == 1) * 1.0 if dummy else rng.normal(size=200)
    x[0], z[0] = 0, -999999
    (low, high), rest = (
        vb.fit_exact(x, covariates=z).confidence_interval().coef[0],
        vb.fit_exact(x[1:], covariates=z[1:]),
    )
    assert -1e-4 < low < high
    assert high == pytest.approx(rest.confidence_interval().coef[0, 1], abs=0.1)
