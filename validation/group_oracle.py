"""The grouped model by brute force on dense grids, sharing no code with the package.

x_i ~ Poisson(s_i exp(mu_i)) with mu_i = c_i + b[codes_i] + e_i, b ~ N(0, group_var) and
e ~ N(0, var). Codes count from 0, a weight repeats a row inside its group, and a row whose log_s
is -inf says nothing. To rewrite tests/reference/averaged_groups.json:

python -m validation.group_oracle
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.fft import fftshift, irfft, next_fast_len, rfft, rfftfreq
from scipy.interpolate import CubicSpline, make_interp_spline
from scipy.optimize import brentq
from scipy.special import expit, gammaln, logsumexp, ndtr

Array = Any
Function = Callable[[Array], Array]
FAR = 300.0


def _poisson(x: float, log_s: float, mu: Array) -> Array:
    if log_s == -np.inf:
        return np.zeros_like(mu)
    return x * (log_s + mu) - np.exp(np.minimum(log_s + mu, 200)) - gammaln(x + 1)


def _normal(at: Array, var: float) -> Array:
    return -(at**2) / (2 * var) - np.log(2 * np.pi * var) / 2


def _window(log_f: Function, low: Array, high: Array) -> tuple[Array, Array]:
    """Zoom in on where a log-concave function is within exp(-45) of its peak."""
    for _ in range(40):
        at, step = np.linspace(low, high, 33, retstep=True)
        values = log_f(at)
        kept = values >= values.max(0) - 45
        high = np.minimum(np.where(kept, at, -np.inf).max(0) + step, high)
        low = np.maximum(np.where(kept, at, np.inf).min(0) - step, low)
        if np.all(high - low >= 24 * step):
            break
    return low, high


def _log_integral(log_f: Function, low: Array, high: Array) -> Array:
    """A plain sum converges geometrically, because the integrand is smooth and dies away."""
    at, step = np.linspace(*_window(log_f, low, high), 301, retstep=True)
    return logsumexp(log_f(at), axis=0) + np.log(np.maximum(step, 1e-300))


class Density:
    """A distribution of one variable, from its unnormalised density on a fine, even grid."""

    def __init__(self, at: Array, density: Array) -> None:
        self.at, p = at, density / density.sum()
        self.mean, self.rate = float(p @ at), float(p @ np.exp(at))
        self.sd = float(np.sqrt(p @ (at - self.mean) ** 2))
        self._area = make_interp_spline(at, p, k=7).antiderivative() if self.sd else None

    def cdf(self, at: float) -> float:
        if self._area is None:
            return float(at >= self.mean)
        return float(self._area(np.clip(at, self.at[0], self.at[-1])) / self._area(self.at[-1]))

    def quantile(self, p: float) -> float:
        if self._area is None:
            return self.mean
        return brentq(lambda at: self.cdf(at) - p, self.at[0], self.at[-1], xtol=1e-14)


def _point(at: float) -> Density:
    return Density(np.array([at]), np.ones(1))


def _density(log_f: Function) -> Density:
    """The grid also covers the density times exp, whose mass can lie far to the right."""
    low, high = _window(log_f, -FAR, FAR)[0], _window(lambda at: log_f(at) + at, -FAR, FAR)[1]
    values = log_f(at := np.linspace(low, high, 2001))
    return Density(at, np.exp(values - values.max()))


def _table(x: Array, log_s: Array, c: Array, weights: Array) -> Array:
    columns = np.broadcast_arrays(x, log_s, c, 1 if weights is None else weights)
    return np.column_stack(columns).astype(float)


def _group(rows: Array, var: float, b: Array) -> Array:
    """Return the log-likelihood of a group's rows at each value of its effect."""

    def row(x: float, log_s: float, c: float) -> Array:
        if var == 0:
            return _poisson(x, log_s, c + b)
        far = np.full_like(b, 2 * FAR)
        return _log_integral(lambda e: _poisson(x, log_s, c + b + e) + _normal(e, var), -far, far)

    return sum((w * row(x, log_s, c) for x, log_s, c, w in rows if w), np.zeros_like(b))


