"""Averaged posteriors, predictions and tests, against sums over a grid of every parameter."""

import json
import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special, stats

import vebpm_py as vb
from tests.support import REFERENCE, A, assert_close
from validation.simulate import counts

MU = np.linspace(-30, 20, 2001)
SDS = np.linspace(0.01, 2.99, 150) ** 2
SD_PRIOR = np.exp(-SDS / 2) * np.sqrt(SDS)


def on_grid(likelihood, groups, truncation=None):
    """Return rows' posteriors on MU, and sds x groups x MU of the groups' means' posteriors.

    Each group has a flat prior on its own mean. The last row of the result is a new one of group 0.
    """
    rows, means = np.zeros((len(groups) + 1, MU.size)), []
    for sd, weight in zip(SDS, SD_PRIOR, strict=True):
        kernel = stats.norm.pdf(np.arange(1 - MU.size, MU.size) * (MU[1] - MU[0]), scale=sd)
        kernel /= kernel.sum()

        def smooth(values, kernel=kernel):
            return np.array([np.convolve(row, kernel, "valid") for row in values]) + 1e-300

        marginal = smooth(likelihood)
        logs = np.log(marginal) - (0 if truncation is None else np.log(smooth(truncation)))
        # Means near the ends of the grid would lose part of their prior.
        each = np.exp([logs[groups == g].sum(axis=0) for g in np.unique(groups)]) * (
            abs(MU + 5) < 15
        )
        weight = weight * each.sum(axis=1).prod()
        each /= each.sum(axis=1, keepdims=True) + 1e-300
        rows += weight * np.vstack([likelihood * smooth(each[groups] / marginal), smooth(each[:1])])
        means.append((weight, each))
    return rows / rows.sum(axis=1, keepdims=True), means


def poisson(x, s):
    return stats.poisson.pmf(np.c_[x], np.c_[s] * np.exp(MU))


def assert_matches(posterior, mass):
    mean = mass @ MU
    sd = np.sqrt(mass @ MU**2 - mean**2)
    ends = np.array([np.interp([0.025, 0.975], row.cumsum() - row / 2, MU) for row in mass]).T
    assert_close((posterior.mean - mean) / sd, 0, 0.05)
    assert_close(posterior.sd / sd, 1, 0.05)
    assert_close((posterior.interval() - ends) / sd, 0, 0.1)


@pytest.mark.parametrize("case", json.loads((REFERENCE / "averaged.json").read_text()))
def test_references(case):
    posterior = vb.fit_exact(case["x"], case.get("s")).posterior
    for row in case["rows"]:
        own, sd = posterior[row["row"]], row["sd"]
        assert_close([(own.mean - row["mean"]) / sd, own.sd / sd - 1], 0, 0.05)
        assert_close((own.interval() - np.array([row["q025"], row["q975"]])) / sd, 0, 0.1)


@settings(max_examples=5)
@given(seed=st.integers(0, 999), mean=st.floats(0, 3), var=st.sampled_from([0, 0.3, 1]))
def test_rows_and_a_coefficient_of_two_groups(seed, mean, var):
    (x, s), groups = counts(12, mean, var, seed=seed), np.arange(12) % 2
    x[:2] += 1
    fit = vb.fit_exact(x, s, covariates={"g": groups.astype(str)})
    rows, means = on_grid(poisson(x, s), groups)
    assert_matches(fit.posterior, rows[:-1])
    assert_matches(fit.posterior_for(0, 0, covariates={"g": ["0"]}), rows[-1:])
    mass = sum(weight * np.correlate(second, first, "full") for weight, (first, second) in means)
    below = (mass.cumsum() - mass / 2) / mass.sum()
    found, places = fit.test("g[1]"), np.arange(1 - MU.size, MU.size) * (MU[1] - MU[0])
    low, high = np.interp([0.025, 0.975], below, places)
    assert_close(np.subtract([found.low, found.high], [low, high]) / (high - low) * 4, 0, 0.1)
    assert found.pvalue == pytest.approx(
        2 * min(below[MU.size - 1], 1 - below[MU.size - 1]), rel=0.15
    )


def test_truncated_counts_and_ranges():
    x, s = counts(30, 1.5, 0.5)
    x, s = x[x > 0], s[x > 0]
    low, high = np.where(x < 3, 1, x.clip(max=12)), np.select([x < 3, x >= 12], [2, np.inf], x)
    lam = np.c_[s] * np.exp(MU)
    within = stats.poisson.sf(np.c_[low] - 1, lam) - stats.poisson.sf(np.c_[high], lam)
    rows, _ = on_grid(within, np.zeros(x.size, int), -np.expm1(-lam))
    fit = vb.fit_exact(low, s, upper=high, zero_truncated=True)
    assert_matches(fit.posterior, rows[:-1])
    assert_close(fit.posterior.rate[x >= 12], fit.plug_in_posterior.rate[x >= 12], 1e-12)


