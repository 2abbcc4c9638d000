import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_close
from vebpm_py._common.workers import SERIAL
from vebpm_py._data.design import Coding, Design
from vebpm_py._data.ranges import Ranges
from vebpm_py._data.rows import Rows
from vebpm_py._kernels.elementary import logarithm
from vebpm_py._kernels.jit import address
from vebpm_py._kernels.row_terms import room_for_tables, terms_by_count
from vebpm_py._model.likelihoods import EXACT, VARIATIONAL
from vebpm_py._model.model import Model
from vebpm_py._solve.batches import Batch, hessian


@pytest.mark.parametrize("size", [1, 2, 31, 32, 33, 100])
def test_logarithm_of_any_length_writes_nothing_past_the_end(size):
    values = np.geomspace(5e-324, 1e308, size)
    out = np.full(size + 40, 7.0)
    logarithm(values, out[:size])
    np.testing.assert_allclose(out[:size], np.log(values), rtol=4e-16)
    assert (out[size:] == 7).all()


def expansion(rows, theta, exact, upper=None):
    """The value and the gradient, above the gradient and the Hessian."""
    numbers = dict.fromkeys(range(len(rows.design)))
    design = Design(
        rows.design, Coding(numbers), np.tile([[-1.0], [1]], len(numbers)), np.ones(len(rows), bool)
    )
    ranges = None if upper is None else Ranges(False, upper, rows.weight, [(rows, upper)])
    model = Model(EXACT if exact else VARIATIONAL, design, ranges).holding(mean=0)
    batch = Batch(slice(0, 1), rows if upper is None else rows[:0], SERIAL)
    found = batch.expansion(model, np.array(theta, float))
    gradient = found[:-1, -1]
    return np.block([[found[-1, -1], gradient], [gradient[:, None], hessian(found)]])


@pytest.mark.parametrize(
    ("exact", "width"), [(False, 0), (True, 0), (True, 3), (True, 30), (True, np.inf)]
)
@given(seed=st.integers(0, 999), mean=st.floats(-4, 5), log_var=st.floats(-5, 3))
def test_derivatives_match_numerical_ones(exact, width, seed, mean, log_var):
    rng = np.random.default_rng(seed)
    x = rng.poisson(np.exp(rng.normal(mean, 1, 20))) + float(width > 0)
    rows = Rows(x, rng.normal(size=20), rng.random(20), rng.normal(size=(2, 20)))
    tail = x + width if width else None
    theta = np.array([0.2, -0.1, mean, np.exp(log_var)])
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


@pytest.mark.parametrize("likelihood", [EXACT, VARIATIONAL])
@given(seed=st.integers(0, 999), mean=st.floats(-40, 8), log_var=st.floats(-20, 8))
def test_tables_match_the_rows_that_they_stand_for(likelihood, seed, mean, log_var):
    rng, var = np.random.default_rng(seed), np.exp(log_var)
    x, eta = rng.choice([0.0, 1, 7, 63, 64, 2.5], 3000), rng.normal(mean, 1, 3000)
    direct = np.hstack(
        [likelihood.terms(x[k : k + 10], eta[k : k + 10], var) for k in range(0, 3000, 10)]
    )
    by_count, tables = np.empty((2, 6, 3032)), room_for_tables.py_func()
    for out in by_count:  # The second call reads the first one's tables, and adds to them.
        terms_by_count(address(likelihood.kernel), x, eta, var, tables, 1.0, out)
    for found in (likelihood.terms(x, eta, var), *by_count[..., :3000]):
        # Errors scale with a term's size nearby, which passes through 0.
        errors = abs(found - direct).max(axis=1) / np.maximum(1, abs(direct).max(axis=1))
        assert (errors < np.repeat([1e-11, 1e-8], 3)).all()
