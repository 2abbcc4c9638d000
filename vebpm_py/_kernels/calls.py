"""Calls whose target is chosen at run time, so that a job compiles only the parts that it uses."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _emit_call(context: Any, builder: Any, signature: Any, values: Any) -> None:
    kinds, convention = list(signature.args[1]), context.call_conv
    kind = convention.get_function_type(types.none, kinds)
    target, arguments = builder.inttoptr(values[0], kind.as_pointer()), values[1]
    status, _ = convention.call_function(
        builder, target, types.none, kinds, cgutils.unpack_tuple(builder, arguments)
    )
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)


def _emit_call_python(context: Any, builder: Any, signature: Any, values: Any) -> None:
    python = context.get_python_api(builder)
    lock = python.gil_ensure()
    result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), ())
    python.decref(result)
    python.gil_release(lock)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        context.call_conv.return_exc(builder)


# call(address, arguments): run the kernel at a `jit.address`. Nothing checks the arguments' types.
call = intrinsic(lambda context, at, arguments: (types.void(types.intp, arguments), _emit_call))
# call_python(id(function)): its exceptions pass through the kernel, where ctypes would drop them.
call_python = intrinsic(lambda context, at: (types.void(types.intp), _emit_call_python))