def test_weights_stand_for_repeated_rows():
    weights = np.array([3, 1, 0, 2, 1, 1, 2, 1])
    fit, repeated = vb.fit_exact(A, weights=weights), vb.fit_exact(np.repeat(A, weights))
    assert_close(fit.posterior.mean.repeat(weights), repeated.posterior.mean, 1e-9)
    assert_close(fit.posterior.mean[2], fit.posterior_for(0).mean, 1e-9)


def test_a_level_with_only_zeros_gets_half_an_event():
    fit = vb.fit_exact([9, 11, 10, 0, 0], covariates={"g": list("aaabb")}, var=0)
    high = fit.posterior.interval()[1][-1]
    assert high == pytest.approx(np.log(stats.gamma.ppf(0.975, 0.5) / 2), abs=0.2)
    found = fit.test("g[b]")
    assert found.estimate == -np.inf < found.low < found.high < 0
    assert found.pvalue < 0.005


def test_contrasts_do_not_depend_on_a_first_level_with_only_zeros():
    rest = vb.fit_exact(A, covariates={"g": list("bbccbbcc")}).test("g[c]")
    fit = vb.fit_exact([*A, 0, 0], covariates={"g": list("bbccbbccaa")})
    assert_close(fit.test({"g[c]": 1, "g[b]": -1}).to_frame(), rest.to_frame(), 1e-3)


@pytest.mark.parametrize("n", [10, 300])
def test_no_result_depends_on_a_unit(n):
    (x, s), z = counts(n, 1, 0.5), np.random.default_rng(1).normal(size=n)
    plain, moved = (
        vb.fit_exact(x, s, covariates=z),
        vb.fit_exact(x, 1e6 * s, covariates=1e6 * z + 2e9),
    )
    assert_close(
        moved.posterior.interval(), np.array(plain.posterior.interval()) - np.log(1e6), 1e-7
    )
    assert moved.test("z0").pvalue == pytest.approx(plain.test("z0").pvalue, rel=1e-6)


@pytest.mark.parametrize(("n", "prior"), [(12_000, (0, 1)), (3000, (4, 1)), (400_000, (-3, 2))])
def test_averaging_is_skipped_only_where_it_moves_no_row(n, prior, monkeypatch):
    x, s = counts(n, *prior)
    fit, rows = vb.fit_exact(x, s), np.argsort(x / s)[np.r_[:50, -50:0]]
    while not isinstance(fit.posterior, vb.ExactPosterior):
        x, s = np.tile(x, 2)[: x.size * 5 // 4], np.tile(s, 2)[: x.size * 5 // 4]
        fit = vb.fit_exact(x, s)
    monkeypatch.setattr("vebpm_py._solve.averaging.NEGLIGIBLE", 0)
    plain, averaged = fit.posterior[rows], vb.fit_exact(x, s).posterior[rows]
    assert (
        0
        < np.max(abs(np.subtract([averaged.mean, averaged.sd], [plain.mean, plain.sd]) / plain.sd))
        < 0.002
    )


@pytest.mark.parametrize("form", [sparse.csr_array, lambda x: da.from_array(x, (7, 2))])
@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
def test_sharing_in_any_storage_and_for_one_column(form):
    rng = np.random.default_rng(0)
    x, z = rng.poisson(np.exp(rng.normal(2, 0.3, (12, 60)))), {"g": list("ab") * 6}
    x[:, 0], x[::2, 1] = 0, 0
    fit, alone = vb.fit_exact(x, covariates=z, share=True), vb.fit_exact(x, covariates=z)
    assert_close(fit.loglik, alone.loglik, 0)
    assert np.mean((fit.test("g[b]").high < alone.test("g[b]").high)[2:]) > 0.6
    other = pickle.loads(pickle.dumps(vb.fit_exact(form(x), covariates=z, share=True)))
    assert_close(other.posterior.sd, fit.posterior.sd, 1e-7)
    assert_close(fit.column(5).posterior.sd, fit.posterior.sd[:, 5], 1e-9)
    assert_close(fit.column(5).test("g[b]").pvalue, fit.test("g[b]").pvalue[5], 1e-9)
    assert (fit.posterior.rate[:, 0] == 0).all()
    assert np.isnan(fit.test("g[b]").qvalue[0])


def test_an_unusual_column_escapes_the_shared_prior():
    rng = np.random.default_rng(0)
    x = rng.poisson(np.exp(rng.normal(5, np.r_[2, np.full(999, 0.1)], (8, 1000))))
    low = vb.fit_exact(x, share=True).summary().to_frame()["low"]
    assert low[0, "var"] > 0.5 > 0.02 > low[1, "var"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: vb.fit_exact(A, np.arange(1, 9)).posterior,
        lambda: vb.fit_exact(A, np.arange(1, 9)).plug_in_posterior,
        lambda: vb.fit_variational(A).posterior,
        lambda: vb.fit_mixture(A).posterior,
    ],
)
@pytest.mark.parametrize("s", [0.05, 3, 400])
def test_a_new_count_at_each_rows_own_rate(build, s):
    posterior, mu = build()[[0, 4]], np.linspace(-150, 10, 32_001)[:, None]
    mass, new = posterior.pdf(mu) * (mu[1] - mu[0]), posterior.predictive(s)
    lam = s * np.exp(mu)
    for k in (0, 2, 30):
        assert_close(new.pmf(k), (mass * stats.poisson.pmf(k, lam)).sum(axis=0), 1e-8)
        assert_close(new.sf(k), (mass * special.gammainc(k + 1, lam)).sum(axis=0), 1e-8)
    mean = (mass * lam).sum(axis=0)
    assert_close(
        [new.mean(), new.var()], [mean, mean + (mass * (lam - mean) ** 2).sum(axis=0)], 1e-7
    )
    assert_close(
        np.mean(new.sample(20_000, rng=0) <= new.median(), axis=0), new.cdf(new.median()), 0.015
    )


