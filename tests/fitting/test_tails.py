import numpy as np
import pytest
from scipy import stats

import vebpm_py as vb
from tests.support import (
    A,
    assert_close,
    assert_same_fit,
    dataset,
    grid_prior,
    slow_at_least,
    slow_log_marginal,
    slow_maximum,
)
from validation.simulate import counts, regression


def test_corbets_butterflies():
    data = dataset("corbet_butterflies")
    fit = vb.fit_exact(
        [*data.x, 25],
        weights=[*data.freq, 119],
        censored=[False] * 24 + [True],
        zero_truncated=True,
    )
    assert np.round([fit.prior.mean, fit.prior.var, fit.loglik], 4).tolist() == [
        1.1391,
        4.0668,
        -1669.9097,
    ]
    found = fit.unseen()
    assert (found.observed, round(found.total)) == (620, 813)
    assert 620 < found.interval[0] < 813 < found.interval[1]


def test_truncation_and_censoring_with_exposures_and_weights():
    x, s = counts(80, 1, 1)
    x, s, weights = x[x > 0].clip(max=9), s[x > 0], 1 + np.arange(80)[x > 0] % 3

    def loglik(mean, var):
        rows = np.where(
            x == 9, np.log(slow_at_least(x, s, mean, var)), slow_log_marginal(x, s, mean, var)
        )
        return weights @ (rows - np.log(slow_at_least(1, s, mean, var)))

    fit = vb.fit_exact(x, s, weights=weights, zero_truncated=True, censored=x == 9)
    theta, best = slow_maximum(loglik, [1, 1])
    assert_close([fit.prior.mean, fit.prior.var], theta, 1e-6)
    assert_close(fit.loglik, best, 1e-11)


@pytest.mark.parametrize(("mean", "var", "cap"), [(0, 1, 8), (5, 1e-3, 200)])
def test_compressed_tails_match_a_sum_over_rows(mean, var, cap):
    x, s = counts(20_000, mean, var)
    x, s = x[x > 0].clip(max=cap), s[x > 0]
    fit = vb.fit_exact(x, s, zero_truncated=True, censored=x == cap)
    marginal = vb.PoissonLogNormal(fit.prior.mean, fit.prior.var, s)
    rows = np.where(x == cap, marginal.logsf(x - 1), marginal.logpmf(x)) - marginal.logsf(0)
    assert_close(fit.loglik, rows.sum(), 1e-10)


def test_truncation_with_covariates_recovers_the_truth():
    x, s, z = regression(30_000)
    fit = vb.fit_exact(x[x > 0], s[x > 0], covariates=z[x > 0], zero_truncated=True)
    assert (abs(fit.coef - [0.3, -0.2, 0.1, 0]) < 4 * fit.standard_error.coef).all()
    low, high = fit.unseen(0.999).interval
    assert low < x.size < high


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ([1] * 9, {"zero_truncated": True}),
        ([1, 2, 10**3, 10**6], {"zero_truncated": True, "weights": [1000, 30, 3, 3]}),
        ([3, 5], {"censored": [True, True]}),
        ([1, 1, 1, 4, 9, 2], {"zero_truncated": True, "covariates": [1, 1, 1, 0, 0, 0]}),
    ],
)
def test_no_finite_maximum(x, options):
    with pytest.warns(vb.FitWarning, match="unbounded"):
        assert not vb.fit_exact(x, **options).converged


def test_refusals():
    with pytest.raises(ValueError, match=r"x\[2\] = 0.*zero_truncated"):
        vb.fit_exact([1, 2, 0], zero_truncated=True)
    with pytest.raises(ValueError, match=r"censored\[1\] = 2"):
        vb.fit_exact([1, 2], censored=[0, 2])
    with pytest.raises(ValueError, match="zero_truncated is not supported with a matrix"):
        vb.fit_exact(np.ones((3, 2)), zero_truncated=True)
    with pytest.raises(ValueError, match="zero_truncated"):
        vb.fit_exact(A).unseen()


