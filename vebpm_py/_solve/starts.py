"""Where each column's search begins: at the pooled rates of a plain Poisson model."""

import math

import numpy as np

from vebpm_py._kernels.jit import Indices, OutFlags, OutIndices, OutMatrix, kernel
from vebpm_py._kernels.spans import Columns, rows_of
from vebpm_py._solve.coordinate_ascent import CONVERGED, NO_COUNTS
from vebpm_py._solve.peaks import WHOLE_SCAN

_FLAT = 1e-12  # Of the number of counts above 0, which is about their information.


@kernel
def start_columns(
    columns: Columns,
    categories: Indices,
    stand_in: tuple[int, float],
    solution: tuple[OutMatrix, OutFlags, OutMatrix, OutIndices],
) -> None:
    """Fill each column's theta where it is free, and its scales and status; see `Solution`.

    `categories` bounds each one's levels in theta. A level with only zeros is held at -inf, one
    with no rows at NaN, and the first of the others at 0. Where the mean is held, the parameter
    `stand_in` makes up the pooled rate instead, at so much per unit.
    """
    thetas, frees, scales, status = solution
    for column in range(len(thetas)):
        x, log_s, weight, design = rows_of(columns, column)
        theta, free = thetas[column], frees[column]
        counts, exposure = np.zeros((2, theta.size))
        shift, top, seen = -1e3, 0.0, 0.0
        for value in log_s:
            shift = max(shift, value)
        for i in range(x.size):
            own_log_s, own_weight = log_s[min(i, log_s.size - 1)], weight[min(i, weight.size - 1)]
            if own_weight and own_log_s > -math.inf:
                top, seen = max(top, x[i]), seen + own_weight * (x[i] > 0)
                size = own_weight * math.exp(max(own_log_s - shift, -600.0))
                for k in range(categories.size):
                    j = int(design[k - 1, i]) if k else -2
                    counts[j] += own_weight * x[i]
                    exposure[j] += size
        scales[column, 0], scales[column, 1] = 1 / (1 + top), _FLAT * (seen or 1.0)
        scales[column, 2], scales[column, 3] = WHOLE_SCAN
        pooled = math.log(counts[-2]) - math.log(max(exposure[-2], 5e-324))
        if free[-2]:
            theta[-2] = pooled - shift
        elif top:
            theta[stand_in[0]] += (pooled - shift - theta[-2]) * stand_in[1]
        empty = theta[-2] == -math.inf or not exposure[-2]
        status[column] = NO_COUNTS if empty else CONVERGED
        for k in range(0 if empty else categories.size - 1):
            anchor = math.nan if free[-2] else 0.0
            for j in range(categories[k] + (not free[-2]), categories[k + 1]):
                free[j] = counts[j] > 0 and not math.isnan(anchor)
                theta[j] = -math.inf if exposure[j] else math.nan
                if counts[j] > 0:
                    theta[j] = math.log(counts[j] / exposure[j]) - pooled
                    if not free[j]:
                        anchor = theta[j]
                        theta[-2] += anchor
                    theta[j] -= anchor
