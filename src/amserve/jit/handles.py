"""Numba types for the kernel objects.

The native representation is a counted reference to the Python object, which is passed to the entry
points, plus two dimensions. Compiled code embeds no addresses, so Numba can cache it. Cache indexes
pickle these types, so their names must not change.
"""
# mypy: disable-error-code="no-untyped-call"

from typing import Any

from numba import extending, types
from numba.core import cgutils
from numba.core.imputils import lower_constant

from amserve.api.errors import InvalidArgument


class Handle(types.Type):
    dim_names: tuple[str, str]  # integer attributes that compiled code can read


class ProjectionHandle(Handle):
    dim_names = ("in_dim", "out_dim")


class MemoryHandle(Handle):
    dim_names = ("key_dim", "value_dim")


PROJECTION_TYPE = ProjectionHandle("amserve.jit.Projection")
MEMORY_TYPE = MemoryHandle("amserve.jit.Memory")


class _HandleModel(extending.models.StructModel):
    def __init__(self, manager: Any, handle: Handle) -> None:
        owner = ("owner", types.MemInfoPointer(types.voidptr))
        dims = [(name, types.intp) for name in handle.dim_names]
        super().__init__(manager, handle, [owner, ("address", types.voidptr), *dims])


def _unbox_handle(handle: Handle, instance: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(handle)(c.context, c.builder)
    native.address = c.builder.bitcast(instance, cgutils.voidptr_t)
    native.owner = c.pyapi.nrt_meminfo_new_from_pyobject(native.address, instance)
    for name in handle.dim_names:
        dim = c.pyapi.object_getattr_string(instance, name)
        setattr(native, name, c.unbox(types.intp, dim).value)
        c.pyapi.decref(dim)
    return extending.NativeValue(native._getvalue())


def _box_handle(handle: Handle, value: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(handle)(c.context, c.builder, value)
    instance = c.builder.bitcast(native.address, c.pyapi.pyobj)
    c.pyapi.incref(instance)
    c.context.nrt.decref(c.builder, handle, value)
    return instance


def _reject_constant(context: Any, builder: Any, handle: Handle, instance: object) -> None:
    raise InvalidArgument(f"pass the {handle} as an argument; it cannot be a compile-time constant")


for _handle_type in ProjectionHandle, MemoryHandle:
    extending.register_model(_handle_type)(_HandleModel)
    extending.unbox(_handle_type)(_unbox_handle)
    extending.box(_handle_type)(_box_handle)
    lower_constant(_handle_type)(_reject_constant)
    for _name in _handle_type.dim_names:
        extending.make_attribute_wrapper(_handle_type, _name, _name)
