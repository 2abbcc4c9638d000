"""KL(q || p) and p(x) by path sampling and the Poisson trick, with no quadrature."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from vebpm_py._checking.pairs import best_offset, is_best_for, paired, point_masses
from vebpm_py._checking.trick import poisson_trick
from vebpm_py._common.arrays import Floats, Numbers, Seed, floats, frozen
from vebpm_py._data.checks import check_count
from vebpm_py._kernels.sampling import path_draw
from vebpm_py._kernels.shape import gaussian_elbo_above_peak, joint_peak
from vebpm_py._model.rowwise import apply
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.draws import spawn, until_accepted
from vebpm_py._posterior.exact import distance

MAX_REPLICATES = 10**9
"""Over all rows."""


@dataclass(frozen=True, eq=False)
class TrickKL:
    """The result of `poisson_trick_kl`.

    Attributes
    ----------
    log_marginal : ndarray
        The log of an unbiased estimate of p(x); NaN if that estimate is negative.
    kl : ndarray
        ``log_marginal`` less the ELBO of q.
    standard_error : ndarray
        Of both.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> q, p = vb.variational_posterior(0, mean=0, var=1), vb.exact_posterior(0, mean=0, var=1)
    >>> round(float(vb.poisson_trick_kl(q, p, rng=0).log_marginal), 2)
    -0.96
    """

    kl: Numbers
    log_marginal: Numbers
    standard_error: Numbers


def poisson_trick_kl(
    q: Posterior,
    p: Posterior,
    replicates: int = 2000,
    rng: Seed = None,
    *,
    lam: float | None = None,
) -> TrickKL:
    """Estimate each row's p(x) without bias, and from it KL(q || p), by Monte Carlo alone.

    Exact draws along the path from q to p estimate the KL without bias, and the Poisson trick
    turns those into an unbiased p(x). A seed gives the same result on any number of threads.

    Parameters
    ----------
    q : GaussianPosterior
    p : ExactPosterior
        Of the same shape. Only its counts and prior are used.
    replicates, rng, lam
        As for `poisson_trick`, for each row.

    Returns
    -------
    TrickKL

    Examples
    --------
    >>> import vebpm_py as vb
    >>> q, p = vb.variational_posterior(1, mean=0, var=1), vb.exact_posterior(1, mean=0, var=1)
    >>> round(float(poisson_trick_kl(q, p, rng=0).kl), 2)
    0.01
    """
    q, p = paired(q, p)
    check_count("replicates", replicates, least=2)
    if np.prod(p.shape, dtype=float) * replicates > MAX_REPLICATES:
        raise ValueError(
            f"rows of shape {p.shape} with {replicates} replicates each are over the limit of "
            f"{MAX_REPLICATES:.0e}; index the rows that matter, as in q[:100] and p[:100]"
        )
    rows = p.observations
    mode, log_lam, peak, var = (
        floats(np.broadcast_to(values, p.shape)).ravel()
        for values in (*rows.map(joint_peak, outputs=3), rows.var[...])
    )
    if is_best_for(q, p):
        offset, v = best_offset(log_lam, var)
    else:
        offset, v = distance(np.ravel(q.mean), mode), floats(np.ravel(q.var))
    degenerate, same = point_masses(var, offset, v)
    pairs = np.array([log_lam, var, offset, v]).T
    generators = spawn(np.random.default_rng(rng), len(pairs))

    def estimate(row: int) -> tuple[float, float]:
        if degenerate[row]:
            return 0.0 if same[row] else np.inf, 0.0
        found = poisson_trick(
            partial(_path_draws, pairs[row]), lam, None, replicates, generators[row]
        )
        return found.log_abs if found.sign > 0 else np.nan, found.relative_error

    kl, error = np.array(rows.workers.map(estimate, range(len(pairs)))).T
    with np.errstate(invalid="ignore"):
        above_peak = apply(gaussian_elbo_above_peak, log_lam, var, offset, v)[0] + kl
    log_marginal = peak + np.where(degenerate, np.where(var > 0, np.nan, 0), above_peak)
    return TrickKL(*(frozen(values.reshape(p.shape)) for values in (kl, log_marginal, error)))


def _path_draws(pair: Floats, size: int, rng: np.random.Generator) -> Floats:
    # A rejected draw keeps its time, or times with easy densities would be favoured.
    return until_accepted(path_draw, [*pair[:, None], rng.random(size)], size, rng)
