import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import vebpm_py as vb
from tests.support import A, assert_close, assert_same_fit
from validation.simulate import counts

FORMS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "floats": lambda x: x.astype(float),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">i4"),
    "uint64": lambda x: x.astype(np.uint64),
    "objects": lambda x: x.astype(object),
    "strided": lambda x: x.repeat(2)[::2],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unmasked": np.ma.array,
    "pandas": pd.Series,
    "nullable": lambda x: pd.Series(x, dtype="Int64"),
    "arrow": lambda x: pd.Series(x, dtype="int64[pyarrow]"),
    "polars": pl.Series,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("copies", [1, 1000])
def test_every_form_of_a_vector(form, copies):
    x, s = np.tile(A, copies), np.tile(np.arange(1, 9), copies)
    assert (
        vb.fit_exact(form(x), form(s), weights=form(s)).prior == vb.fit_exact(x, s, weights=s).prior
    )


@pytest.mark.parametrize("copies", [1, 1000])
def test_booleans(copies):
    x = np.tile(A, copies) > 0
    assert vb.fit_variational(x).prior == vb.fit_variational(x.astype(int)).prior


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": [1, 2.5]}, r"x\[1\] = 2.5.*raw counts.*allow_fractional=True"),
        ({"x": [1, 0.5, -1]}, r"x\[1\] = 0.5"),
        ({"x": [1, -1]}, r"x\[1\] = -1.*2\^53"),
        ({"x": [np.inf]}, r"x\[0\] = inf.*2\^53"),
        ({"x": [2**53 + 1]}, r"x\[0\] = 9007199254740993.*2\^53"),
        ({"x": [1, 10**30]}, r"x\[1\].*2\^53"),
        ({"x": [1, "2"]}, r"x\[1\] = '2' is text"),
        ({"x": "12"}, "text"),
        ({"x": [1j]}, "real numbers"),
        ({"x": []}, "empty"),
        ({"x": 3}, "0 dimensions"),
        ({"x": np.ones((2, 2, 2))}, "3 dimensions"),
        ({"x": [[1], [1, 2]]}, "rectangular"),
        ({"s": [1, -0.5]}, r"s\[1\] = -0.5.*not its log"),
        ({"s": [1, 0]}, r"s\[1\] = 0.*count"),
        ({"s": 0}, "s.* = 0"),
        ({"s": [1, np.inf]}, r"s\[1\] = inf"),
        ({"s": [1]}, "s has 1 rows but x has 2"),
        ({"s": np.ones((2, 2))}, r"shape \(2, 2\)"),
        ({"weights": [1, 2, 3]}, "weights has 3 rows but x has 2"),
        ({"weights": [1, -2]}, r"weights\[1\] = -2"),
        ({"x": np.eye(2), "weights": [0, 0]}, "no row is left"),
        ({"weights": [0, 0]}, "no row is left"),
        ({"covariates": [1, 2, 3]}, "covariates has 3 rows but x has 2"),
        (
            {"x": pd.Series([1, 2], ["a", "b"]), "s": pd.Series([1, 2], ["a", "c"])},
            "'b' against 'c'",
        ),
        ({"var": -1}, "var = -1"),
        ({"var": 1e7}, "limit"),
        ({"mean": np.nan}, "mean = nan"),
        ({"mean": [0, 1]}, "one number"),
        ({"nan_policy": "drop"}, "nan_policy"),
        ({"threads": 0}, "threads"),
        ({"tol": 0}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"start": 1}, "start"),
    ],
)
def test_refusals(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vb.fit_variational(**{"x": [0, 3]} | given)


@pytest.mark.parametrize(
    "x",
    [
        [*A, np.nan],
        [*A, None],
        np.ma.array([*A, 5], mask=[0] * 8 + [1]),
        pd.Series([*A, None], dtype="Int64"),
        pl.Series([*A, None]),
    ],
)
def test_missing_counts(x):
    with pytest.raises(ValueError, match=r'x\[8\] = nan.*nan_policy="omit"'):
        vb.fit_exact(x)
    found = vb.fit_exact(x, nan_policy="omit")
    assert_same_fit(found, vb.fit_exact(A))
    assert_allclose(
        [found.plug_in_posterior.mean[8], found.plug_in_posterior.var[8]],
        [found.prior.mean, found.prior.var],
    )


@pytest.mark.parametrize("argument", ["x", "s", "weights"])
@pytest.mark.parametrize(("mean", "exposures"), [(0, False), (0, True), (11, True)])
def test_a_gap_deep_in_a_long_vector(argument, mean, exposures):
    x, s = counts(600_000, mean, 1, exposures=exposures)
    whole = {"x": x} | ({"s": s} if exposures else {})
    given = whole | {argument: np.array(whole.get(argument, np.ones(x.size)), float)}
    given[argument][555_555] = np.nan
    with pytest.raises(vb.BadValueError, match=rf"{argument}\[555555\]"):
        vb.fit_variational(**given)
    found = vb.fit_variational(**given, nan_policy="omit")
    expected = vb.fit_variational(
        **{name: np.delete(values, 555_555) for name, values in whole.items()}
    )
    assert_same_fit(found, expected)
    assert_close(
        found.posterior.mean, np.insert(expected.posterior.mean, 555_555, expected.prior.mean), 1e-9
    )


@pytest.mark.parametrize("n", [50, 50_000])
def test_fractional_counts_on_request(n):
    x = counts(n, 1, 1)[0] + 0.5
    fit = vb.fit_exact(x, allow_fractional=True)
    assert fit.converged
    assert_close(fit.posterior.log_marginal.sum(), fit.loglik, 1e-11)


@pytest.mark.parametrize("mean", [0, 11])
def test_memory_maps(tmp_path, mean):
    x, s = counts(600_000, mean, 1)
    np.save(tmp_path / "x.npy", x), np.save(tmp_path / "s.npy", s)
    mapped = [np.load(tmp_path / f"{name}.npy", mmap_mode="r+") for name in "xs"]
    found, expected = vb.fit_exact(*mapped), vb.fit_exact(x, s)
    assert found.prior == expected.prior
    assert_close(found.posterior.mean, expected.posterior.mean, 1e-12)
    assert_close(found.posterior[7].var, expected.posterior.var[7], 1e-12)
    assert vb.check(found, rng=0).trick_agrees
    mapped[0][555_555] = -1
    with pytest.raises(ValueError, match=r"x\[555555\] = -1"):
        vb.fit_exact(*mapped)
