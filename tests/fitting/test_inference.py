import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vebpm_py as vb
from tests.support import A, assert_close, dataset
from validation.simulate import counts, regression

SHIPS = dataset("ships")


@pytest.fixture(scope="module")
def ships():
    return vb.fit_exact(SHIPS.x, SHIPS.s, covariates=SHIPS[["type", "year"]])


def test_a_contrast_equals_the_coefficient_under_another_first_level(ships):
    other = vb.fit_exact(SHIPS.x, SHIPS.s, covariates=SHIPS[["type", "year"]].replace("C", "0"))
    found, expected = ships.test({"type[B]": 1, "type[C]": -1}), other.test("type[B]")
    assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-3)
    weights = np.array([1, -1, 0, 0, 0])
    assert found.standard_error**2 == pytest.approx(weights @ ships.coef_covariance @ weights)
    assert_allclose(ships.coef_covariance.diagonal(), ships.standard_error.coef**2, rtol=1e-5)


def test_large_samples_give_walds_test():
    x, s, z = regression(30_000)
    fit = vb.fit_exact(x, s, covariates=z)
    found, score = fit.test("z3", level=0.9), fit.coef[3] / fit.standard_error.coef[3]
    assert found.pvalue == pytest.approx(2 * stats.norm.sf(abs(score)), rel=0.01)
    assert (found.high - found.low) / found.standard_error == pytest.approx(2 * 1.645, rel=0.01)


def test_four_against_four_holds_its_level():
    rng = np.random.default_rng(0)
    x = rng.poisson(np.exp(rng.normal(4, 0.4, (8, 2000))))
    found = vb.fit_exact(x, covariates={"g": list("aaaabbbb")}).test("g[b]")
    assert 0.015 < np.mean(found.pvalue < 0.05) < 0.065
    assert_allclose(found.qvalue, stats.false_discovery_control(found.pvalue))


def test_the_summary(ships):
    summary = ships.summary(0.9)
    frame, year = summary.to_frame(), ships.test("year", 0.9)
    assert list(frame.index) == ["mean", *ships.coef_names, "var"]
    fields = year.to_frame().iloc[0].drop("qvalue")
    assert_close(frame.loc["year", fields.index], fields, 1e-9)
    assert frame.loc["year", "rate_ratio_low"] == pytest.approx(np.exp(year.low))
    assert frame.loc["var", "pvalue"] == ships.overdispersion_test().pvalue
    assert all(text in repr(summary) for text in ("90% low", "rate ratio", "type[E]", "loglik"))


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
@pytest.mark.parametrize("held", [{}, {"var": 0}, {"mean": 0}, {"mean": 0, "var": 1}])
def test_the_summary_of_any_matrix(held):
    fit = vb.fit_exact(np.c_[A, np.zeros(8)], covariates=np.arange(8), **held)
    frame = fit.summary().to_frame()
    assert frame.loc[(0, "z0"), "low"] < fit.coef[0, 0] < frame.loc[(0, "z0"), "high"]
    assert frame.loc[0, "low"].isna().to_dict() == {k: k in held for k in ("mean", "z0", "var")}
    assert frame.loc[1, "low"].isna().all()
    assert np.isnan(fit.coef_covariance[1]).all()


def test_a_frame_of_tests_keeps_the_names_of_the_columns():
    fit = vb.fit_exact([[0, 1], [4, 3], [0, 9]]).with_column_names(["a", "b"])
    assert list(fit.test("mean").to_frame().index) == ["a", "b"]


def test_bad_contrasts(ships):
    with pytest.raises(ValueError, match=r"no coefficient 'type'.*'type\[B\]'"):
        ships.test("type")
    with pytest.raises(ValueError, match="not all 0"):
        ships.test({"year": 0})
    with pytest.raises(ValueError, match="share=True is for"):
        vb.fit_exact(A, share=True)


def test_compare(ships):
    fits = vb.fit_exact(SHIPS.x, SHIPS.s), vb.fit_variational(SHIPS.x, SHIPS.s)
    found = vb.compare(*fits, ships=ships)
    assert list(found.to_frame().index) == ["fit 1", "fit 2", "ships"]
    assert_close(found.bic[2], 7 * np.log(34) - 2 * ships.loglik, 1e-12)
    assert fits[1].elbo < found.loglik[1] < found.loglik[0]
    with pytest.raises(ValueError, match="fit 2 is of other counts"):
        vb.compare(ships, vb.fit_exact(A))
    for other in (vb.fit_exact([4, 4, 4]), vb.fit_exact([0, 3, 9], upper=[2, 3, 9])):
        with pytest.raises(ValueError, match="fit 2 is of other counts"):
            vb.compare(vb.fit_exact([0, 3, 9]), other)
    x = counts(600, 1, 1)[0].reshape(-1, 3)
    both = vb.compare(vb.fit_exact(x), vb.fit_exact(x, covariates=np.arange(200)))
    assert_close(both.bic[0, 1], vb.goodness_of_fit(vb.fit_exact(x[:, 1])).bic, 1e-12)


def test_the_verdict_says_when_the_priors_uncertainty_is_the_larger_error():
    few = vb.check(vb.fit_variational([4, 7, 5, 9, 3, 8, 6, 5, 7, 2], s=5), rng=0)
    assert "larger error" in few.verdict
    assert "larger error" not in vb.check(vb.fit_variational(*counts(2000, 0, 1)), rng=0).verdict


def test_laplaces_posterior_has_the_exact_mode_and_curvature():
    given = {"x": A, "s": 2, "mean": 0.5, "var": 3}
    q, p = vb.laplace_posterior(**given), vb.exact_posterior(**given)
    below, at, above = p.logpdf(q.mean + np.array([[-1e-3], [0], [1e-3]]))
    assert_close([(above - below) / 2e-3, (2 * at - above - below) / 1e-6 * q.var - 1], 0, 1e-5)
