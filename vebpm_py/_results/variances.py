"""The uncertainty of the variances and correlations, in the user's terms."""

import numpy as np

from vebpm_py._common.arrays import Floats
from vebpm_py._results.inference import covariances
from vebpm_py._solve.averaging import Averaging

_DRAWS = 2000


@np.errstate(all="ignore")
def effect_errors(averaging: Averaging) -> Floats:
    """Return columns x the effects' parameters; NaN for one that is at an end of its range."""
    model, theta = averaging.model, averaging.solution.theta
    places, own = np.eye(model.size)[model.sds], theta[:, model.sds]
    slopes = model.effect_estimates(np.nan_to_num(theta)[:, None] + 1e-30j * places).imag * 1e30
    variances = averaging.solution.variances[:, model.sds]
    inside = np.isfinite(variances) & (own > 0) & (own != np.pi)
    spread = variances[:, None] * np.eye(len(places))
    if not all(parameter.alone for parameter in model.parameters):
        spread = covariances(averaging, places)
    spread, slopes = np.where(inside[:, None] & inside[..., None], spread, 0), np.nan_to_num(slopes)
    return np.where(inside, np.sqrt(np.einsum("cak,cab,cbk->ck", slopes, spread, slopes)), np.nan)


def posterior_ranges(averaging: Averaging, level: float) -> dict[str, Floats]:
    """Return each of the model's `variances` as columns x (low, high), from its posterior."""
    model, theta, ps = (
        averaging.model,
        averaging.solution.theta,
        np.array([1 - level, 1 + level]) / 2,
    )
    found = {name: np.full((len(theta), 2), np.nan) for name in model.variances}
    for name, place in model.variances.items():
        if name in model.held:
            continue
        ends = averaging.sds[place].quantiles(ps)
        if place not in model.sds:
            found[name] = ends**2
        elif model.parameter(place).alone:
            found[name] = model.effect_range(theta, place, ends)
        else:
            drawn = model.effect_estimates(_draws(averaging))[..., place - model.sds.start]
            found[name] = np.quantile(drawn, ps, axis=1).T
    return {name: np.where(averaging.proper[:, None], ends, np.nan) for name, ends in found.items()}


def _draws(averaging: Averaging) -> Floats:
    """Return columns x draws of theta, in which the effects' entries vary independently."""
    draws, rng = averaging.solution.theta[:, None].repeat(_DRAWS, axis=1), np.random.default_rng(0)
    for place, sd in averaging.sds.items():
        draws[..., place] = sd.quantiles((rng.permutation(_DRAWS) + 0.5) / _DRAWS)
    return draws
