"""Side by side with a NumPy coordinate ascent, glmm and gpboost (the ``benchmark`` group)."""

import contextlib
import io
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import vebpm_py as vb
from validation.benchmarks.timing import best, duration, header, with_moments
from validation.simulate import PRIORS, counts, regression


def numpy_ascent(x: Any, s: Any, optimum: float) -> float:
    """Alternate a vectorised Newton q-step and the closed-form prior step; return var.

    It is told the answer, and stops as soon as it is within 1e-6 of it.
    """
    mean, var = np.log(x.sum() / s.sum()), 1.0
    m, v = np.log((x + 0.5) / s), 1 / (x + 1.5)
    while abs(var / optimum - 1) > 1e-6:
        lam = s * np.exp(m + v / 2)
        v = 1 / (lam + 1 / var)
        m += v * (x - lam - (m - mean) / var)
        mean, var = m.mean(), m.var() + v.mean()
    return float(var)


def fit_glmm(x: Any, s: Any, z: Any = None) -> float:
    import glmm

    columns = {} if z is None else {f"z{j}": z[:, j].copy() for j in range(z.shape[1])}
    data = {"x": x, "row": np.arange(x.size).astype(str), **columns}
    formula = " + ".join(["x ~ 1", *columns, "(1 | row)"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return float(glmm.fit(data, formula, "poisson", offset=np.log(s), nagq=25).varcorr[0][0])


def fit_gpboost(x: Any, s: Any, z: Any = None) -> float:
    import gpboost

    design = np.column_stack([np.ones(x.size), *([] if z is None else [z])])
    with contextlib.redirect_stdout(io.StringIO()):
        model = gpboost.GPModel(group_data=np.arange(x.size), likelihood="poisson")
        model.fit(y=x, X=design, offset=np.log(s))
    return float(np.ravel(model.get_cov_pars())[0])


def _compare(
    case: str,
    name: str,
    peer: Callable[[], float],
    own: Callable[[], object],
    var: float,
) -> None:
    start = time.perf_counter()
    peer_var = peer()
    theirs, ours = time.perf_counter() - start, best(own)
    print(
        f"| {case} | {name} | {duration(theirs)} | {duration(ours)} | {theirs / ours:,.0f} | "
        f"{peer_var:.4f} | {var:.4f} |",
        flush=True,
    )


def run(options: Namespace) -> None:
    n = 10**6
    header("n = 10^6", "Peer", "Its time", "Ours", "Ratio", "Its var", "Our var")
    fit_gpboost(*counts(100, 0, 1)), fit_glmm(*counts(100, 0, 1))  # Imports are not timed.
    for kind in ("ordinary", "sparse"):
        x, s = counts(n, *PRIORS[kind], seed=options.seed)
        var = vb.fit_variational(x, s).prior.var
        own = with_moments(vb.fit_variational, x, s)
        _compare(
            f"variational, {kind}", "NumPy ascent", lambda a=(x, s, var): numpy_ascent(*a), own, var
        )
    plain, (x, s, z) = counts(n, 0, 1, seed=options.seed), regression(n, options.seed)
    for case, data, covariates in (
        ("exact, ordinary", plain, None),
        ("exact, four covariates", (x, s), z),
    ):
        var = vb.fit_exact(*data, covariates=covariates).prior.var
        own = with_moments(vb.fit_exact, *data, covariates=covariates)
        for name, peer in (("glmm", fit_glmm), ("gpboost", fit_gpboost)):
            _compare(case, name, lambda f=peer, a=(*data, covariates): f(*a), own, var)
