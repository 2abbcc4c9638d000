"""Whether the checker's alarms and the intervals occur as often as they should."""

import numpy as np

import vebpm_py as vb
from validation.markdown import print_table
from validation.simulate import counts


def false_alarms(seeds: int = 500) -> None:
    """How often `check` says that the trick and quadrature disagree, on right inputs."""
    rows = []
    for mean, var in ((0, 1), (-3, 2), (-8, 30), (6, 0.05)):
        fits = (vb.fit_variational(*counts(1000, mean, var, seed=seed)) for seed in range(seeds))
        alarms = sum(not vb.check(fit, rng=seed).trick_agrees for seed, fit in enumerate(fits))
        rows.append([f"N({mean}, {var})", f"{alarms} of {seeds}"])
    print_table(["Prior, n = 1,000", "False alarms"], rows)


def coverage(seeds: int = 2000) -> None:
    """How often 95% profile intervals hold the truth."""
    rows = []
    for n, mean, var in ((200, 0, 1), (5000, 0, 1), (200, -2, 3), (5000, -2, 3)):
        found = [
            vb.fit_exact(*counts(n, mean, var, seed=seed)).confidence_interval()
            for seed in range(seeds)
        ]
        covered = np.mean(
            [(f.mean[0] < mean < f.mean[1], f.var[0] < var < f.var[1]) for f in found], axis=0
        )
        rows.append([f"N({mean}, {var})", f"{n:,}", *(f"{share:.1%}" for share in covered)])
    print_table(["Prior", "n", "Covers the mean", "Covers var"], rows)
