"""Recompute any reference row in high precision, sharing no code with the package.

python -m validation.oracle posterior X S MEAN VAR
python -m validation.oracle distribution X S MEAN VAR
python -m validation.oracle compare tests/reference/posterior.csv [ROW ...]
"""

import argparse
import csv
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import mpmath as mp

DIGITS = 40

Real = Any
Function = Callable[[Real], Real]


def _root(function: Function, low: Real, high: Real, halvings: int = 160) -> Real:
    """Bisect a bracketed root."""
    rising = function(low) < 0
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if (function(middle) < 0) == rising else (low, middle)
    return (low + high) / 2


def _panels(log_density: Function, mode: Real, width: Real) -> list[Real]:
    """Return edges that reach to where a log-concave density has fallen by exp(-80)."""
    edges, peak = [mode], log_density(mode)
    for side in (-1, 1):
        at, step = mode, min(width, 1)
        while log_density(at) > peak - 80:
            while log_density(at) - log_density(at + side * step) > 12:
                step /= 2
            at += side * step
            edges.append(at)
            step *= 1.5
    return sorted(edges)


def _integral(function: Function, edges: Iterable[Real]) -> Real:
    return mp.quad(function, sorted(edges), method="gauss-legendre", maxdegree=5)


class Row:
    """One count with its exposure and prior."""

    def __init__(self, x: float, s: float, mean: float, var: float) -> None:
        self.x, self.s, self.mean, self.var = map(mp.mpf, (x, s, mean, var))
        self.constant = (
            self.x * mp.log(self.s) - mp.loggamma(self.x + 1) - mp.log(2 * mp.pi * self.var) / 2
        )
        self.mode = self._peak(self.x)
        self.width = 1 / mp.sqrt(self.s * mp.exp(self.mode) + 1 / self.var)
        self.edges = _panels(self.log_joint, self.mode, self.width)
        top = self.log_joint(self.mode)
        self.log_marginal = top + mp.log(
            _integral(lambda mu: mp.exp(self.log_joint(mu) - top), self.edges)
        )

    def _peak(self, x: Real) -> Real:
        w = mp.lambertw(self.var * self.s * mp.exp(self.mean + self.var * x)).real
        return mp.log(w / (self.var * self.s))

    def log_joint(self, mu: Real) -> Real:
        return (
            self.constant
            + self.x * mu
            - self.s * mp.exp(mu)
            - (mu - self.mean) ** 2 / (2 * self.var)
        )

    def log_p(self, mu: Real) -> Real:
        return self.log_joint(mu) - self.log_marginal

    def expect(self, function: Function, edges: Iterable[Real] = ()) -> Real:
        return _integral(lambda mu: function(mu) * mp.exp(self.log_p(mu)), {*self.edges, *edges})

    def cdf(self, mu: Real) -> Real:
        edges = [edge for edge in self.edges if edge < mu]
        return _integral(lambda at: mp.exp(self.log_p(at)), [*edges, mu]) if edges else mp.mpf(0)

    def quantile(self, p: float) -> Real:
        rough = _root(lambda mu: self.cdf(mu) - p, self.edges[0], self.edges[-1], 12)
        for _ in range(5):
            rough -= (self.cdf(rough) - p) / mp.exp(self.log_p(rough))
        return rough

    def best_gaussian(self) -> tuple[Real, Real]:
        """For each v the best m is a mode; the best v then has 1 / v = lam + 1 / var."""

        def m_at(v: Real) -> Real:
            w = mp.lambertw(self.var * self.s * mp.exp(v / 2 + self.mean + self.var * self.x)).real
            return mp.log(w / (self.var * self.s)) - v / 2

        def excess(log_v: Real) -> Real:
            v = mp.exp(log_v)
            return v * (self.s * mp.exp(m_at(v) + v / 2) + 1 / self.var) - 1

        v = mp.exp(_root(excess, mp.mpf(-80), mp.log(self.var) + 1))
        return m_at(v), v