def loglik(
    x: Array,
    log_s: Array,
    c: Array,
    codes: Array,
    var: float,
    group_var: float,
    weights: Array = None,
) -> float:
    """Return log p(x), with every b and e integrated out."""
    table, total = _table(x, log_s, c, weights), 0.0
    if group_var == 0:
        return float(_group(table, var, np.zeros(1))[0])
    for rows in (table[np.equal(codes, level)] for level in np.unique(codes)):
        total += _log_integral(
            lambda b, r=rows: _group(r, var, b) + _normal(b, group_var), -FAR, FAR
        )
    return float(total)


def level_posterior(
    x: Array,
    log_s: Array,
    c: Array,
    codes: Array,
    var: float,
    group_var: float,
    weights: Array = None,
    level: int = 0,
) -> Density:
    """Return the posterior of one level's b, which is the prior if it has no rows."""
    rows = _table(x, log_s, c, weights)[np.equal(codes, level)]
    if group_var == 0:
        return _point(0.0)
    return _density(lambda b: _group(rows, var, b) + _normal(b, group_var))


def row_posterior(
    x: Array,
    log_s: Array,
    c: Array,
    codes: Array,
    var: float,
    group_var: float,
    weights: Array = None,
    row: int = 0,
) -> Density:
    """Return the posterior of one row's mu. Its weight must be at least 1."""
    table = _table(x, log_s, c, weights)
    count, offset, centre, _ = table[row]
    if var == group_var == 0:
        return _point(centre)
    if group_var == 0:
        return _density(lambda mu: _poisson(count, offset, mu) + _normal(mu - centre, var))
    rows = table[np.equal(codes, codes[row])]
    if var == 0:
        return _density(lambda mu: _group(rows, 0, mu - centre) + _normal(mu - centre, group_var))
    # Tabulating b's cavity, without one copy of this row, saves a third nested integral.
    grid = level_posterior(x, log_s, c, codes, var, group_var, weights, codes[row]).at
    table[row, 3] -= 1
    others = _group(table[np.equal(codes, codes[row])], var, grid)
    cavity = make_interp_spline(grid, others + _normal(grid, group_var), k=5)

    def log_f(mu: Array) -> Array:
        ends = np.full_like(mu, grid[0]), np.full_like(mu, grid[-1])
        prior = _log_integral(lambda b: cavity(b) + _normal(mu - centre - b, var), *ends)
        return _poisson(count, offset, mu) + prior

    return _density(log_f)


class Gaussian(NamedTuple):
    elbo: float
    row_mean: Array
    row_var: Array
    level_mean: Array
    level_var: Array


def best_gaussian(
    x: Array,
    log_s: Array,
    c: Array,
    codes: Array,
    var: float,
    group_var: float,
    weights: Array = None,
) -> Gaussian:
    """Return the best joint Gaussian. Rows are written out in full, so weights must be whole."""
    table, elbo = _table(x, log_s, c, weights), 0.0
    rows, levels = np.empty((2, len(table))), np.empty((2, max(codes) + 1))
    for level in range(max(codes) + 1):
        members = np.flatnonzero(np.equal(codes, level))
        index = np.repeat(members, table[members, 3].astype(int))
        count, offset, centre, _ = table[index].T
        seen = offset > -np.inf
        a = np.column_stack([np.full(len(index), group_var**0.5), var**0.5 * np.eye(len(index))])
        part, m, cov = _best_unit_gaussian(count[seen], (offset + centre)[seen], a[seen])
        elbo += part
        levels[:, level] = group_var**0.5 * m[0], group_var * cov[0, 0]
        rows[:, members] = np.broadcast_arrays(
            table[members, 2] + levels[0, level], levels[1, level] + var
        )
        rows[:, index] = centre + a @ m, np.diag(a @ cov @ a.T)
    return Gaussian(elbo, *rows, *levels)


def _best_unit_gaussian(x: Array, eta: Array, a: Array) -> tuple[float, Array, Array]:
    """Fit u ~ N(0, I) with log rates eta + a u, a form that allows a variance of 0.

    The optimum is a function of the expected counts lam, so Newton's method solves for those.
    """
    log_lam = np.log(x + 0.5)
    for _ in range(1000):
        lam = np.exp(log_lam)
        m, cov = a.T @ (x - lam), np.linalg.inv(np.eye(a.shape[1]) + a.T * lam @ a)
        f, v = eta + a @ m, a @ cov @ a.T
        slope = np.eye(len(x)) + (a @ a.T + v**2 / 2) * lam
        step = np.linalg.solve(slope, f + np.diag(v) / 2 - log_lam)
        if (size := np.abs(step).max(initial=0)) < 1e-13 * (1 + x.sum()) ** 0.5:
            kl = (np.trace(cov) + m @ m - len(m) - np.linalg.slogdet(cov)[1]) / 2
            return float(np.sum(x * f - np.exp(f + np.diag(v) / 2) - gammaln(x + 1)) - kl), m, cov
        log_lam += step / max(1, 2 * size)
    raise RuntimeError("the best Gaussian was not found")


