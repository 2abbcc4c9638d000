import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import vebpm_py as vb
from tests.support import (
    DATA,
    REFERENCE,
    A,
    assert_close,
    assert_same_fit,
    slow_log_marginal,
    slow_maximum,
    slow_variational,
)
from validation.simulate import counts

FITS = {"exact": vb.fit_exact, "variational": vb.fit_variational}
ENTRIES = [
    (entry, kind)
    for entry in json.loads((REFERENCE / "fits.json").read_text())
    for kind in FITS
    if kind in entry
]


@pytest.fixture(params=FITS, scope="module")
def fit(request):
    return FITS[request.param]


def rows_of(fit, x, s, mean, var):
    """The objective by the route that never compresses."""
    if fit is vb.fit_exact:
        return vb.exact_posterior(x, s, mean=mean, var=var).log_marginal
    return vb.variational_posterior(x, s, mean=mean, var=var).elbo


@pytest.mark.parametrize(("entry", "kind"), ENTRIES)
def test_reference_fits(entry, kind):
    data, expected = pd.read_csv(DATA / entry["file"]) if "file" in entry else entry, entry[kind]
    options = {"zero_truncated": True} if entry.get("zero_truncated") else {}
    covariates = data[entry["covariates"]] if "covariates" in entry else None
    found = FITS[kind](
        data["x"], data.get("s"), weights=data.get("freq"), covariates=covariates, **options
    )
    assert_close(
        [found.prior.mean, *found.coef], [expected["mean"], *expected.get("coef", [])], 1e-6
    )
    assert_allclose(found.prior.var, expected["var"], rtol=1e-6)
    assert_close(found.trace[-1], expected["loglik" if kind == "exact" else "elbo"], 1e-10)
    assert found.status == ("converged" if expected["var"] else "boundary")
    if kind == "exact":
        errors = found.standard_error
        wanted = [expected["se_mean"], expected.get("se_var", np.nan), *expected.get("se_coef", [])]
        assert_allclose([errors.mean, errors.var, *errors.coef], wanted, rtol=1e-4)


def test_against_textbook_coordinate_ascent():
    x, s = counts(500, 0, 1)
    mean, var, m, v, elbo = slow_variational(x, s)
    found = vb.fit_variational(x, s)
    assert_close([found.prior.mean, found.prior.var, found.elbo], [mean, var, elbo], 1e-10)
    assert_close([found.posterior.mean, found.posterior.var], [m, v], 1e-10)


def test_against_a_grid_and_a_simplex_search():
    x, s = counts(60, 0, 1)
    theta, loglik = slow_maximum(lambda mean, var: slow_log_marginal(x, s, mean, var).sum(), [0, 1])
    found = vb.fit_exact(x, s)
    assert_close([found.prior.mean, found.prior.var], theta, 1e-6)
    assert_close(found.loglik, loglik, 1e-11)


@given(
    seed=st.integers(0, 999),
    n=st.sampled_from([3000, 40_000]),
    level=st.floats(-3, 24),
    var=st.sampled_from([1e-8, 1e-4, 0.05, 1, 4]),
    decades=st.sampled_from([0, 0.5, 3, 16]),
)
def test_compressed_and_uncompressed_fits_agree(fit, seed, n, level, var, decades):
    rng = np.random.default_rng(seed)
    s = 10 ** rng.uniform(-decades, 0, n)
    x = rng.poisson(s * np.exp(rng.normal(level, var**0.5, n)))
    found = fit(x, s)
    # Covariates turn compression off; mirrored halves keep this one's coefficient at exactly 0.
    mirrored = fit(
        np.tile(x, 2), np.tile(s, 2), weights=0.5, covariates=np.repeat([-1, 1], n), tol=1e-8
    )
    assert found.converged
    assert_same_fit(found, mirrored)
    assert_close(found.trace[-1], rows_of(fit, x, s, found.prior.mean, found.prior.var).sum(), 1e-9)


@given(seed=st.integers(0, 10**6))
def test_no_variance_on_a_fine_grid_beats_the_fit(fit, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 6, 3)
    s = np.repeat(10 ** rng.uniform(-1, 5, 3), sizes)
    x = rng.poisson(
        s * np.exp(np.repeat(10 ** rng.uniform(-3, 0.5, 3), sizes) * rng.normal(size=s.size))
    ) + (np.arange(s.size) == 0)
    grid = np.append(0, np.geomspace(1e-8, 100, 150))
    profile = np.nanmax(fit(np.tile(x[:, None], grid.size), s, var=grid).trace)
    assert fit(x, s).trace[-1] >= profile.max() - 1e-8


