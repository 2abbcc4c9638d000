import numpy as np
import pytest

import vebpm_py as vb
from tests.support import A, assert_close, dataset, slow_at_least, slow_log_marginal, slow_maximum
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
    marginal = fit.predictive(s)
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
