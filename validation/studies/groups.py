"""Grouped fits: bias in the variances, size and power of tests, and coverage."""

import contextlib
import io
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import vebpm_py as vb
from validation.markdown import print_row, print_table

exact = partial(vb.fit_exact, threads=1)


class Setting(NamedTuple):
    """Groups of equal size, with the sds of the groups' effects and of the rows' own."""

    groups: int
    rows: int
    mean: float
    group_sd: float
    row_sd: float = 0.7

    @property
    def labels(self) -> Any:
        return np.repeat(np.arange(self.groups), self.rows)

    @property
    def effects(self) -> dict[str, vb.Groups]:
        return {"g": vb.Groups(self.labels)}

    def draw(self, samples: int, seed: Any = 0, shift: Any = 0) -> tuple[Any, Any, Any, Any]:
        """Return counts, exposures, mu and the levels' effects, with a column for each sample."""
        rng = np.random.default_rng(seed)
        b = rng.normal(0, self.group_sd, (self.groups, samples))
        mu = rng.normal(self.mean + shift + b[self.labels], self.row_sd)
        s = np.exp(rng.normal(0, 0.7, mu.shape))
        return rng.poisson(s * np.exp(mu)), s, mu, b

    def __str__(self) -> str:
        return f"{self.groups} × {self.rows}, {self.mean:g}, {self.group_sd:g}"  # noqa: RUF001


SETTING = "Groups × rows, mean, groups' sd"  # noqa: RUF001
# Each has the effect to find, and how many samples are null and how many have the effect.
TESTED = (
    (Setting(8, 4, 3, 0), 0.8, 4000, 500),
    (Setting(8, 4, 3, 0.3), 1, 4000, 500),
    (Setting(8, 4, 3, 1), 2.2, 4000, 500),
    (Setting(8, 4, 0, 0.3), 1.2, 2000, 500),
    (Setting(8, 50, -2, 0.3), 0.9, 1000, 250),
    (Setting(8, 50, -2, 1), 2.2, 1000, 250),
    (Setting(8, 50, 1, 0.3), 0.7, 1000, 250),
)
COVERED = (
    Setting(6, 5, 2, 0.5),
    Setting(8, 50, -2, 0.3),
    Setting(20, 10, 0, 0.2),
    Setting(50, 20, 2, 1),
    Setting(200, 4, -2, 0.7),
)


def fit_gpboost(x: Any, s: Any, labels: Any, z: Any = None) -> Any:
    """Return its model, with an effect for each group and each row."""
    import gpboost

    design = np.column_stack([np.ones(x.size), *([] if z is None else [z])])
    with contextlib.redirect_stdout(io.StringIO()):
        model = gpboost.GPModel(
            group_data=np.column_stack([labels, np.arange(x.size)]),
            likelihood="poisson",
            matrix_inversion_method="cholesky",
        )
        model.fit(y=x, X=design, offset=np.log(s))
    return model


def bias(samples: int = 200, peer_samples: int = 5) -> None:
    """The mean estimates of variances of 0.5 and 1. It needs the ``benchmark`` group."""
    setting = Setting(5000, 4, -3, 0.5**0.5, 1)
    x, s, *_ = setting.draw(samples)
    found = {}
    for method in (vb.fit_exact, vb.fit_variational):
        fit = method(x, s, effects=setting.effects, threads=1)
        found[f"`{method.__name__}`"] = np.array([fit.effects["g"].var, fit.prior.var])
    peers = (fit_gpboost(x[:, j], s[:, j], setting.labels) for j in range(peer_samples))
    found["gpboost"] = np.transpose([np.ravel(model.get_cov_pars()) for model in peers])
    print_table(["Method", "Samples", "Groups' variance (0.5)", "Rows' variance (1)"])
    for name, both in found.items():
        print_row(name, both.shape[1], *(f"{v.mean():.3f} ± {stats.sem(v):.3f}" for v in both))


def _rejected(pvalue: Any) -> str:
    return f"{np.mean(np.less(pvalue, 0.05)):.1%}"