@pytest.mark.parametrize(
    ("n", "mean", "var"), [(100_000, 0, 0.03), (10**6, -3, 2), (300_000, 11, 1)]
)
def test_large_fits_end_where_no_direction_rises(fit, n, mean, var):
    x, s = counts(n, mean, var)
    found = fit(x, s)
    for step in ([1e-4, 0], [0, 1e-4 * var]):
        ahead, here, behind = (
            rows_of(fit, x, s, *([found.prior.mean, found.prior.var] + k * np.array(step)))
            for k in (1, 0, -1)
        )
        newton = (ahead - behind).sum() / 2 / (2 * here - ahead - behind).sum()
        assert abs(newton) < 1e-2


@pytest.mark.parametrize("period", [2, 7, 49])
@pytest.mark.parametrize("closed", [0, np.nan])
def test_periodic_data_does_not_fool_the_sample(fit, period, closed):
    x = counts(100_000, 11, 1)[0].astype(float)
    x[::period] = closed
    z, order = np.linspace(0, 1, x.size), np.random.default_rng(0).permutation(x.size)
    assert_same_fit(fit(x, nan_policy="omit"), fit(x[order], nan_policy="omit"))
    assert_same_fit(
        fit(x, covariates=z, nan_policy="omit"),
        fit(x[order], covariates=z[order], nan_policy="omit"),
    )


@pytest.mark.parametrize("row", range(4))
def test_one_outlier_can_make_another_peak_the_highest(fit, row):
    rng = np.random.default_rng(0)
    s = np.exp(0.1 * rng.normal(size=10_000))
    x = rng.poisson(1e6 * s)
    x[row], s[row] = 20_000, 1e-9
    assert fit(x, s).trace[-1] >= fit(x, s, var=0.03).trace[-1]


@pytest.mark.parametrize("mean", [800, -800])
def test_a_held_mean_far_from_the_counts(fit, mean):
    found = fit(A[3:6], mean=mean)
    assert found.prior.mean == mean
    assert found.prior.var == pytest.approx((mean - 1.3) ** 2, rel=1e-3)


def test_held_parameters():
    assert round(vb.fit_variational(A, mean=0).prior.var, 9) == 2.326211707
    assert round(vb.fit_exact(A, mean=0).prior.var, 9) == 2.463594180
    assert round(vb.fit_exact(A, mean=0, var=1).loglik, 6) == -19.330472
    assert round(vb.fit_variational(A, mean=0, var=1).elbo, 6) == -19.401417
    assert vb.fit_exact(A, var=0).prior.mean == pytest.approx(np.log(25 / 8))


@pytest.mark.parametrize("start", [(0, 0), (0, 0.01), vb.Prior(5, 50), (-30, 1000), (300, 0)])
def test_any_start_reaches_the_global_maximum(fit, start):
    two_peaks = [3000, 3000, 0, 0, 20, 0, 30, 0], [3000, 3000, 1, 1, 1, 1, 1, 1]
    for data in ((A,), two_peaks, counts(30_000, 11, 1)):
        assert_same_fit(fit(*data, start=start), fit(*data))


def test_a_fit_as_start_needs_one_step(fit):
    assert fit(A, start=fit(A)).n_iter == 1


@pytest.mark.parametrize("factor", [1e6, 1e-6, 1e200])
def test_scaling_s_moves_only_the_mean(fit, factor):
    x, s = counts(5000, 0, 1)
    plain, scaled = fit(x, s), fit(x, s * factor)
    assert_close(scaled.prior.mean + np.log(factor), plain.prior.mean, 1e-10)
    assert_close([scaled.prior.var, scaled.trace[-1]], [plain.prior.var, plain.trace[-1]], 1e-10)


@pytest.mark.parametrize("mean", [0, 6, 11])
def test_order_and_threads_do_not_matter(fit, mean):
    x, s = counts(600_000, mean, 1)
    one, many = fit(x, s, threads=1), fit(x, s, threads=3)
    assert one.prior == many.prior
    assert_array_equal(one.posterior.mean, many.posterior.mean)
    order = np.argsort(x)
    assert_same_fit(fit(x[order], s[order]), one)


