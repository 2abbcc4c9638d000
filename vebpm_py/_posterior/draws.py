"""Driving the rejection kernels with NumPy's generators."""

from collections.abc import Sequence

import numpy as np

from vebpm_py._common.arrays import Floats, part
from vebpm_py._model.rowwise import RowFunction, apply


def until_accepted(
    propose: RowFunction, inputs: Sequence[Floats], size: int, rng: np.random.Generator
) -> Floats:
    """Return draws from ``propose(*inputs, uniform, uniform, out)``, which rejects by NaN."""
    draws, pending = np.full(size, np.nan), np.arange(size)
    # Three in four proposals are accepted, so what is left after this has NaN among its inputs.
    for _ in range(64):
        if not pending.size:
            break
        uniforms = rng.random((2, pending.size))
        (proposed,) = apply(propose, *(part(values, pending) for values in inputs), *uniforms)
        draws[pending] = proposed
        pending = pending[np.isnan(proposed)]
    return draws


def spawn(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    """Return a generator for each task, so that draws do not depend on the number of threads."""
    # Seeded from the stream itself, so that restoring a generator's state repeats the draws.
    return np.random.default_rng(rng.integers(2**63, size=4)).spawn(count)
