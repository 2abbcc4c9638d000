"""Grouped fits against references, a brute-force oracle and their own identities."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import vebpm_py as vb
from tests.support import REFERENCE, assert_close, assert_same_fit, dataset
from validation import group_oracle as oracle
from vebpm_py._solve.batches import hessian

FITS = vb.fit_exact, vb.fit_variational
CASES = [case for case in json.loads((REFERENCE / "effects.json").read_text()) if "exact" in case]


def simulated(rows, groups, mean=0.5, group_var=0.5, var=0.4, seed=0):
    rng = np.random.default_rng(seed)
    g, z, s = rng.integers(groups, size=rows), rng.normal(size=rows), rng.lognormal(0, 0.7, rows)
    mu = mean + 0.3 * z + rng.normal(0, group_var**0.5, groups)[g] + rng.normal(0, var**0.5, rows)
    return rng.poisson(s * np.exp(mu)), s, z, g


def by(labels, var=None):
    return {"g": vb.Groups(labels, var=var)}


def assert_same(found, expected, tolerance=1e-6):
    assert_same_fit(found, expected, tolerance)
    assert_close(found.effects["g"].var, expected.effects["g"].var, tolerance)
    assert_close(np.append(found.coef, 0), np.append(expected.coef, 0), tolerance)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_the_references(case):
    table = dataset(case["file"].removesuffix(".csv"))
    options = {
        "covariates": table[case["covariates"]],
        "effects": by(table[case["effects"][0]["column"]]),
    }
    for method in {"exact", "variational"} & set(case):
        fit, known = getattr(vb, f"fit_{method}")(table.x, table.get("s"), **options), case[method]
        assert_close(
            [fit.prior.mean, *fit.coef, fit.prior.var, fit.effects["g"].var],
            [known["mean"], *known["coef"], known["var"], known["effects"][0]["var"]],
            1e-4,
        )
        objective = "loglik" if method == "exact" else "elbo"
        assert getattr(fit, objective) == pytest.approx(known[objective], abs=1e-3)
    fit, known = vb.fit_exact(table.x, table.get("s"), **options), case["exact"]
    errors, effect = fit.standard_error, fit.effects["g"]
    assert [*errors.coef, errors.var, effect.standard_error.var] == pytest.approx(
        [*known["se_coef"], known["se_var"], known["effects"][0]["se_var"]], rel=0.01
    )
    levels = effect.plug_in_posterior[:5]
    assert_close([levels.mean, levels.sd], list(known["first_levels"].values()), 1e-4)


def test_the_ordinary_mixed_model_is_lme4s():
    table = dataset("epilepsy")
    z = table[["trt"]].assign(base=np.log(table.base), age=np.log(table.age))
    fit = vb.fit_exact(table.x, covariates=z, var=0, effects=by(table.subject))
    assert [*fit.coef[:2], fit.effects["g"].var] == pytest.approx(
        [-0.3153, 1.0273, 0.2677], abs=1e-4
    )
    # lme4 stops at 0.3320 for age, which is 0.0006 standard errors away. Brute force prefers ours.
    numbers, centre = z.assign(trt=z.trt != "placebo").to_numpy(float), z.age.mean()
    ours, theirs = (
        oracle.loglik(
            table.x.to_numpy(),
            np.zeros(236),
            fit.prior.mean + numbers @ fit.coef + (numbers[:, 2] - centre) * (age - fit.coef[2]),
            table.subject.to_numpy(),
            0,
            fit.effects["g"].var,
        )
        for age in (fit.coef[2], 0.3320)
    )
    assert 0 < ours - theirs < 1e-6
    assert fit.loglik == pytest.approx(-671.177, abs=1e-3)


@given(
    seed=st.integers(0, 999),
    mean=st.floats(-4, 3),
    var=st.sampled_from([0, 0.02, 0.5, 3]),
    group_var=st.sampled_from([0, 0.01, 0.4, 2, 9]),
)
def test_both_objectives_match_brute_force(seed, mean, var, group_var):
    x, s, _, g = simulated(7, 3, mean, min(group_var, 1), min(var, 1), seed)
    weights = np.random.default_rng(seed).integers(1, 3, x.size)
    g = np.unique(g, return_inverse=True)[1]
    options = {"mean": mean, "var": var, "weights": weights, "effects": by(g, group_var)}
    slow = x, np.log(s), np.full(x.size, mean), g, var, group_var, weights
    assert vb.fit_exact(x, s, **options).loglik == pytest.approx(oracle.loglik(*slow), abs=2e-5)
    fit, best = vb.fit_variational(x, s, **options), oracle.best_gaussian(*slow)
    q, levels = fit.posterior, fit.effects["g"].posterior
    assert_close([fit.elbo, *q.mean, *q.var, *levels.mean, *levels.var], np.hstack(best), 1e-7)


@pytest.mark.parametrize("fit_with", FITS)
@pytest.mark.parametrize(("rows", "groups", "mean"), [(60, 20, -1), (300, 3, 4)])
def test_derivatives_match_differences(fit_with, rows, groups, mean):
    x, s, z, g = simulated(rows, groups, mean)
    kinds = {"z": z, "a": np.take(list("abc"), np.arange(rows) % 3), "b": np.where(z > 0, "u", "v")}
    fit = fit_with(x, s, covariates=kinds, effects=by(g))
    theta = np.nan_to_num(fit._solution.theta[0]) + 0.05
    at = lambda theta: fit._solver.expansion(fit._model, theta)  # noqa: E731
    slopes = np.array(
        [at(theta + d)[:, -1] - at(theta - d)[:, -1] for d in 1e-4 * np.eye(theta.size)]
    )
    assert_close(at(theta)[:-1, -1], slopes[:, -1] / 2e-4, 1e-3)
    assert_close(hessian(at(theta)), slopes[:, :-1] / 2e-4, 1e-3)


@pytest.mark.parametrize("fit_with", FITS)
def test_no_spread_is_the_boundary(fit_with):
    fit = fit_with([2, 4, 3, 3, 4, 2], effects=by([1, 1, 2, 2, 3, 3]))
    assert (fit.status, fit.prior.var, fit.effects["g"].var) == ("boundary", 0, 0)
    assert (fit.prior.mean, fit.trace[-1]) == pytest.approx((np.log(3), -9.550900))
    assert "var[g] is 0" in repr(fit)


@pytest.mark.parametrize("fit_with", FITS)
def test_a_variance_held_at_zero_gives_the_plain_fit(fit_with):
    x, s, z, g = simulated(200, 20)
    held, plain = fit_with(x, s, covariates=z, effects=by(g, 0)), fit_with(x, s, covariates=z)
    assert_same_fit(held, plain, 1e-7)
    assert_close(held.plug_in_posterior.mean, plain.plug_in_posterior.mean, 1e-7)


@pytest.mark.parametrize("fit_with", FITS)
def test_order_labels_and_units_do_not_matter(fit_with):
    x, s, z, g = simulated(150, 12)
    fit, order = (
        fit_with(x, s, covariates=z, effects=by(g)),
        np.random.default_rng(1).permutation(150),
    )
    shuffled = fit_with(x[order], s[order], covariates=z[order], effects=by(g[order]))
    assert_same(shuffled, fit)
    assert_close(shuffled.posterior.mean, fit.posterior.mean[order], 1e-6)
    moved = fit_with(x, s * 1e6, covariates=1e6 * z + 2e9, effects=by(g))
    assert_close(moved.posterior.mean + np.log(1e6), fit.posterior.mean, 1e-6)
    text = [f"{k:02}" for k in g]
    dates = np.datetime64("2020-01-01") + g
    for labels in (text, pl.Series(text), g + 0.5, dates, pd.Categorical(g, range(-3, 20))):
        other = fit_with(x, s, covariates=z, effects=by(labels))
        assert_close(other.effects["g"].posterior.mean, fit.effects["g"].posterior.mean, 1e-12)
    backwards = pd.Categorical(g, range(11, -1, -1))
    assert fit_with(x, s, effects=by(backwards)).effects["g"].levels == list(range(11, -1, -1))


@pytest.mark.parametrize("fit_with", FITS)
def test_weights_and_missing_values(fit_with):
    x, s, z, g = simulated(80, 10)
    weights = np.random.default_rng(2).integers(0, 4, 80)
    each = np.arange(80).repeat(weights)
    table = fit_with(x, s, covariates=z, weights=weights, effects=by(g))
    expanded = fit_with(x[each], s[each], covariates=z[each], effects=by(g[each]))
    assert_same(table, expanded)
    assert_close(table.plug_in_posterior.mean[each], expanded.plug_in_posterior.mean, 1e-5)

    gaps, labels = np.where(np.arange(80) == 0, np.nan, x), np.where(np.arange(80) == 1, np.nan, g)
    with pytest.raises(vb.BadValueError, match=r"effects\['g'\]\[1\].*nan_policy"):
        fit_with(x, s, effects=by(labels))
    fit = fit_with(gaps, s, effects=by(labels), nan_policy="omit")
    assert_same(fit, fit_with(x[2:], s[2:], effects=by(g[2:])))
    rows, effect = fit.plug_in_posterior[:2], fit.effects["g"]
    level = effect.plug_in_posterior[g[0]]
    assert_close(rows.mean - fit.prior.mean, [level.mean, 0], 1e-9)
    assert_close(rows.var - fit.prior.var, [level.var, effect.var], 1e-9)


@pytest.mark.parametrize("exposures", [True, False])
def test_long_runs_compress_to_the_same_fit(exposures, monkeypatch):
    x, s, _, g = simulated(6000, 8)
    options = {"covariates": {"arm": np.where(g < 4, "a", "b")}, "effects": by(g)}
    fit = vb.fit_exact(x, s if exposures else None, **options)
    for name in ("_LONG_RUN", "_LONG_EQUAL_RUN"):
        monkeypatch.setattr(f"vebpm_py._data.group_order.{name}", 10**9)
    assert_same(fit, vb.fit_exact(x, s if exposures else None, **options), 1e-5)


def test_samples_and_threads_do_not_change_the_fit(monkeypatch):
    x, s, z, g = simulated(12_000, 1500, -1)
    one, two = (vb.fit_exact(x, s, covariates=z, effects=by(g), threads=k) for k in (1, 2))
    assert one.to_dict() == two.to_dict()
    monkeypatch.setattr("vebpm_py._solve.batches._LEAST_SAMPLE", 10**9)
    assert_same(one, vb.fit_exact(x, s, covariates=z, effects=by(g), tol=1e-6), 1e-5)


@given(seed=st.integers(0, 9999), mean=st.sampled_from([-1, 2, 12]), var=st.sampled_from([0, 1]))
def test_no_held_variance_does_better(seed, mean, var):
    x, s, _, g = simulated(14, 4, mean, 0.2, var, seed)
    if x.any():
        fit = vb.fit_exact(x, s, effects=by(g))
        held = vb.fit_exact(np.tile(x[:, None], 5), s, effects=by(g, [0, 0.01, 0.1, 1, 10]))
        assert fit.converged
        assert held.loglik.max() < fit.loglik + 1e-5


def test_profile_intervals_and_the_boundary_test():
    x, s, z, g = simulated(120, 15)
    fit = vb.fit_exact(x, s, covariates=z, effects=by(g))
    ends, effect = fit.confidence_interval(0.9), fit.effects["g"]
    assert effect.confidence_interval(0.9) == ends.effects["g"]
    held = [vb.fit_exact(x, s, covariates=z, effects=by(g, end)) for end in ends.effects["g"]]
    held += [vb.fit_exact(x, s, covariates=z, effects=by(g), var=end) for end in ends.var]
    assert_close([2 * (fit.loglik - own.loglik) for own in held], stats.chi2.ppf(0.9, 1), 1e-4)
    statistic = 2 * (fit.loglik - vb.fit_exact(x, s, covariates=z).loglik)
    assert effect.test().pvalue == pytest.approx(stats.chi2.sf(statistic, 1) / 2, rel=1e-5)
    assert fit.summary().to_frame().loc["var[g]", "pvalue"] == effect.test().pvalue

    flat = vb.fit_exact([2, 4, 3, 3, 4, 2], effects=by([1, 1, 2, 2, 3, 3])).effects["g"]
    assert (flat.test().pvalue, flat.confidence_interval()[0]) == (1, 0)
    assert np.isnan(flat.standard_error.var)


@pytest.mark.parametrize("fit_with", FITS)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_a_matrix_is_its_columns(fit_with, storage):
    _, s, z, g = simulated(90, 9)
    x = np.column_stack([simulated(90, 9, mean)[0] for mean in (-2, 0, 3)] + [np.zeros(90)])
    with pytest.warns(vb.FitWarning, match="no_counts in 1 of 4"):
        fit = fit_with(storage(x), s, covariates=z, effects=by(g))
    assert not fit.posterior[:, 3].rate.any()
    for j in range(3):
        alone = fit_with(x[:, j], s, covariates=z, effects=by(g))
        assert_same(fit.column(j), alone)
        assert_close(fit.posterior.mean[:, j], alone.posterior.mean, 1e-6)
        assert_close(fit.effects["g"].posterior[:, j].sd, alone.effects["g"].posterior.sd, 1e-6)
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.effects["g"].to_frame().equals(fit.effects["g"].to_frame())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"effects": by([1, 1, 1, 1])}, ValueError, "one level.*told apart"),
        ({"effects": by([1, 2, 3, 4])}, ValueError, "every row.*told apart"),
        ({"effects": by([1, 2, 3])}, ValueError, "3 rows but x has 4"),
        ({"effects": by("site")}, ValueError, "a label for each row"),
        ({"effects": by([1, 1, 2, 2], -1)}, ValueError, r"var\[g\] = -1"),
        ({"effects": {"g": [1, 1, 2, 2]}}, TypeError, "Groups"),
        ({"effects": vb.Groups([1, 1, 2, 2])}, TypeError, "dict"),
        ({"effects": {"g": vb.Groups([1, 1, 2, 2], [1, 2, 3, 4])}}, ValueError, "fit_ep.*slopes"),
        ({"effects": by([1, 1, 2, 2]) | {"h": vb.Groups([1, 2, 1, 2])}}, ValueError, "fit_ep"),
        ({"effects": by([1, 1, 2, 2]), "zero_truncated": True}, ValueError, "zero_truncated"),
        ({"effects": by([1, 1, 2, 2]), "upper": [9, 9, 9, 9]}, ValueError, "upper"),
        ({"effects": by(pd.Series([1, 1, 2, 2], [3, 2, 1, 0]))}, ValueError, "indexes"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        vb.fit_exact(pd.Series([1, 5, 2, 9]), **options)


def test_a_level_for_every_row_is_var_by_another_name():
    x, s, _, _ = simulated(50, 1)
    fit, plain = vb.fit_exact(x, s, var=0, effects=by(range(50))), vb.fit_exact(x, s)
    assert (fit.effects["g"].var, fit.loglik) == pytest.approx(
        (plain.prior.var, plain.loglik), abs=1e-4
    )


@pytest.mark.parametrize("fit_with", [vb.fit_exact, vb.fit_ep])
def test_a_silent_level_is_a_finding_even_with_few_groups(fit_with):
    x, g = [0] * 6 + [3, 5, 8, 6, 2, 4], np.arange(12) // 2
    fit = fit_with(x, covariates={"c": list("aaaaaabbbbbb")}, effects=by(g))
    table = fit.summary().to_frame()
    assert table.pvalue["c[b]"] < 0.02
    assert table.low["var[g]"] < fit.effects["g"].var < table.high["var[g]"] < 10


def test_a_variance_that_runs_off_is_unbounded():
    with pytest.warns(vb.FitWarning, match="unbounded"):
        fit = vb.fit_exact([0] * 4, mean=0, effects=by([0, 0, 1, 1]))
    assert (fit.converged, fit.effects["g"].var) == (False, 1e4)
    assert (fit.posterior.mean < -10).all()


def test_labels_keep_their_identity():
    x, ids = [9, 1, 2, 9, 14, 30, 21], [None, *(2**60 + k // 2 for k in range(6))]
    fit = vb.fit_exact(x, effects=by(pl.Series(ids)), nan_policy="omit")
    assert fit.effects["g"].levels == ids[1::2]
    pairs, tenths = [(k // 2, "b") for k in range(6)], np.float32([0.1, 0.1, 0.2, 0.2, 0.3, 0.3])
    known = fit.predictive(effects={"g": ids[-1]}).mean()
    for labels, last in ((pairs, (2, "b")), (tenths, 0.3), (np.arange(6, dtype=">i4") // 2, 2)):
        fit = vb.fit_exact(x[1:], effects=by(labels))
        assert fit.predictive(effects={"g": last}).mean() == pytest.approx(known)
    assert fit.predictive(effects={"g": [2, "new"]}).mean()[0] == pytest.approx(known)
    assert fit.predictive(effects={"g": [2]}).mean().shape == (1,)
    with pytest.raises(TypeError, match="another type"):
        fit.predictive(effects={"g": [0, "2"]})
    days = pd.Series(pd.to_datetime([0, 0, 1, 1, 2, 2], unit="D", utc=True))
    with pytest.raises(TypeError, match="another type"):
        vb.fit_exact(x[1:], effects=by(days)).predictive(effects={"g": days.values})