@pytest.mark.parametrize("x", [[2, 3, 3, 4, 3, 3], [5], [0, 2], [10**12] * 3])
def test_the_boundary_is_reached_exactly(fit, x):
    found = fit(x)
    assert (found.prior.var, found.status, found.converged) == (0, "boundary", True)
    assert_array_equal(found.plug_in_posterior.var, 0)
    if max(x) < 100:
        assert_close(found.trace[-1], stats.poisson.logpmf(x, np.mean(x)).sum(), 1e-12)


@pytest.mark.parametrize("n", [3, 600_000])
def test_all_zeros(fit, n):
    with pytest.warns(vb.FitWarning, match="no_counts") as caught:
        found = fit(np.zeros(n), np.linspace(1, 2, n))
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert (found.prior, found.status, found.trace[-1]) == (vb.Prior(-np.inf, 0), "no_counts", 0)
    assert_array_equal([found.posterior.rate, found.posterior.var], 0)
    assert_array_equal(found.posterior_for([0]).rate, 0)


def test_a_maximum_at_infinite_variance():
    with pytest.warns(vb.FitWarning, match="unbounded"):
        found = vb.fit_exact([0] * 5, mean=0)
    assert (found.status, found.converged) == ("unbounded", False)
    assert np.isnan(found.standard_error.var)


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
@pytest.mark.parametrize("prior", [(0, 1), (-3, 2), (5, 9)])
def test_each_step_raises_the_objective_that_the_trace_reports(fit, prior):
    x, s = counts(300, *prior)
    found = fit(x, s)
    stopped = [fit(x, s, max_iter=steps).prior for steps in range(1, found.n_iter + 1)]
    values = [found.trace[0], *(rows_of(fit, x, s, at.mean, at.var).sum() for at in stopped)]
    assert_close(found.trace, values, 1e-12)
    assert values[1] > values[0] + 1e-6
    assert np.diff(values).min() > -1e-12 * abs(values[0])


def test_running_out_of_steps_shows(fit):
    with pytest.warns(vb.FitWarning, match="max_iter"):
        found = fit(A, max_iter=1)
    assert (found.status, found.converged, found.n_iter) == ("max_iter", False, 1)
    assert "max_iter" in repr(found)


def test_weights_stand_for_repeated_rows(fit):
    x, s = counts(300, 1, 1)
    weights = np.arange(300) % 4
    assert_same_fit(fit(x, s, weights=weights), fit(x.repeat(weights), s.repeat(weights)))


def test_the_prior_gives_back_the_posterior(fit):
    x, s = counts(100, 0, 1)
    found = fit(x, s)
    known = vb.exact_posterior if fit is vb.fit_exact else vb.variational_posterior
    assert_array_equal(known(x, s, **vars(found.prior)).mean, found.plug_in_posterior.mean)


@pytest.mark.parametrize("n", [10, 10_000])
def test_results_outlive_changes_to_the_input(fit, n):
    x, s = counts(n, 1, 1)
    x, weights = x.astype(float), np.ones(n)
    found, expected = fit(x, s, weights=weights), fit(x.copy(), s.copy())
    x[:], s[:], weights[:] = 1, 9, 0
    assert_close(found.posterior.mean, expected.posterior.mean, 1e-12)
    assert_close(vb.check(found).exact_prior.var, vb.check(expected).exact_prior.var, 1e-12)


def test_results_are_frozen_picklable_and_printable(fit):
    found = fit(A, covariates=pd.DataFrame({"<b>": np.arange(8)}))
    with pytest.raises(AttributeError):
        found.prior = None
    with pytest.raises(AttributeError):
        found.extra = None
    copy = pickle.loads(pickle.dumps(found))
    assert repr(copy) == repr(found)
    assert_array_equal(copy.posterior.mean, found.posterior.mean)
    assert "&lt;b&gt;" in found._repr_html_()


def test_progress_shows_only_when_asked_or_seen(capsys):
    x, s = counts(600_000, 0, 1)
    vb.fit_variational(x, s)
    assert capsys.readouterr() == ("", "")
    vb.fit_variational(x, s, progress=True)
    assert "vebpm" in capsys.readouterr().err