@pytest.mark.parametrize(("mean", "ends"), [(2, (1, 9)), (2, (0, 4)), (3, (10, 40)), (3, (0, 25))])
@pytest.mark.parametrize("covariates", [False, True])
def test_ranges_against_a_grid(mean, ends, covariates):
    x, s = counts(60, mean, 1)
    hidden, z = (ends[0] <= x) & (x <= ends[1]), np.arange(60) % 2 * covariates
    low, high = np.where(hidden, ends[0], x), np.where(hidden, ends[1], x)

    def joint(mean, var, coef=0):
        mu, mass = grid_prior(mean + coef * z, var, 1001)
        within = stats.poisson.cdf(high, s * np.exp(mu)) - stats.poisson.cdf(
            low - 1, s * np.exp(mu)
        )
        return mu, mass * np.where(hidden, within, stats.poisson.pmf(x, s * np.exp(mu)))

    fit = vb.fit_exact(low, s, upper=high, covariates=z if covariates else None)
    estimates = [fit.prior.mean, fit.prior.var, *fit.coef]
    theta, best = slow_maximum(lambda *at: np.log(joint(*at)[1].sum(axis=0)).sum(), estimates)
    assert_close(estimates, theta, 1e-6)
    assert_close(fit.loglik, best, 1e-10)
    (mu, mass), posterior = joint(*estimates), fit.plug_in_posterior
    mass /= mass.sum(axis=0)
    assert_close(posterior.mean, (mu * mass).sum(axis=0), 1e-9)
    assert_close(posterior.var, ((mu - posterior.mean) ** 2 * mass).sum(axis=0), 1e-9)
    assert_close(posterior.rate, (np.exp(mu) * mass).sum(axis=0), 1e-9)
    assert_close(
        posterior.cdf(mu[520])[hidden], (mass.cumsum(axis=0) - mass / 2)[520, hidden], 1e-3
    )
    assert_close(posterior.cdf(posterior.ppf(0.9)), 0.9, 1e-9)


def test_large_counts_rounded_down_to_a_hundred():
    x, s = counts(300, 16, 0.5)
    low = x - x % 100
    fit, middle = (
        vb.fit_exact(low, s, upper=low + 99),
        vb.fit_exact(low + 49.5, s, allow_fractional=True),
    )
    assert_close(
        [fit.prior.var, fit.loglik], [middle.prior.var, middle.loglik + 300 * np.log(100)], 1e-7
    )
    assert_close(fit.posterior.var / middle.posterior.var, 1 + 100**2 / 12 / x, 1e-4)


def test_censoring_is_a_range_with_no_upper_end():
    x, flags = np.minimum(A, 7), np.greater_equal(A, 7)
    assert_same_fit(
        vb.fit_exact(x, upper=np.where(flags, np.inf, x)), vb.fit_exact(x, censored=flags)
    )
    assert_same_fit(vb.fit_exact(A, upper=A), vb.fit_exact(A))
    omitted = vb.fit_exact([*A, 1, np.nan], upper=[*A, np.nan, 9], nan_policy="omit")
    assert_same_fit(omitted, vb.fit_exact(A))
    assert_close(omitted.plug_in_posterior.mean[8:], omitted.prior.mean, 1e-12)
    for upper, reason in ((0, "below the count"), (2.5, "whole"), (np.nan, "missing")):
        with pytest.raises(vb.BadValueError, match=rf"upper\[1\].*{reason}"):
            vb.fit_exact([1, 2], upper=[1, upper])


def test_every_row_a_range_with_covariates():
    x, s, z = regression(3000)
    fit = vb.fit_exact(x - x % 3, s, upper=x - x % 3 + 2, covariates=z)
    assert (abs(fit.coef - [0.3, -0.2, 0.1, 0]) < 4 * fit.standard_error.coef).all()


def test_quantiles_of_a_wide_range():
    posterior = vb.fit_exact([1, 1], upper=[19, 1], mean=2, var=2).posterior[0]
    assert_close(posterior.ppf([0.6, 0.9, 0.975]), [1.936, 2.690, 2.988], 1e-3)


def test_a_fit_with_nothing_censored_can_be_checked():
    assert vb.check(vb.fit_exact(A, censored=[0] * 8), rng=0).trick_agrees
