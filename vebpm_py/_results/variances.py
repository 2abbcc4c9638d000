"""The uncertainty of the variances and correlations, in the user's terms."""

import numpy as np

from vebpm_py._common.arrays import Floats
from vebpm_py._results.inference import covariances
from vebpm_py._solve.averaging import Averaging
from vebpm_py._solve.joint_nodes import draws_of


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
    model, ps = averaging.model, np.array([1 - level, 1 + level]) / 2
    if model.on_sites:
        nodes = averaging.always.every_column
        draws = draws_of(nodes, averaging.solution)
        drawn = np.concatenate([model.effect_estimates(draws), draws[..., -1:]], axis=2)
        ends = dict(zip(model.variances.values(), np.quantile(drawn, ps, axis=1).T, strict=True))
    else:
        ends = {
            j: np.column_stack([sd.quantile(p) ** 2 for p in ps]) for j, sd in averaging.sds.items()
        }
    blank = np.full((averaging.proper.size, 2), np.nan)
    return {
        name: blank if name in model.held else np.where(averaging.proper[:, None], ends[j], np.nan)
        for name, j in model.variances.items()
    }
