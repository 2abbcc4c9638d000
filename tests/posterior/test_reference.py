import numpy as np
import pytest
from numpy.testing import assert_allclose

import vebpm_py as vb
from tests.support import arguments, assert_close, reference
from validation import oracle

TABLE = reference("posterior")


def assert_exact(p, expected):
    assert_close(p.log_marginal, expected["log_marginal"], 1e-10)
    assert_close(p.mean, expected["post_mean"], 1e-10)
    assert_allclose(p.var, expected["post_var"], rtol=1e-9)
    assert_allclose(p.rate, expected["post_rate"], rtol=1e-9)
    assert_close(p.ppf(0.5), expected["q500"], 1e-10)
    for end, name in zip(p.interval(), ("q025", "q975"), strict=True):
        assert_close(end, expected[name], 1e-10)


def assert_variational(q, expected):
    assert_close(q.mean, expected["m"], 1e-10)
    assert_allclose(q.var, expected["v"], rtol=1e-9)
    assert_close(q.elbo, expected["elbo"], 1e-10)


def assert_divergences(found, expected):
    for name in ("kl_qp", "kl_pq", "overlap"):
        assert_close(getattr(found, name), expected[name], 1e-9)
    assert_close(found.hellinger**2, expected["hellinger"] ** 2, 1e-9)


def assert_all(expected, **given):
    q, p = vb.variational_posterior(**given), vb.exact_posterior(**given)
    assert_variational(q, expected)
    assert_exact(p, expected)
    assert_divergences(vb.divergences(q, p), expected)


def test_every_reference_row():
    assert_all(TABLE, **arguments(TABLE))


@pytest.mark.parametrize("row", range(0, len(TABLE), 5))
def test_reference_rows_through_tables(row):
    expected = TABLE.iloc[row]
    assert_all(
        expected,
        x=expected.x,
        s=np.full(3000, expected.s),
        mean=expected["mean"],
        var=expected["var"],
    )


@pytest.mark.parametrize("var", [1e-8, 1e-3, 0.3, 1, 9, 100])
@pytest.mark.parametrize("mean", [-6, 0, 9])
def test_tables_match_direct_quadrature(mean, var):
    rng = np.random.default_rng(0)
    s = np.exp(rng.normal(0, 1, 30_000))
    x = rng.poisson(s * np.exp(mean + min(var, 2) ** 0.5 * rng.normal(size=s.size)))
    x[1:4], s[1:4] = [0, 10**9, 0], [0, 1, 1e-30]  # Outside the range of the table's sample.
    q, p = (
        make(x, s, mean=mean, var=var) for make in (vb.variational_posterior, vb.exact_posterior)
    )
    few = slice(1000)
    low, high = p[few].interval()
    direct = vb.divergences(q[few], p[few])
    assert_close(q.mean[few], q[few].mean, 1e-10)
    assert_allclose(q.var[few], q[few].var, rtol=1e-9)
    assert_close([p.mean[few], p.log_marginal[few]], [p[few].mean, p[few].log_marginal], 1e-10)
    assert_allclose([p.var[few], p.rate[few]], [p[few].var, p[few].rate], rtol=1e-9)
    assert_close(np.array(p.interval())[:, few], [low, high], 1e-10)
    tabled = vb.divergences(q, p)
    assert_divergences(direct, {name: values[few] for name, values in vars(tabled).items()})


@pytest.mark.parametrize("row", [(3, 0.37, -2.2, 6.1), (0, 5e3, -14, 44), (7e10, 3, 24, 2e-7)])
def test_against_the_oracle(row):
    assert_all(oracle.posterior(*row), **dict(zip(("x", "s", "mean", "var"), row, strict=True)))
    for name, value in oracle.distribution(*row).items():
        assert_close(getattr(vb.PoissonLogNormal(*row[2:], row[1]), name)(row[0]), value, 1e-10)


def test_the_oracle_reproduces_a_reference_row():
    given = TABLE.iloc[2]
    for name, value in oracle.posterior(*given[:4]).items():
        assert_close(value, given[name], 1e-14)