def test_a_prediction_averages_but_for_its_moments():
    fit = vb.fit_exact(A)
    new, known = fit.predictive([1, 5]), vb.PoissonLogNormal(fit.prior.mean, fit.prior.var, [1, 5])
    assert_close([new.mean(), new.var()], [known.mean(), known.var()], 1e-12)
    rows, _ = on_grid(poisson(A, np.ones(8)), np.zeros(8, int))
    assert_close(new.sf(40), special.gammainc(41, np.c_[[1, 5]] * np.exp(MU)) @ rows[-1], 0.001)


def test_a_frame_of_rows():
    posterior = vb.fit_exact([4, 7, 5, 9, 3, 8, 6, 5, 7, 2, 0], [5] * 10 + [0]).posterior
    frame = posterior.to_frame(0.9, above=1)
    assert list(frame) == ["mean", "sd", "rate", "rate_low", "rate_high", "expected", "prob_above"]
    assert_close(frame["expected"], posterior.rate * ([5] * 10 + [0]), 1e-12)
    assert_close(posterior.cdf(np.log(frame["rate_low"])), 0.05, 1e-9)
    assert 0.4 < frame["prob_above"][9] < 0.5
    assert frame["rate"][10] == pytest.approx(56 / 50)
    assert vb.fit_exact(np.c_[A, A]).posterior.to_frame().index.shape == (16,)


def test_zeros_on_a_tiny_exposure_do_not_show_a_higher_rate():
    x, s = [1, 0, 2, 0, 0], [1e4, 1e4, 1e4, 1, 1]
    fit = vb.fit_exact(x, s, covariates={"g": list("aaabb")})
    for sign in (1, -1):
        found = fit.test({"g[b]": sign})
        assert found.low < 0 < found.high
        assert found.pvalue == 1
    levels = ["a"] * 500 + ["b"] * 2 + ["c"] * 3
    assert vb.fit_exact([0] * 502 + [4, 6, 5], covariates={"g": levels}).test("g[b]").pvalue == 1


def test_a_large_fit_is_unsure_far_beyond_its_covariates():
    x, z = counts(200_000, 4, 0.01)[0], np.linspace(0, 1, 200_000)
    fit = vb.fit_exact(x, covariates=z)
    far = fit.posterior_for([0], 0, covariates=[1000.5])
    expected = fit.prior.var + (1000 * fit.standard_error.coef[0]) ** 2
    assert far.var[0] == pytest.approx(expected, rel=0.01)


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
def test_predictions_from_nothing_and_from_very_little():
    fit = vb.fit_exact([[0, 1], [0, 3], [0, 9]])
    for posterior in (fit.posterior, fit.plug_in_posterior):
        new = posterior.predictive(1)
        assert new.pmf(0)[:, 0].tolist() == new.cdf(0)[:, 0].tolist() == [1, 1, 1]
        assert not new.pmf(2)[:, 0].any()
    assert vb.fit_exact(A).posterior[:0].sample().shape == (0,)
    new = vb.fit_exact([3, 9]).predictive(1)
    assert np.mean(new.sample(100_000, rng=0) <= 5) == pytest.approx(new.cdf(5), abs=0.01)


def test_an_empty_slice_on_a_cluster():
    fit = vb.fit_exact(da.from_array(np.array(A), 4), covariates=np.arange(8))
    assert fit.posterior[:0].compute().sd.shape == (0,)
