"""Applying a row function to arrays that broadcast, in cache-sized pieces on all cores.

A row function takes float64 vectors and fills output vectors, as kernels do. An input of one
entry stands for every row.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from vebpm_py._common.arrays import Column, Derived, Floats, floats, part
from vebpm_py._common.workers import CHUNK, SERIAL, Workers, chunks

RowFunction: TypeAlias = Callable[..., object]

_PIECE, _COSTLY_PIECE = 1 << 15, 1 << 11


def shape_of(*arrays: Column) -> tuple[int, ...]:
    """Return the shape to which arrays broadcast."""
    shapes = {array.shape for array in arrays} - {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def rowwise(
    function: RowFunction,
    *inputs: Column,
    outputs: int = 1,
    workers: Workers = SERIAL,
    costly: bool = False,
) -> list[Floats]:
    """Return the function's outputs, in the shape to which the inputs broadcast."""
    shape = shape_of(*inputs)
    size = math.prod(shape)
    results = [np.empty(size) for _ in range(outputs)]
    flat = [_flatten(array, shape) for array in inputs]

    def run(task: slice) -> None:
        for start in range(task.start, task.stop, _PIECE):
            piece = slice(start, min(start + _PIECE, task.stop))
            function(*[part(array, piece) for array in flat], *[out[piece] for out in results])

    # Long tasks keep threads off each other's memory pages; short ones share out a small job.
    workers.map(
        run, chunks(size, _COSTLY_PIECE if costly else CHUNK if size > 16 * CHUNK else _PIECE)
    )
    return [out.reshape(shape) for out in results]


def apply(function: RowFunction, *inputs: Any, outputs: int = 1) -> list[Floats]:
    """Call a row function from inside another, on vectors and plain numbers."""
    vectors = [floats(values) for values in inputs]
    size = max(vector.size for vector in vectors) * all(vector.size for vector in vectors)
    results = [np.empty(size) for _ in range(outputs)]
    function(*vectors, *results)
    return results


def _flatten(array: Column, shape: tuple[int, ...]) -> Column:
    if isinstance(array, Derived):
        if array.shape == shape:
            return array
        array = array[:]
    if array.size == 1 or array.shape == shape:
        return array.reshape(-1)
    return np.broadcast_to(array, shape).reshape(-1)
