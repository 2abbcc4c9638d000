import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vebpm_py as vb
from tests.support import arguments, reference
from vebpm_py._posterior import exact


def normal(theta, sd=1.0):
    return lambda size, rng: rng.normal(theta, sd, size)


@pytest.mark.parametrize(
    "options",
    [{}, {"lam": 2, "c": 0}, {"lam": 3, "c": -2}, {"multiple": 10}, {"c": 0}, {"pilot": 1.5}],
)
def test_unbiased_with_the_predicted_variance(options):
    found = vb.poisson_trick(normal(1), replicates=200_000, rng=0, **options)
    assert abs(found.value - np.e) < 4 * found.standard_error
    assert found.estimates.var() == pytest.approx(
        vb.poisson_trick_variance(1, 1, found.lam, found.c), rel=0.1
    )
    assert found.negative_share == np.mean(found.estimates < 0)


@pytest.mark.parametrize("theta", [0, 1000, -1000])
def test_the_default_works_at_any_theta(theta):
    found = vb.poisson_trick(normal(theta), rng=0)
    assert found.sign == 1
    assert abs(found.log_abs - theta) < 4 * found.relative_error < 0.02


def test_a_negative_estimate_is_not_clipped():
    signs = {
        vb.poisson_trick(normal(-3), lam=3, c=0, replicates=50, rng=seed).sign for seed in range(20)
    }
    assert signs == {-1, 1}


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (lambda size, rng: np.full(size, np.nan), {}, "nan is not finite"),
        (lambda size, rng: np.zeros((size, 1)), {}, "must return shape"),
        (lambda size, rng: 1.0, {"lam": 1, "c": 0}, "must return shape"),
        (normal(0), {"lam": 0}, "lam must be a positive"),
        (normal(0), {"lam": 1e12}, "limits"),
        (normal(0), {"multiple": 2, "pilot": 0}, "pilot is 0"),
        (normal(0), {"multiple": 2, "lam": 1}, "not both"),
    ],
)
def test_refusals(draw, options, message):
    with pytest.raises(ValueError, match=message):
        vb.poisson_trick(draw, **options)


def test_path_sampling_matches_the_reference_without_quadrature(monkeypatch):
    monkeypatch.setattr(exact, "shape_moments", None)
    table = reference("posterior")
    q, p = vb.variational_posterior(**arguments(table)), vb.exact_posterior(**arguments(table))
    found = vb.poisson_trick_kl(q, p, rng=0)
    assert (abs(found.kl - table.kl_qp) < 4.5 * found.standard_error + 1e-12).all()
    allowed = 4.5 * found.standard_error + 1e-10 * np.maximum(1, abs(table.log_marginal))
    assert (abs(found.log_marginal - table.log_marginal) < allowed).all()
    assert found.standard_error.max() < 0.01


def test_any_gaussian_and_any_number_of_threads():
    q = vb.GaussianPosterior([-2, 0.5, 3], [0.2, 2, 0.01])
    one, many = (vb.exact_posterior([0, 2, 20], mean=0, var=2, threads=k) for k in (1, 3))
    found = vb.poisson_trick_kl(q, one, 20_000, rng=0)
    assert_array_equal(found.kl, vb.poisson_trick_kl(q, many, 20_000, rng=0).kl)
    assert (abs(found.log_marginal - one.log_marginal) < 4 * found.standard_error).all()
