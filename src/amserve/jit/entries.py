"""Bindings of the kernels' C entry points, for Numba-compiled code and for Python.

Array types are validated here; lengths, strides and values are validated by the entry point. Entry
points are linked by symbol name, so a function in Numba's cache resolves them in a new process.
Such caches import this module by its path, which must therefore not change.
"""
# mypy: disable-error-code="no-untyped-call"

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.binding import add_symbol
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_MAGNITUDE
from amserve.kernels import total, transform

_ADDRESSES = transform.ENTRY_POINTS | total.ENTRY_POINTS
_VECTOR_CTYPES = ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_ssize_t  # data, length, stride
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, *_VECTOR_CTYPES, *_VECTOR_CTYPES)
_TYPE_MESSAGE = "{} must be a one-dimensional, aligned array of float32, got {}"


class EntryPoint:
    """A C function that takes a kernel object and two float32 vectors.

    Args:
        name: Name under which the kernel exports the function.
        **lengths: For each vector parameter, in order, its required length as error text.

    Attributes:
        intrinsic: The Numba intrinsic that calls the function from compiled code.
    """

    def __init__(self, name: str, **lengths: str) -> None:
        self._symbol, self._parameters = f"amserve_{name}", list(lengths)
        self._function = _PROTOTYPE(_ADDRESSES[name])
        add_symbol(self._symbol, _ADDRESSES[name])
        # Indexed by `Status` - 1; see kernels/jit_status.pxd.
        self._errors: list[tuple[type[Exception], str]] = [
            *((InvalidArgument, f"the length of {k} must be {v}") for k, v in lengths.items()),
            (InvalidArgument, f"{' and '.join(lengths)} must be contiguous, not strided views"),
            (MemoryError, "cannot allocate a scratch buffer"),
            (InvalidArgument, "out partly overlaps x; pass x or a separate array"),
            (InvalidArgument, f"a vector contains NaN or a magnitude above {MAX_MAGNITUDE:g}"),
            (InvalidArgument, "the magnitude of value exceeds 1e15 times that of key"),
            (InvalidArgument, "step='fixed' diverges; lower rate, or use step='normalised'"),
        ]

        def infer_signature(context: Any, owner: Any, first: Any, second: Any) -> Any:
            for name, vector in zip(self._parameters, (first, second), strict=True):
                is_float32 = isinstance(vector, types.Array) and vector.dtype == types.float32
                if not (is_float32 and vector.ndim == 1 and vector.aligned):
                    raise TypingError(_TYPE_MESSAGE.format(name, vector))
                if name == "out" and not vector.mutable:
                    raise TypingError("out is read-only")
            return types.void(owner, first, second), self._emit_call

        self.intrinsic: Any = intrinsic(infer_signature)

    def __call__(self, owner: object, first: object, second: object) -> None:
        """Call the function from Python. `owner` is the kernel object, or None."""
        arguments: list[int] = []
        for name, vector in zip(self._parameters, (first, second), strict=True):
            if not isinstance(vector, np.ndarray):
                raise InvalidArgument(_TYPE_MESSAGE.format(name, type(vector)), argument=name)
            if not (vector.dtype == np.float32 and vector.ndim == 1 and vector.flags.aligned):
                actual = f"{vector.dtype} of shape {vector.shape}"
                raise InvalidArgument(_TYPE_MESSAGE.format(name, actual), argument=name)
            if name == "out" and not vector.flags.writeable:
                raise InvalidArgument("out is read-only", argument=name)
            arguments += vector.ctypes.data, len(vector), vector.strides[0]
        if status := self._function(owner, *arguments):
            error_class, message = self._errors[status - 1]
            raise error_class(message)

    def _emit_call(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        """Generate LLVM IR that calls the function and raises on a non-zero status."""
        context.compile_internal(builder, _force_import, types.void(), [])
        arguments = [cgutils.get_null_value(cgutils.voidptr_t)]
        if signature.args[0] != types.none:
            owner = cgutils.create_struct_proxy(signature.args[0])(context, builder, values[0])
            arguments = [owner.address]
        for array_type, value in zip(signature.args[1:], values[1:], strict=True):
            vector = context.make_array(array_type)(context, builder, value)
            arguments += vector.data, vector.nitems, builder.extract_value(vector.strides, 0)
        prototype = ir.FunctionType(cgutils.int32_t, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, prototype, self._symbol)
        status = builder.call(function, arguments)
        # Raised in IR, because a `raise` statement in a Python wrapper would serialise a prange.
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
            for code, (error_class, message) in enumerate(self._errors, 1):
                with builder.if_then(builder.icmp_signed("==", status, status.type(code))):
                    context.call_conv.return_user_exc(builder, error_class, (message,))
        return context.get_dummy_value()


def _force_import() -> None:
    """Make Numba import this module whenever it loads a caller from its cache.

    This empty function is linked into every caller. `amserve.jit` is imported lazily, so without it
    the symbols could still be unregistered.
    """
