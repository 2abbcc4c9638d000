"""Reference data, and slow, obvious versions of what the package computes."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special, stats

ROOT = Path(__file__).parents[1]
DATA = ROOT / "validation" / "data"
REFERENCE = Path(__file__).parent / "reference"
A = [0, 1, 0, 3, 12, 2, 0, 7]


def reference(name):
    return pd.read_csv(REFERENCE / f"{name}.csv", float_precision="round_trip")


def dataset(name):
    return pd.read_csv(DATA / f"{name}.csv")


def arguments(table):
    return {name: table[name].to_numpy() for name in ("x", "s", "mean", "var")}


def assert_close(found, expected, tolerance):
    """Allow tolerance * max(1, abs(expected))."""
    found, expected = np.broadcast_arrays(np.asarray(found, float), np.asarray(expected, float))
    with np.errstate(invalid="ignore"):
        error = np.where(found == expected, 0, abs(found - expected) / np.maximum(1, abs(expected)))
    assert np.max(error) <= tolerance


def assert_same_fit(found, expected, tolerance=1e-9):
    for name in ("mean", "var", "elbo" if expected.method == "variational" else "loglik"):
        assert_close(found.to_dict()[name], expected.to_dict()[name], tolerance)
    assert np.all(found.status == expected.status)


def stored(x, storage, folder):
    """Return an array as a sparse matrix, on disk or in Dask."""
    import dask.array as da
    import h5py

    path = folder / f"{len(list(folder.iterdir()))}.npy"
    if storage == "mapped":
        np.save(path, x)
        return np.load(path, mmap_mode="r")
    if storage == "hdf5":
        return h5py.File(path, "w").create_dataset("x", data=x)
    if "dask" in storage:
        x = da.from_array(x, (70, 2)[: x.ndim])
        return x.map_blocks(sparse.csr_matrix) if "sparse" in storage else x
    return sparse.csr_array(x) if storage == "sparse" else x


def grid_prior(mean, var, points=4001):
    """Return mu and the prior's mass on an even grid along a new first axis."""
    z = np.linspace(-10, 10, points).reshape(-1, 1)
    return mean + np.sqrt(var) * z, stats.norm.pdf(z) * (z[1] - z[0])


def slow_log_marginal(x, s, mean, var):
    mu, mass = grid_prior(mean, var)
    return special.logsumexp(stats.poisson.logpmf(x, s * np.exp(mu)) + np.log(mass), axis=0)


def slow_at_least(x, s, mean, var):
    mu, mass = grid_prior(mean, var)
    return (stats.poisson.sf(np.subtract(x, 1), s * np.exp(mu)) * mass).sum(axis=0)


def slow_maximum(loglik, start):
    options = {"xatol": 1e-8, "fatol": 1e-12, "maxiter": 5000}
    found = optimize.minimize(
        lambda theta: -loglik(*theta), start, method="Nelder-Mead", options=options
    )
    return found.x, -found.fun


def slow_variational(x, s, rounds=3000):
    """Alternate the textbook updates, and return mean, var, m, v and the ELBO."""
    m, v, mean, var = np.log((x + 0.5) / s), 1 / (x + 2.0), 0.0, 1.0
    for _ in range(rounds):
        lam = s * np.exp(m + v / 2)
        v = 1 / (lam + 1 / var)
        m = m + v * (x - lam - (m - mean) / var)
        mean, var = m.mean(), m.var() + v.mean()
    expected = x * (m + np.log(s)) - s * np.exp(m + v / 2) - special.gammaln(x + 1)
    return (
        mean,
        var,
        m,
        v,
        np.sum(expected + (np.log(v / var) + 1 - ((m - mean) ** 2 + v) / var) / 2),
    )
