"""What grouped fits say of rows, levels and new rows, and the checks of them."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import vebpm_py as vb
import vebpm_py.anndata
from tests.effects.test_groups import by, simulated
from tests.support import REFERENCE, assert_close, dataset
from validation import group_oracle as oracle
from vebpm_py import plots

AVERAGED = json.loads((REFERENCE / "averaged_groups.json").read_text())


def errors_in_sds(found, mean, sd, low, high):
    return abs(np.subtract([found.mean, found.sd, *found.interval()], [mean, sd, low, high])) / sd


@pytest.mark.parametrize(
    ("mean", "var", "group_var", "rows", "in_moments"),
    [(-2, 1, 0.5, 12, 1e-4), (0, 0, 1, 9, 2e-4), (3, 0.01, 1, 3, 2e-3), (-1, 0.3, 4, 6, 2e-2)],
)
def test_plug_in_posteriors_match_brute_force(mean, var, group_var, rows, in_moments):
    x, s, _, _ = simulated(rows, 3, mean, group_var, var)
    g = np.arange(rows) % 3
    fit = vb.fit_exact(x, s, mean=mean, var=var, effects=by(g, group_var))
    slow = x, np.log(s), np.full(rows, float(mean)), g, var, group_var
    for k in range(2):
        for found, known in (
            (fit.plug_in_posterior[k], oracle.row_posterior(*slow, row=k)),
            (fit.effects["g"].plug_in_posterior[k], oracle.level_posterior(*slow, level=k)),
        ):
            ends = known.quantile(0.025), known.quantile(0.975)
            assert (
                errors_in_sds(found, known.mean, known.sd, *ends) < [in_moments] * 2 + [0.03] * 2
            ).all()
            assert found.rate == pytest.approx(known.rate, rel=2 * in_moments)


@pytest.mark.parametrize("name", AVERAGED)
def test_averaged_posteriors_match_brute_force(name):
    case = AVERAGED[name]
    fit = vb.fit_exact(
        case["x"], np.exp(case["log_s"]), covariates=case["z"], effects=by(case["codes"])
    )
    pairs = [(fit.posterior[row["index"]], row) for row in case["rows"]]
    pairs += [(fit.effects["g"].posterior[level["index"]], level) for level in case["levels"]]
    pairs.append((fit.posterior_for([0], [0], covariates=case["z"] and [0])[0], case["new"]))
    for found, known in pairs:
        numbers = (known[field] for field in ("mean", "sd", "low", "high"))
        assert (errors_in_sds(found, *numbers) < [0.05, 0.05, 0.1, 0.1]).all()
    ends = fit.summary().to_frame()[["low", "high"]]
    for key, label, power in (("sd", "var", 0.5), ("group_sd", "var[g]", 0.5), ("coef", "z0", 1)):
        if known := case.get(key):
            expected = [known["low"], known["high"]]
            assert list(ends.loc[label] ** power) == pytest.approx(expected, abs=0.1 * known["sd"])


def test_predictions_for_known_and_new_levels():
    x, s, _, g = simulated(300, 15)
    fit = vb.fit_exact(x, s, effects=by(g))
    effect, (mean, var) = fit.effects["g"], vars(fit.prior).values()
    found = fit.predictive(10, effects={"g": [3, 99]})
    medians = np.exp(mean + var / 2) * np.array(
        [effect.plug_in_posterior.rate[3], np.exp(effect.var / 2)]
    )
    assert_close(found.mean(), 10 * medians, 1e-6)
    assert_close(effect.posterior.rate, effect.plug_in_posterior.rate, 0)
    assert fit.posterior[:0].mean.shape == (0,)
    new = fit.posterior_for([0, 0], 0, effects={"g": [3, 99]})
    assert new.sd[0] < np.sqrt(var + effect.var) < new.sd[1]
    assert fit.predictive(10).cdf(20) == pytest.approx(found.cdf(20)[1])
    assert fit.predictive(10, effects={"g": 3}).cdf(20) == pytest.approx(found.cdf(20)[0])
    draws = found.sample(20_000, rng=0)
    assert_close((draws <= 20).mean(axis=0), found.cdf(20), 0.015)

    # A new row's likelihood is the ratio of two exact ones.
    known = {"mean": mean, "var": var}
    longer = vb.fit_exact([*x, 7], [*s, 2], **known, effects=by([*g, 3], effect.var))
    scored = fit.posterior_for([7], 2, effects={"g": [3]}).log_marginal
    assert scored == pytest.approx([longer.loglik - fit.loglik], abs=1e-3)
    with pytest.raises(ValueError, match="no effect 'h'"):
        fit.predictive(effects={"h": [3]})
    with pytest.raises(TypeError, match="another type"):
        fit.predictive(effects={"g": ["3"]})


def test_a_noise_covariate_of_states_is_seldom_significant():
    table, rng = dataset("us_fatalities"), np.random.default_rng(0)
    codes, found = pd.factorize(table.state)[0], []
    for noise in rng.normal(size=(40, 48)):
        options = {"covariates": noise[codes]}
        fits = (vb.fit_exact(table.x, table.s, **options, effects=e) for e in (None, by(codes)))
        found.append([fit.test("z0").pvalue < 0.05 for fit in fits])
    apart, grouped = np.sum(found, axis=0)
    assert grouped <= 5 < 12 <= apart


def test_single_cells_are_tested_against_their_donors():
    rng, donor = np.random.default_rng(0), np.arange(8).repeat(25)
    changed = np.arange(120) < 20
    mu = rng.normal(0, 0.3, (8, 120))[donor] + np.outer(donor >= 4, changed) * 1.2
    obs = pd.DataFrame({"sample": donor, "condition": np.where(donor >= 4, "b", "a")}).rename(
        index=str
    )
    adata = anndata.AnnData(rng.poisson(np.exp(mu + rng.normal(0, 0.5, mu.shape))), obs)
    options = {"covariates": ["condition"], "groups": "sample", "s": 1}
    vebpm_py.anndata.fit(adata, **options)
    shared = adata.var["vebpm_qvalue_coef_condition[b]"].to_numpy() < 0.1
    alone = vebpm_py.anndata.fit(adata, **options, share=False, inplace=False).test("condition[b]")
    assert shared[changed].sum() >= 18 > (alone.qvalue[changed] < 0.1).sum()
    assert shared[~changed].sum() <= 5
    assert adata.var["vebpm_var_sample"].mean() == pytest.approx(0.09 * 6 / 8, abs=0.02)
    both = vebpm_py.anndata.fit(adata[:, :2], groups=["condition", "sample"], s=1, inplace=False)
    assert both.effects["condition:sample"].levels[-1] == ("b", 7)
    with pytest.raises(ValueError, match="columns of obs"):
        vebpm_py.anndata.fit(adata, groups="donor")


def test_divergences_at_var_zero_are_those_of_the_groups_totals():
    x, s, _, g = simulated(40, 10, -1, 1, 0)
    options = {"mean": -1, "var": 0, "effects": by(g, 1)}
    q, p = (fit(x, s, **options).posterior for fit in (vb.fit_variational, vb.fit_exact))
    totals = np.bincount(g, x)[g], np.bincount(g, s)[g]
    known = vb.divergences(
        *(of(*totals, mean=-1, var=1) for of in (vb.variational_posterior, vb.exact_posterior))
    )
    found = vb.divergences(q, p)
    assert_close([found.kl_qp, found.overlap], [known.kl_qp, known.overlap], 0.005)


def test_check_reports_both_variances():
    table = dataset("sparse_groups")
    fit = vb.fit_variational(table.x, table.s, covariates=table.z, effects=by(table.group))
    report = vb.check(fit, rng=0)
    assert (report.grade, report.trick_agrees) == ("poor", True)
    assert report.effect_errors["g"] == pytest.approx(fit.effects["g"].var / 0.618891 - 1, abs=1e-4)
    assert "var[g] is 4.3% too low" in report.verdict
    shifted = vb.GaussianPosterior(fit.posterior.mean + 1, fit.posterior.var)
    assert vb.check(fit, 0, q=shifted).spread["overlap"][1] < 0.8


def test_goodness_of_fit_allows_for_the_groups():
    x, s, z, g = simulated(2000, 5, 1.5, 1, 0.1)
    found = vb.goodness_of_fit(vb.fit_exact(x, s, covariates=z, effects=by(g)), rng=0)
    assert min(found.pvalue, stats.kstest(found.residuals, "norm").pvalue) > 0.05
    assert found.n_parameters == 4
    x[::10] = 0
    assert vb.goodness_of_fit(vb.fit_exact(x, s, covariates=z, effects=by(g))).pvalue < 1e-4


def test_the_plot_of_levels():
    x, s, _, g = simulated(400, 100)
    fit = vb.fit_exact(x, s, effects=by([f"${k}^" for k in g]))
    ax, frame = plots.levels(fit, most=10), fit.effects["g"].to_frame().sort_values("mean")
    ax.figure.canvas.draw()
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert (len(labels), labels[0], labels[-1]) == (10, frame.index[0], frame.index[-1])
    assert_close(ax.collections[0].get_segments()[-1][:, 0], frame.iloc[-1][["low", "high"]], 1e-9)
    with pytest.raises(ValueError, match="no levels"):
        plots.levels(vb.fit_exact(x, s))
