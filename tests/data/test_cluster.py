import os

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import vebpm_py as vb
from tests.support import assert_close, assert_same_fit
from validation.simulate import counts

UNEVEN = (1, 300_000, 0, 7, *[2000] * 20, 59_992)
N = sum(UNEVEN)


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("fit", [vb.fit_exact, vb.fit_variational])
@pytest.mark.parametrize(("mean", "exposures"), [(0, False), (0, True), (11, True)])
def test_a_vector_in_uneven_chunks(client, fit, mean, exposures):
    x, s = counts(N, mean, 1, exposures=exposures)
    found = fit(da.from_array(x, (UNEVEN,)), None if s is None else da.from_array(s, 150_000))
    expected = fit(x, s)
    assert_same_fit(found, expected)
    assert isinstance(found.posterior.mean, da.Array)
    assert_close(found.posterior.mean, expected.posterior.mean, 1e-9)


def test_lazy_posteriors_and_follow_up_work(client):
    x, s = counts(5000, 0, 1)
    found, expected = (
        vb.fit_exact(da.from_array(x, 1200), s, weights=s),
        vb.fit_exact(x, s, weights=s),
    )
    assert_close(
        found.posterior[10:2000].interval()[1], expected.posterior[10:2000].interval()[1], 1e-9
    )
    assert_close(found.posterior.sf(s), expected.posterior.sf(s), 1e-9)
    draws = found.posterior.sample(2, rng=0).compute()
    assert abs(expected.posterior.cdf(draws).mean() - 0.5) < 0.02
    assert_close(found.confidence_interval().var, expected.confidence_interval().var, 1e-8)
    assert_close(vb.check(found).spread["overlap"], vb.check(expected).spread["overlap"], 1e-9)


@pytest.mark.parametrize("block", [np.asarray, sparse.csr_matrix])
def test_a_matrix_in_tiles(client, block):
    rng = np.random.default_rng(0)
    s = np.exp(rng.normal(size=900))
    x = rng.poisson(s[:, None] * np.exp(rng.normal([-3, 0, 2, 9, 1], 1, (900, 5))))
    found, expected = (
        vb.fit_exact(da.from_array(x, ((1, 500, 399), (2, 3))).map_blocks(block), s),
        vb.fit_exact(x, s),
    )
    assert_same_fit(found, expected)
    assert_close(found.posterior[:, 3].mean, expected.posterior[:, 3].mean, 1e-9)
    assert_close(found.posterior.var, expected.posterior.var, 1e-9)
    assert vb.check(found).ranking.tolist() == vb.check(expected).ranking.tolist()


def die_once(block, marker, block_id=None):
    if block_id == (5,) and not marker.exists():
        marker.touch()
        os._exit(1)
    return block


def test_a_worker_killed_in_the_middle_of_a_fit(client, tmp_path):
    x, s = counts(N, 11, 1)
    fragile = da.from_array(x, N // 10).map_blocks(die_once, tmp_path / "died", meta=x[:0])
    assert_same_fit(vb.fit_exact(fragile, s), vb.fit_exact(x, s))
    assert (tmp_path / "died").exists()


def test_a_bad_value_has_its_position_in_the_whole_array(client):
    x = np.ones(N)
    x[290_123] = 0.5
    with pytest.raises(vb.BadValueError, match=r"x\[290123\] = 0.5"):
        vb.fit_exact(da.from_array(x, (UNEVEN,)))
    with pytest.raises(vb.BadValueError, match=r"x\[72530, 3\] = 0.5"):
        vb.fit_exact(da.from_array(x.reshape(-1, 4), (30_000, 2)))


def test_zarr_and_parquet(client, tmp_path):
    import dask.dataframe as dd
    import pandas as pd

    x, s = counts(5000, 0, 1)
    da.from_array(x, 1000).to_zarr(tmp_path / "x.zarr")
    pd.DataFrame({"x": x, "s": s}).to_parquet(tmp_path / "t.parquet", row_group_size=1000)
    frame = dd.read_parquet(tmp_path / "t.parquet", split_row_groups=True)
    assert_same_fit(vb.fit_exact(da.from_zarr(tmp_path / "x.zarr"), s), vb.fit_exact(x, s))
    assert_same_fit(vb.fit_exact(frame.x, frame.s), vb.fit_exact(x, s))


def test_progress_and_unsupported_options(client, capsys):
    x = da.from_array(counts(5000, 0, 1)[0], 1000)
    vb.fit_exact(x, progress=True)
    assert "100%" in "".join(capsys.readouterr())
    with pytest.raises(ValueError, match="censored is not supported with a Dask array"):
        vb.fit_exact(x, censored=np.zeros(5000))


def test_columns_with_covariates_are_fitted_on_the_workers(client, monkeypatch):
    monkeypatch.setattr("vebpm_py._data.counts._ENTRIES_IN_MEMORY", 1000)
    x, s = counts(3000, 1, 1)
    x, z = x.reshape(500, 6), {"g": list("ab") * 250, "z": s[:500]}
    found, expected = (vb.fit_exact(own, covariates=z) for own in (da.from_array(x, 170), x))
    assert_same_fit(found, expected)
    assert_close(found.posterior.mean, expected.posterior.mean, 1e-9)
