"""Three tests of counts against their fitted distribution, each blind where another sees."""

import math

import numpy as np

from vebpm_py._common.arrays import Floats

LEAST_EXPECTED = 5


def pearson_test(observed: Floats, expected: Floats, n_parameters: int) -> tuple[float, float]:
    """Return the statistic on pooled bins and its p-value, which is NaN if too few remain."""
    from scipy.special import chdtrc

    starts, pooled = [0], 0.0
    for k, value in enumerate(expected):
        if pooled >= LEAST_EXPECTED and expected[k:].sum() >= LEAST_EXPECTED:
            starts.append(k)
            pooled = 0.0
        pooled += value
    seen, predicted = np.add.reduceat(observed, starts), np.add.reduceat(expected, starts)
    statistic = float(((seen - predicted) ** 2 / predicted).sum())
    # Parameters are fitted to the rows, not the bins. A degree for each would raise false alarms.
    freedom = len(starts) - 1 - min(n_parameters, 1)
    return statistic, float(chdtrc(freedom, statistic)) if freedom > 0 else math.nan


def smooth_test(start: Floats, width: Floats, weight: Floats, n_parameters: int) -> float:
    """Test that these intervals of each row's own cdf fill (0, 1) evenly, whatever the exposures.

    This is Neyman's test on cos(k pi u), with each row's mean over its interval in place of a draw.
    """
    from scipy.special import chdtrc

    # Order 1 is location, which the fit has matched. Many coefficients draw the rows towards the
    # middle, which order 2 is the first to mistake for a lack of fit, and then order 4.
    crowding = n_parameters**2 / weight.sum()
    if crowding > 10:
        return 1.0
    orders = np.arange(2 if crowding <= 1 else 3, 7)[:, None]
    scores = np.cos(np.pi * orders * (start + width / 2)) * np.sinc(orders * width / 2)
    total = scores @ weight
    # The ridge is one exact u's variance. It stands for rare counts that happened not to occur.
    spread = (scores * weight) @ scores.T + np.eye(total.size) / 2
    return float(chdtrc(total.size, total @ np.linalg.solve(spread, total)))


def zeros_test(seen: float, expected: float, total: float) -> float:
    """Test the number of zeros as a binomial, whose tails bound those of unequal chances."""
    from scipy.special import betainc

    share, others = expected / total, total - seen
    fewer = betainc(others, seen + 1, 1 - share) if others > 0 else 1
    more = betainc(seen, others + 1, share) if seen > 0 else 1
    return 2 * float(min(fewer, more, 0.5))
