"""A weighted sample of rows that do not compress, in which no kind of row can go missing.

Every row is sorted into kinds: by the size of its count and exposure, by its weight, and by each
of its levels. The first rows of any kind are kept as they are, so only common rows are sampled.
"""

import numpy as np

from vebpm_py._kernels.compress import LARGE_COUNT
from vebpm_py._kernels.jit import OutVector, Vector, inlined, kernel
from vebpm_py._kernels.lanes import (
    WIDTH,
    Lanes,
    Mask,
    any_of,
    exponent,
    floor,
    gather,
    load,
    store,
    where,
)
from vebpm_py._kernels.spans import Columns, counted_from, rows_of

_KINDS, _LANE_NUMBERS = 4096, np.arange(float(WIDTH))
GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall evenly on rows of any period, such as Sundays.


@inlined
def _wrapped(value: Lanes, period: float) -> Lanes:
    return value - period * floor(value * (1 / period))


@inlined
def _rare(seen: OutVector, kind: Lanes, counted: Mask, few: int) -> Mask:
    """Return which rows are among the first of their kind, and tally them."""
    kind = where(counted, _wrapped(kind, _KINDS), _KINDS)
    rare = counted & (gather(seen, kind) < few)
    if any_of(rare):
        store(seen, _KINDS + 1, kind)
        for lane in range(WIDTH):
            seen[int(seen[_KINDS + 1 + lane])] += 1
    return rare


@kernel
def thin(
    columns: Columns, categories: int, strides: Vector, few: tuple[int, int], factor: OutVector
) -> None:
    """Fill what each row's weight is multiplied by: 0, 1 or its column's stride.

    So `few` rows of each size, and of each level, are kept as they are.
    """
    for column in range(strides.size):
        x, log_s, weight, design = rows_of(columns, column)
        out, stride = factor[columns[0][column] : columns[0][column + 1]], strides[column]
        seen = np.zeros((2 + categories, _KINDS + 1 + WIDTH))
        sizes, weights = seen[0], seen[1]
        for i in range(0, x.size, WIDTH):
            count, counted = load(x, i), counted_from(x, log_s, weight, i)
            size = 64.0 * exponent(count + 0.5) + _wrapped(floor(load(log_s, i)), 64)
            kept = _rare(sizes, size, counted, few[0])
            if weight.size > 1:
                size = exponent(abs(load(weight, i)))
                kept = kept | _rare(weights, size, counted, few[0])
            for k in range(categories):
                level = 2.0 * load(design[k], i) + where(count > 0.0, 1.0, 0.0)
                kept = kept | _rare(seen[2 + k], level, counted, few[1])
            if not len(design):
                kept = kept | ((count < LARGE_COUNT) & (count == floor(count)))
            chosen = _wrapped((load(_LANE_NUMBERS, 0) + i) * GOLDEN, 1) * stride < 1.0
            store(out, i, where(counted, where(kept, 1.0, where(chosen, stride, 0.0)), 0.0))
