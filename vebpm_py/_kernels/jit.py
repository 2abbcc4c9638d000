"""The decorators that every compiled function goes through."""

import hashlib
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numba.extending import overload, register_jitable
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])

_Floats: TypeAlias = NDArray[np.float64]
# A read-only array type accepts writable arrays too, so one signature serves both.
Vector: TypeAlias = Annotated[_Floats, types.Array(types.float64, 1, "C", readonly=True)]
Matrix: TypeAlias = Annotated[_Floats, types.Array(types.float64, 2, "C", readonly=True)]
Cube: TypeAlias = Annotated[_Floats, types.Array(types.float64, 3, "C", readonly=True)]
Indices: TypeAlias = Annotated[NDArray[np.int64], types.Array(types.int64, 1, "C", readonly=True)]
Flags: TypeAlias = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C", readonly=True)]
OutVector: TypeAlias = Annotated[_Floats, types.float64[::1]]
OutMatrix: TypeAlias = Annotated[_Floats, types.float64[:, ::1]]
OutCube: TypeAlias = Annotated[_Floats, types.float64[:, :, ::1]]
OutIndices: TypeAlias = Annotated[NDArray[np.int64], types.int64[::1]]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def helper(function: F) -> F:
    """Compile a function wherever a kernel calls it. Python can call it too, if it has no lanes."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def inlined(function: F) -> F:
    """Compile a short helper into each of its callers."""
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


def merged(function: F) -> F:
    """Merge a helper into its one caller, since each level of calls compiles all below it again."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def interpreted(function: F) -> F:
    """Return the Python source of a merged helper."""
    return cast(F, function.py_func)  # type: ignore[attr-defined]


def compiled_as(python: Callable[..., Any], implementation: Callable[..., Any]) -> None:
    """Have kernels run `implementation` where they call `python`."""
    overload(python, jit_options=_OPTIONS, strict=False)(lambda *_: implementation)


def kernel(function: F) -> F:
    """Compile an entry point at its first call, for the one signature its annotations give.

    Two processes that compile different signatures at once can corrupt numba's disk cache.
    """
    compiled = cache(lambda: _compile(function))

    @wraps(function)
    def call(*args: Any) -> Any:
        return compiled()(*args)

    return cast(F, call)


def warm_up() -> None:
    """Load numba's registries, which the first call of a kernel would otherwise wait for."""
    cpu_target.target_context.refresh()


def _compile(function: Callable[..., Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    signature = tuple(map(_numba_type, hints.values()))
    # numba's cache notices changes in the kernel's own file only, so its name carries the rest.
    stamped = FunctionType(function.__code__, function.__globals__)
    stamped.__qualname__ = f"{function.__name__}_{_source_digest()}"
    try:
        return numba.njit(signature, nogil=True, cache=True, **_OPTIONS)(stamped)
    except (RuntimeError, OSError):  # No cache folder is writable.
        return numba.njit(signature, nogil=True, **_OPTIONS)(stamped)


def _numba_type(hint: Any) -> Any:
    if get_origin(hint) is tuple:
        return types.Tuple([_numba_type(member) for member in get_args(hint)])
    return _SCALARS.get(hint) or hint.__metadata__[0]


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
