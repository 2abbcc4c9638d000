import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vebpm_py as vb
from tests.support import dataset
from validation.simulate import counts, regression


def test_one_normal_misses_the_zeros_of_doctor_visits():
    x = dataset("doctor_visits").x
    fit = vb.fit_exact(x)
    found = vb.goodness_of_fit(fit)
    assert "poorly" in found.verdict
    assert "5,901 zeros against 6,308 seen" in found.verdict
    assert_allclose([found.aic, found.bic], np.array([4, 2 * np.log(x.size)]) - 2 * fit.loglik)
    assert vb.goodness_of_fit(vb.fit_mixture(x, family="nonparametric")).aic < found.aic


def fits():
    x, s = counts(4000, 0.5, 1)
    yield vb.fit_exact(x, s)
    yield vb.fit_mixture(x, s, family="nonparametric")
    yield vb.fit_exact(
        x[x > 0].clip(max=12), s[x > 0], zero_truncated=True, censored=x[x > 0] >= 12
    )
    yield vb.fit_exact(*counts(4000, 9, 0.01))
    x, s, z = regression(4000)
    yield vb.fit_exact(x, s, covariates=z)


def test_a_true_model_passes_with_normal_residuals():
    for fit in fits():
        found = vb.goodness_of_fit(fit, rng=0)
        assert found.pvalue > 0.001
        assert found.expected.sum() == pytest.approx(found.observed.sum())
        assert stats.kstest(found.residuals, "norm").pvalue > 0.01


def test_expected_frequencies_match_a_sum_over_rows():
    x, s = counts(3000, 3, 0.01)
    fit = vb.fit_variational(x, s)
    found = vb.goodness_of_fit(fit)
    below = fit.predictive(s).cdf(found.counts[:, None] - 1).sum(axis=1)
    assert_allclose(found.expected, np.diff(below, append=x.size), atol=1e-7)
    assert found.loglik > fit.elbo


def test_a_matrix_is_refused():
    with pytest.raises(ValueError, match=r"fit.column\(j\)"):
        vb.goodness_of_fit(vb.fit_exact(np.eye(3)))
