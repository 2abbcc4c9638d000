"""The q-step: the best Gaussian q(mu) for one count, and the posterior mode.

With t = log var + eta + var x, both are the root of

    log w + w - pull / (1 + w) = t,

where pull is var / 2 for q and 0 for the mode. Then v = var / (1 + w).
"""

from vebpm_py._kernels.elementary import exp, log, log_from_zero, log_poisson
from vebpm_py._kernels.jit import OutVector, Vector, helper, inlined, kernel
from vebpm_py._kernels.lanes import (
    WIDTH,
    Lanes,
    any_of,
    at_least,
    at_most,
    load,
    polynomial,
    spread,
    sqrt,
    store,
    where,
)

Terms = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]
"""A row's objective and its derivatives: value, eta, var, eta eta, eta var, var var."""


_LOG1P_SERIES = (0.0, *((-1) ** (k + 1) / k for k in range(1, 9)))


@inlined
def _solve(t: Lanes, pull: Lanes) -> tuple[Lanes, Lanes]:
    """Return w and log w."""
    t = at_least(t, -300.0 - pull)  # Lower, w no longer matters and its powers underflow.
    if any_of(~(t > 300.0 + pull)):
        # From a rough root, replace log w by its tangent. That leaves a quadratic, whose root lies
        # below the true one, and within 2% of it up to var = 2.
        z = exp(at_most(t + pull, 1.0))
        scaled = z * (1.0 + pull)
        rough = at_least(z * (1.0 + 0.25 * scaled) / (1.0 + 1.2 * scaled), t)
        level = t + 1.0 - log(rough)
        a, b, c = rough + 1.0, 0.5 * (rough * (level - 1.0) - 1.0), rough * (level + pull)
        apart = abs(b) + sqrt(b * b + a * c)
        w = where(b > 0.0, apart, c) / where(b > 0.0, a, apart)
    else:
        w = t - log(t)
    log_w = log(w)
    for _ in range(100):
        share = 1.0 / (1.0 + w)
        held = pull * share
        miss = t + held - log_w - w
        slope = 1.0 + w + held * w * share
        bend = 0.5 + held * (w * share) * (w * share)
        # Halley's step, as a fraction of w, kept within twice Newton's.
        step = miss * slope / at_least(slope * slope - miss * bend, 0.5 * slope * slope)
        step = at_least(step, -0.9)
        w += w * step
        log_w = log(w) if any_of(abs(step) > 0.02) else log_w + polynomial(step, _LOG1P_SERIES)
        if not any_of(abs(step) > 1e-4):
            break
    return w, log_w


@helper
def centre(x: Lanes, eta: Lanes, var: Lanes, pull: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return w, log lam and the shift of the centre (m or the mode) from the prior mean."""
    if not any_of(~(var <= 0.0)):
        return var, eta, var
    log_var = log_from_zero(var)
    w, log_w = _solve(log_var + eta + var * x, pull)
    lift = pull / (1.0 + w)
    # Each form cancels where the other does not.
    heavy = w > 1.0
    shift = where(heavy, log_w - log_var - eta - lift, var * x - w)
    return w, where(heavy, log_w - log_var, eta + shift + lift), shift


@inlined
def residual(x: Lanes, var: Lanes, w: Lanes, lam: Lanes, shift: Lanes) -> Lanes:
    """Return x - lam, which stays of order 1 / var however large the count."""
    return where(w > 1.0, shift / var, x - lam)


@helper
def elbo_terms(x: Lanes, eta: Lanes, var: Lanes) -> Terms:
    """Return the ELBO at its best q, with derivatives that are finite at var = 0."""
    w, log_lam, shift = centre(x, eta, var, 0.5 * var)
    lam = exp(log_lam)
    gap = residual(x, var, w, lam, shift)
    share = 1.0 / (1.0 + w)
    v, precision = var * share, lam * share
    value = log_poisson(x, log_lam, lam) - 0.5 * (gap * (v + shift) + log(1.0 + w))
    # Implicit derivatives of lam, from log lam = eta + var (x - lam) + v / 2.
    lam_eta = lam / (1.0 + w + 0.5 * w * v * share)
    lever = gap + 0.5 * share * share
    by_var = 0.5 * (gap * gap - precision)
    var_var = 0.5 * precision * precision - lam_eta * lever * lever
    return value, gap, by_var, -lam_eta, -lam_eta * lever, var_var


@kernel
def gaussian_moments(
    x: Vector, log_s: Vector, mean: Vector, var: Vector, m: OutVector, v: OutVector
) -> None:
    """Fill m and v."""
    for i in range(0, m.size, WIDTH):
        prior_mean, prior_var = load(mean, i), load(var, i)
        eta = prior_mean + load(log_s, i)
        w, _, shift = centre(load(x, i), eta, prior_var, 0.5 * prior_var)
        store(m, i, prior_mean + shift)
        store(v, i, prior_var / (1.0 + w))


@kernel
def gaussian_elbo(x: Vector, log_s: Vector, mean: Vector, var: Vector, elbo: OutVector) -> None:
    """Fill each row's ELBO."""
    for i in range(0, elbo.size, WIDTH):
        store(elbo, i, elbo_terms(load(x, i), load(mean, i) + load(log_s, i), load(var, i))[0])


@kernel
def posterior_mode(
    x: Vector, log_s: Vector, mean: Vector, var: Vector, mode: OutVector, log_lam: OutVector
) -> None:
    """Fill the mode of the exact posterior, and the log of the Poisson mean there."""
    for i in range(0, mode.size, WIDTH):
        prior_mean = load(mean, i)
        _, at_mode, shift = centre(load(x, i), prior_mean + load(log_s, i), load(var, i), spread(0))
        store(mode, i, prior_mean + shift)
        store(log_lam, i, at_mode)
