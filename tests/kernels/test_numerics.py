import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_close
from vebpm_py._common.workers import SERIAL
from vebpm_py._data.rows import Rows
from vebpm_py._kernels.elementary import logarithm
from vebpm_py._solve.objective import Objective


@pytest.mark.parametrize("size", [1, 2, 31, 32, 33, 100])
def test_logarithm_of_any_length_writes_nothing_past_the_end(size):
    values = np.geomspace(5e-324, 1e308, size)
    out = np.full(size + 40, 7.0)
    logarithm(values, out[:size])
    np.testing.assert_allclose(out[:size], np.log(values), rtol=4e-16)
    assert (out[size:] == 7).all()


def expansion(rows, theta, exact, tail=False):
    scaling = np.array([np.zeros(len(theta) - 2), np.ones(len(theta) - 2)])
    plain, tails = ([], [rows]) if tail else ([rows], [])
    out = np.empty((len(theta) + 1,) * 2)
    Objective(exact, scaling, SERIAL, plain, rows[:0], tails)(np.array(theta, float), out)
    return out


@pytest.mark.parametrize(("exact", "tail"), [(False, False), (True, False), (True, True)])
@given(seed=st.integers(0, 999), mean=st.floats(-4, 5), log_var=st.floats(-5, 3))
def test_derivatives_match_numerical_ones(exact, tail, seed, mean, log_var):
    rng = np.random.default_rng(seed)
    x = rng.poisson(np.exp(rng.normal(mean, 1, 20))) + float(tail)
    rows = Rows(x, rng.normal(size=20), rng.random(20), rng.normal(size=(20, 2)))
    theta = np.array([mean, 0.2, -0.1, np.exp(log_var)])
    at = expansion(rows, theta, exact, tail)
    for j, step in enumerate(np.diag([1e-5, 1e-5, 1e-5, 1e-4 * theta[-1]])):
        ahead, behind = (expansion(rows, theta + side * step, exact, tail)[0] for side in (1, -1))
        numerical = (ahead - behind) / (2 * step[j])
        assert_close(numerical, at[j + 1], 1e-5)


@pytest.mark.parametrize("exact", [False, True])
@given(
    seed=st.integers(0, 999),
    decades=st.sampled_from([0, 1e-9, 0.1, 2, 16]),
    top=st.sampled_from([3, 1000, 10**12]),
    mean=st.floats(-8, 8),
    var=st.sampled_from([0, 1e-12, 1e-6, 1e-2, 1, 30]),
)
def test_compression_keeps_the_objective_at_any_prior(exact, seed, decades, top, mean, var):
    rng = np.random.default_rng(seed)
    x = rng.choice([0.0, 1, 2, top - 1, top], 3000)
    rows = Rows(x, np.log(10) * decades * rng.uniform(-0.5, 0.5, 3000), rng.random(3000))
    packed = rows.compressed()
    assert len(packed) < 0.8 * len(rows)
    full = expansion(rows, [mean, var], exact)
    assert_close(expansion(packed, [mean, var], exact)[0], full[0], 1e-9)
    assert_close(expansion(packed.compressed(), [mean, var], exact)[0], full[0], 1e-9)