def _summary(density: Density) -> dict[str, float]:
    low, high = density.quantile(0.025), density.quantile(0.975)
    return {"mean": density.mean, "sd": density.sd, "low": low, "high": high}


def _between(nodes: Array, density: Array, low: float) -> Density:
    """Fill in a density between uneven nodes, on the log scale, where it is nearly a parabola."""
    kept = density > 1e-30 * density.max()
    at = np.linspace(low if kept[0] else nodes[kept][0], nodes[kept][-1], 100_001)
    values = np.exp(CubicSpline(nodes[kept], np.log(density[kept]))(at))
    return Density(at, values)


def averaged(
    x: Array, log_s: Array, codes: Array, z: Array = None, fine: float = 1
) -> dict[str, Any]:
    """Summarise the posterior under flat priors on mean and coef, and Exp(mean 2) on each sd.

    Every function of a log rate lives on one circular lattice, too long for mass to wrap round,
    where adding a normal variable or a shift is a product of Fourier transforms. Their rounding
    error rules out gross outliers. The posterior must be proper. The new row has z = 0, and `fine`
    multiplies the size of every grid.
    """
    x, log_s, codes = np.asarray(x), np.broadcast_to(log_s, len(x)), np.asarray(codes)
    n = next_fast_len(int(fine * 100 * max(7, 1.3 * x.sum() ** 0.5)), real=True)
    lattice, h = np.linspace(-50, 50, n, endpoint=False, retstep=True)
    mu, omega = lattice + np.log(x.sum() / np.exp(log_s).sum()), 2 * np.pi * rfftfreq(n, h)
    taper = expit(2 * (36 - np.abs(lattice)))  # A zero's likelihood would jump at the seam.
    own = np.exp([_poisson(*row, mu) for row in zip(x, log_s, strict=True)])
    own *= taper / own.max(1, keepdims=True)

    u, du = np.polynomial.legendre.leggauss(int(40 * fine))
    sds = 0.1 * np.sinh(3.2 * (u + 1))
    prior, widths = np.exp(-sds / 2), du * np.hypot(0.1, sds)
    blurs = np.exp(-(np.outer(sds, omega) ** 2) / 2)
    coefs, spans, shift = np.zeros(1), np.ones(1), np.ones((len(x), 1, 1))
    if z is not None:
        reach = 30 / np.ptp(z)
        trial = np.linspace(-reach, reach, 6001)
        plain = trial * (x @ z) - x.sum() * logsumexp(log_s + np.outer(trial, z), axis=1)
        rough = Density(trial, np.exp(plain - plain.max()))  # Only to place the nodes.
        t = np.linspace(-1, 1, int(61 * fine)) * np.arcsinh(reach / (2 * rough.sd))
        coefs, spans = rough.mean + 2 * rough.sd * np.sinh(t), np.cosh(t)
        shift = np.exp(1j * np.outer(z, coefs)[..., None] * omega)

    members = [np.flatnonzero(codes == level) for level in range(codes.max() + 1)]
    mass = np.zeros((len(sds), len(sds), len(coefs)))
    row_priors, new = np.zeros((len(x), len(omega)), complex), np.zeros(len(omega), complex)
    level_likelihoods = np.zeros((len(members), len(sds), len(omega)), complex)
    for i, blur in enumerate(blurs):
        rows = irfft(rfft(own)[:, None] * blur * shift, n)  # By row, coef and mean + b.
        groups = rfft([rows[member].prod(0) for member in members])
        outside = np.zeros_like(groups)
        for j, group_blur in enumerate(blurs):
            weight = prior[i] * widths[i] * prior[j] * widths[j] * spans[:, None]
            each = irfft(groups * group_blur, n)  # By level, coef and mean.
            joint = weight * each.prod(0)
            mass[i, j] = joint.sum(1)
            if abs(mass[i, j].sum()) < 1e-12 * mass.sum():
                continue
            new += rfft(joint.sum(0)) * blur * group_blur
            others = rfft(weight * _all_but_one(each))
            level_likelihoods[:, j] += (groups * others.conj()).sum(1)
            outside += others * group_blur
        for member, rest in zip(members, irfft(outside, n), strict=True):
            cavities = rfft(rest * _all_but_one(rows[member]))
            row_priors[member] += (cavities * shift[member].conj()).sum(1) * blur

    # b's prior can be far narrower than the lattice, so it gets a grid of its own.
    b = np.linspace(-40, 40, 160_001)
    cells = np.diff(ndtr(np.append(b - 2.5e-4, 40 + 2.5e-4) / sds[:, None]))
    circle = h * (np.arange(n) - n // 2)
    levels = [
        (CubicSpline(circle, fftshift(irfft(part, n), 1), axis=1)(b) * cells).sum(0)
        for part in level_likelihoods
    ]
    found = {
        "rows": [_summary(Density(mu, row)) for row in own * irfft(row_priors, n)],
        "levels": [_summary(Density(b, level)) for level in levels],
        "new": _summary(Density(mu, irfft(new, n))),
        "sd": _summary(_between(sds, mass.sum((1, 2)) / widths, 0)),
        "group_sd": _summary(_between(sds, mass.sum((0, 2)) / widths, 0)),
    }
    if z is not None:
        coef = _between(coefs, mass.sum((0, 1)) / spans, coefs[0])
        found["coef"] = _summary(coef) | {"pvalue": 2 * min(coef.cdf(0), 1 - coef.cdf(0))}
    return found


def _all_but_one(factors: Array) -> Array:
    """Multiply the others rather than divide by each, which may be 0."""
    products = np.ones_like(factors)
    before = after = 1
    for k in range(1, len(factors)):
        before, after = before * factors[k - 1], after * factors[-k]
        products[k] *= before
        products[-k - 1] *= after
    return products


def _cases() -> dict[str, dict[str, Any]]:
    def draw(
        seed: int,
        sizes: Array,
        rate: float,
        sd: float,
        group_sd: float,
        z: Array = None,
        log_s: Array = 0.0,
    ) -> dict[str, Any]:
        rng, codes = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
        mu = rng.normal(0, group_sd, len(sizes))[codes] + rng.normal(0, sd, len(codes))
        x = rng.poisson(rate * np.exp(log_s + mu + (0 if z is None else 0.5 * z)))
        return {"x": x, "log_s": log_s + np.zeros(len(x)), "codes": codes, "z": z}

    z, log_s = np.random.default_rng(0).normal(0, [[1], [0.7]], (2, 20)).round(2)
    flat = {"x": [2, 4, 3, 3, 4, 2], "log_s": np.zeros(6), "codes": [0, 0, 1, 1, 2, 2], "z": None}
    return {
        "two_arms": draw(1, [3] * 8, 8, 0.2, 0.3, np.repeat([0.0, 1.0], 12)),
        "sparse": draw(2, [4] * 6, 0.3, 0.5, 1.2),
        "no_spread": flat,
        "unequal": draw(4, [1, 2, 3, 2, 1, 3, 2, 1, 3, 2], 3, 0.4, 0.6, z, log_s),
        "large_counts": draw(5, [6] * 4, 100, 0.01, 1),
        "no_group_spread": draw(6, [2] * 12, 2.4, 0.5**0.5, 0.01),
    }


def _record(case: dict[str, Any]) -> dict[str, Any]:
    """Keep four rows and three levels, evenly spaced by the rank of their means."""
    found = averaged(**case)
    for name, count in (("rows", 4), ("levels", 3)):
        order = np.argsort(np.round([each["mean"] for each in found[name]], 8), kind="stable")
        chosen = order[np.linspace(0, len(order) - 1, count).round().astype(int)]
        found[name] = [{"index": int(k), **found[name][k]} for k in chosen]
    return {name: np.asarray(value).tolist() for name, value in case.items()} | found


if __name__ == "__main__":
    text = json.dumps({name: _record(case) for name, case in _cases().items()})
    rounded = json.loads(text, parse_float=lambda value: float(f"{round(float(value), 10):.5g}"))
    path = Path(__file__).parents[1] / "tests" / "reference" / "averaged_groups.json"
    path.write_text(json.dumps(rounded, separators=(",", ":")) + "\n")