def _size_and_power(
    seed: int, setting: Setting, effect: float, nulls: int, changed: int
) -> list[str]:
    treated = setting.labels >= setting.groups // 2
    shift = np.outer(treated, np.repeat([effect, 0], [changed, nulls]))
    x, s, *_ = setting.draw(changed + nulls, seed, shift)
    fit = partial(exact, covariates={"c": np.where(treated, "b", "a")})
    few = np.s_[:, : changed + 1000]
    by_group = (setting.groups, setting.rows, -1)
    log_rates = np.log((x + 0.5) / s).reshape(by_group).mean(axis=1)
    pooled = np.log((x.reshape(by_group).sum(axis=1) + 0.5) / s.reshape(by_group).sum(axis=1))
    pvalues = (
        fit(x, s, effects=setting.effects).test("c[b]").pvalue,
        fit(x[few], s[few], effects=setting.effects, share=True).test("c[b]").pvalue,
        fit(x, s).test("c[b]").pvalue,
        *(stats.ttest_ind(*np.split(means, 2)).pvalue for means in (log_rates, pooled)),
    )
    return [f"{_rejected(p[changed:])} ({np.mean(p[:changed] < 0.05):.0%})" for p in pvalues]


def noise_by_state(samples: int = 500) -> None:
    """How often a covariate of noise, drawn once for each state, is significant."""
    path = Path(__file__).parents[1] / "data" / "us_fatalities.csv"
    data = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    states, state = np.unique(data["state"], return_inverse=True)
    noise = np.random.default_rng(0).normal(size=(samples, states.size))
    print_table(["Fit of us_fatalities.csv", "Noise is significant"])
    for name, effects in (("Independent rows", None), ("By state", {"g": vb.Groups(state)})):
        fit = partial(exact, data["x"], data["s"], effects=effects)
        pvalues = [fit(covariates={"z": z[state]}).test("z").pvalue for z in noise]
        print_row(name, _rejected(pvalues))


def tests() -> None:
    """Size at the 5% level and, in brackets, power, for a covariate of 4 against 4 groups."""
    methods = "`test`", "Sharing", "Ignoring groups", "t, mean log rates", "t, log pooled rates"
    print_table([SETTING, "Effect", "Nulls", *methods])
    for seed, (setting, effect, nulls, changed) in enumerate(TESTED):
        cells = _size_and_power(seed, setting, effect, nulls, changed)
        print_row(setting, effect, f"{nulls:,}", *cells)
    noise_by_state()


def _covers(cdf: Any) -> str:
    return f"{np.mean(abs(cdf - 0.5) < 0.475):.1%}"


def intervals(samples: int = 400) -> None:
    """How often 95% intervals cover, averaged and, in brackets, plug-in."""
    print_table([SETTING, "Rows' mu", "Levels' effects", "A count in a new level", "Groups' var"])
    for seed, setting in enumerate(COVERED):
        rng = np.random.default_rng([seed, 1])
        x, s, mu, b = setting.draw(samples, seed)
        fit = exact(x, s, effects=setting.effects)
        effect, rows = fit.effects["g"], np.s_[: 6 * setting.rows : setting.rows]
        sd = np.hypot(setting.group_sd, setting.row_sd)
        new = rng.poisson(np.exp(rng.normal(setting.mean, sd, (6, samples))))
        u = rng.random(new.shape)  # A count's interval is randomised, so that 95% is attainable.
        plug_in = vb.PoissonLogNormal(mean=fit.prior.mean, var=fit.prior.var + effect.var)
        pairs = (
            [own[rows].cdf(mu[rows]) for own in (fit.posterior, fit.plug_in_posterior)],
            [own[:6].cdf(b[:6]) for own in (effect.posterior, effect.plug_in_posterior)],
            [own.cdf(new) - u * own.pmf(new) for own in (fit.predictive(), plug_in)],
        )
        low, high = effect.confidence_interval().T
        profile = np.mean((low <= setting.group_sd**2) & (setting.group_sd**2 <= high))
        print_row(setting, *(f"{_covers(a)} ({_covers(p)})" for a, p in pairs), f"{profile:.1%}")


def _goodness(setting: Setting, x: Any, s: Any) -> str:
    fit = exact(x, s, effects=setting.effects)
    return _rejected([vb.goodness_of_fit(fit.column(j), j).pvalue for j in range(x.shape[1])])


def checks(samples: int = 2000, checked: int = 200) -> None:
    """How often the test of the groups' variance, and `goodness_of_fit`, reject at 5%."""
    print_table([SETTING, "Effect's `test`, at sd 0", "Lack of fit, true model", "Zero-inflated"])
    for seed, setting in enumerate(COVERED):
        x, s, *_ = setting._replace(group_sd=0).draw(samples, seed)
        size = _rejected(exact(x, s, effects=setting.effects).effects["g"].test().pvalue)
        x, s, *_ = setting.draw(checked, seed)
        kept = np.random.default_rng([seed, 1]).random(x.shape) > 0.2
        print_row(setting, size, _goodness(setting, x, s), _goodness(setting, x * kept, s))


def coverage() -> None:
    intervals()
    checks()
