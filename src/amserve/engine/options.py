"""Resolution and validation of a memory's options."""

import re
from collections.abc import Mapping
from functools import cache, reduce
from typing import Any

import msgspec
from msgspec import inspect

from amserve.api.errors import InvalidArgument
from amserve.engine.column_names import are_valid_names
from amserve.memories import KINDS, get_memory_type
from amserve.memories.base import Options

_get_schema = cache(inspect.type_info)


def resolve_options(
    kind: str | None, preset: str | None, overrides: Mapping[str, Any]
) -> tuple[str, Options]:
    """Return the kind and the validated options of a new memory.

    Args:
        kind: The kind's name. Optional with a preset.
        preset: The name of a preset, or None.
        overrides: Options as JSON-compatible values. They take precedence over the preset's.

    Raises:
        InvalidArgument: The kind, the preset or an option is invalid.
    """
    if preset is not None:
        preset_kind = _find_preset_kind(preset)
        if kind not in (None, preset_kind):
            raise InvalidArgument(
                f"preset {preset} has kind {preset_kind!r}, not {kind!r}", argument="preset"
            )
        kind, overrides = preset_kind, {**get_memory_type(preset_kind).presets[preset], **overrides}
    if kind is None:
        raise InvalidArgument(f"name a kind ({', '.join(KINDS)}) or a preset", argument="kind")
    memory_type = get_memory_type(kind)
    if isinstance(key_names := overrides.get("key_names"), list | tuple):
        overrides = {"key_dim": len(key_names), **overrides}
    options = parse_options(overrides, memory_type.options_type, f"the kind {kind}")
    default_value_dim = options.key_dim if memory_type.store_target == "values" else None
    for prefix, names, dim in (
        ("key", options.key_names, options.key_dim),
        ("value", options.value_names, options.value_dim or default_value_dim),
    ):
        if names is not None and not (len(names) == dim and are_valid_names(names)):
            raise InvalidArgument(
                f"{prefix}_names must be {prefix}_dim ({dim}) different names",
                argument=f"{prefix}_names",
            )
    return kind, options


def parse_options[S: msgspec.Struct](values: Mapping[str, Any], struct: type[S], owner: str) -> S:
    """Convert `values` to `struct`, which forbids unknown fields. Errors name its `owner`."""
    try:
        return msgspec.convert(values, struct)
    except msgspec.ValidationError:  # rare, so a recall with options pays for nothing below
        field_names = struct.__struct_fields__
    for name in values:
        if name not in field_names:
            hint = f"; its options are {', '.join(field_names)}" if field_names else ""
            raise InvalidArgument(f"{owner} has no option {name!r}{hint}", argument=name)
    try:
        return msgspec.convert(_cast_to_schema(dict(values), _get_schema(struct)), struct)
    except msgspec.ValidationError as error:
        cause = re.sub(r"(.*) - at `\$\.(.*)`", r"\2: \1", str(error)).replace("`", "")
        # The option is named by an error from `__post_init__`, or else by msgspec's path.
        path = re.search(r" - at `\$\.(\w+)", str(error))
        raise InvalidArgument(
            f"invalid option for {owner}: {cause}",
            argument=getattr(error.__cause__, "argument", None) or (path[1] if path else None),
            limit=getattr(error.__cause__, "limit", None),
        ) from None


def _find_preset_kind(preset: str) -> str:
    for kind in KINDS:
        if preset in get_memory_type(kind).presets:
            return kind
    presets = ", ".join(name for kind in KINDS for name in get_memory_type(kind).presets)
    raise InvalidArgument(
        f"unknown preset {preset!r}; the presets are {presets}", argument="preset"
    )


def _cast_to_schema(value: Any, schema: inspect.Type) -> Any:
    """Cast a whole float to int where `schema` declares an integer, and change nothing else.

    `key_dim=8.0` is valid because a server cannot tell it from 8. msgspec's lax mode would also
    accept it, but would parse strings too.
    """
    match schema:
        case inspect.StructType() if isinstance(value, dict):
            for field in schema.fields:
                if field.name in value:
                    value = value | {field.name: _cast_to_schema(value[field.name], field.type)}
        case inspect.IntType() | inspect.LiteralType() if isinstance(value, float):
            return int(value) if value.is_integer() else value
        case inspect.UnionType():
            return reduce(_cast_to_schema, schema.types, value)
        case inspect.VarTupleType() if isinstance(value, list):
            return [_cast_to_schema(item, schema.item_type) for item in value]
    return value