@mp.workdps(DIGITS)
def posterior(x: float, s: float, mean: float, var: float) -> dict[str, float]:
    """Return the columns of the posterior reference table."""
    row = Row(x, s, mean, var)
    m, v = row.best_gaussian()
    sd = mp.sqrt(v)
    elbo = (
        row.constant
        + row.x * m
        - row.s * mp.exp(m + v / 2)
        - ((m - row.mean) ** 2 + v) / (2 * row.var)
    )
    elbo += mp.log(2 * mp.pi * mp.e * v) / 2

    def log_ratio(mu: Real) -> Real:
        return row.log_p(mu) + (mu - m) ** 2 / (2 * v) + mp.log(2 * mp.pi * v) / 2

    grid = [m + sd * k / 20 for k in range(-200, 201)]
    cuts = [
        _root(log_ratio, a, b, 60) for a, b in pairwise(grid) if log_ratio(a) * log_ratio(b) < 0
    ]
    masses = [(0, 0), *((row.cdf(cut), mp.ncdf(cut, m, sd)) for cut in cuts), (1, 1)]
    post_mean = row.mode + row.expect(lambda mu: mu - row.mode)
    found = {
        "m": m,
        "v": v,
        "elbo": elbo,
        "log_marginal": row.log_marginal,
        "post_mean": post_mean,
        "post_var": row.expect(lambda mu: (mu - post_mean) ** 2),
        "post_rate": mp.exp(Row(row.x + 1, s, mean, var).log_marginal - row.log_marginal)
        * (row.x + 1)
        / row.s,
        **{f"q{round(1000 * p):03d}": row.quantile(p) for p in (0.025, 0.5, 0.975)},
        "kl_qp": row.log_marginal - elbo,
        "kl_pq": row.expect(log_ratio),
        "overlap": sum(min(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(masses)),
        "hellinger": mp.sqrt(
            abs(1 - row.expect(lambda mu: mp.exp(-log_ratio(mu) / 2), grid[::20]))
        ),
    }
    return {name: float(value) for name, value in found.items()}


@mp.workdps(DIGITS)
def distribution(x: float, s: float, mean: float, var: float) -> dict[str, float]:
    """Return logpmf, logcdf and logsf.

    X > x exactly when a Gamma(x + 1) variable G is below s exp(mu), so each tail is the mean over
    log G of a normal tail.
    """
    shape, eta, sd = mp.mpf(x) + 1, mean + mp.log(s), mp.sqrt(var)
    found = {"logpmf": Row(x, s, mean, var).log_marginal}
    for name, side in (("logcdf", 1), ("logsf", -1)):

        def log_integrand(u: Real, side: int = side) -> Real:
            return (
                shape * u - mp.exp(u) - mp.loggamma(shape) + mp.log(mp.ncdf(side * (u - eta) / sd))
            )

        def slope(u: Real, side: int = side) -> Real:
            z = side * (u - eta) / sd
            return shape - mp.exp(u) + side * mp.npdf(z) / mp.ncdf(z) / sd

        mode = _root(slope, min(eta, 0) - 10 * sd - 50, max(eta, mp.log(shape)) + 10)
        top = log_integrand(mode)
        edges = _panels(log_integrand, mode, min(sd, 1 / mp.sqrt(shape)))
        step = [eta + sd * k for k in range(-12, 13) if edges[0] < eta + sd * k < edges[-1]]
        found[name] = top + mp.log(
            _integral(lambda u, f=log_integrand, top=top: mp.exp(f(u) - top), {*edges, *step})
        )
    return {name: float(value) for name, value in found.items()}


def compare(path: str, rows: list[int]) -> None:
    """Print the largest difference between each row of a reference table and its recomputation."""
    with open(path, newline="") as file:
        table = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    for k in rows or range(len(table)):
        given = table[k]
        found = (posterior if "elbo" in given else distribution)(
            *(given[name] for name in ("x", "s", "mean", "var"))
        )
        error, name = max(
            (abs(value - given[name]) / max(1, abs(value)), name) for name, value in found.items()
        )
        print(f"row {k}: {error:.1e} in {name}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["posterior", "distribution", "compare"])
    parser.add_argument("values", nargs="+")
    options = parser.parse_args()
    if options.job == "compare":
        compare(options.values[0], list(map(int, options.values[1:])))
    else:
        job = posterior if options.job == "posterior" else distribution
        for name, value in job(*map(float, options.values)).items():
            print(f"{name:14}{value!r}")
