"""Protobuf's JSON mapping, with fast arrays of numbers and with shorthands in requests.

A request may give `Vectors` as `[1, 2]` or `[[1, 2], [3, 4]]`, `Tags` as `["a", 1, null]`, a `Tag`
as `"a"` or `1`, `Payloads` as `["BASE64", null]`, and `where` and `metadata` as objects rather than
as their text. Arrays of numbers are converted in slices, so a thread that converts a large one
releases the GIL often.
"""

from functools import cache
from typing import Any

import msgspec
import numpy as np
import orjson
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM
from amserve.transport.fields import get_field_codec

_FLOAT_DTYPES = {FieldDescriptor.TYPE_FLOAT: np.float32, FieldDescriptor.TYPE_DOUBLE: np.float64}
_SLICE_BYTES, _SLICE_ITEMS = 64 << 10, 8192
# Any other array is decoded at once, into Python objects. `key_names` may be this long.
MAX_ITEMS = MAX_DIM + 1024
# Not strict, because the mapping allows numbers in strings, such as "NaN".
_FLOATS_DECODER = msgspec.json.Decoder(list[float], strict=False)
_ITEMS_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
_SHORTHAND_TYPES: dict[str, Any] = {
    "Tag": str | int,
    "Tags": list[str | int | None],
    "Payloads": list[bytes | None],
}


def parse_json(proto_type: Any, data: bytes) -> Any:
    """Parse `data` as the protobuf class `proto_type`, or raise InvalidArgument."""
    proto = proto_type()
    try:
        _read_message(proto, data or b"{}")
    except InvalidArgument:
        raise
    except (ValueError, RecursionError) as error:
        name = proto_type.DESCRIPTOR.name
        raise InvalidArgument(f"the body is not a JSON {name}: {error}") from None
    return proto


def encode_json(proto: Any) -> bytes:
    """Return `proto` as a line of JSON, with its top-level zero values. This consumes `proto`."""
    return orjson.dumps(_convert_message(proto, True), option=orjson.OPT_APPEND_NEWLINE)


@cache
def _get_decoder(descriptor: Any) -> tuple[msgspec.json.Decoder[Any], list[Any]]:
    """Return a decoder that splits an object into raw values, and the field of each value."""
    fields = {name: field for field in descriptor.fields for name in (field.name, field.json_name)}
    struct_fields = [(name, msgspec.Raw, msgspec.Raw()) for name in fields]
    struct = msgspec.defstruct(descriptor.name, struct_fields, forbid_unknown_fields=True)
    return msgspec.json.Decoder(struct), list(fields.values())


def _read_message(proto: Any, data: bytes) -> None:
    decoder, fields = _get_decoder(proto.DESCRIPTOR)
    proto.SetInParent()
    seen_fields = set()
    for field, raw in zip(fields, msgspec.structs.astuple(decoder.decode(data)), strict=True):
        if not len(raw) or (value := bytes(raw)) == b"null":
            continue
        try:
            if (key := field.containing_oneof or field) in seen_fields:
                raise ValueError(f"{key.name} is set twice")
            seen_fields.add(key)
            _read_field(proto, field, value)
        except (ValueError, TypeError, OverflowError, json_format.Error) as error:
            message, limit = f"{field.name}: {error}", getattr(error, "limit", None)
            raise InvalidArgument(message, argument=field.name, limit=limit) from None


def _read_field(proto: Any, field: Any, value: bytes) -> None:
    target, type_name = getattr(proto, field.name), field.message_type and field.message_type.name
    if field.is_repeated and field.type in _FLOAT_DTYPES:
        _read_floats(target, value)
    elif field.name == "where" and value.startswith(b"{"):
        proto.where = value.decode()
    elif field.name == "metadata":
        _check_item_count(value, b",")
        target.extend(_read_object_text(bytes(item)) for item in _ITEMS_DECODER.decode(value))
    elif not _is_plain_message(field):
        _check_item_count(value, b",")
        json_format.ParseDict({field.name: msgspec.json.decode(value)}, proto)
    elif field.is_repeated:
        _check_item_count(value, b"{")
        for item in _ITEMS_DECODER.decode(value):
            _read_message(target.add(), bytes(item))
    elif type_name == "Vectors" and value.startswith(b"["):
        _read_vectors(target, value)
    elif type_name in _SHORTHAND_TYPES and not value.startswith(b"{"):
        _check_item_count(value, b",")
        encode = get_field_codec(field, target).encode
        assert encode
        target.SetInParent()
        encode(target, msgspec.json.decode(value, type=_SHORTHAND_TYPES[type_name]))
    else:
        _read_message(target, value)


def _read_object_text(value: bytes) -> str:
    """Return the JSON object `value` as text, which it may already be. Null gives ""."""
    if value.startswith(b"{"):
        return value.decode()
    return msgspec.json.decode(value, type=str | None) or ""


def _read_floats(target: Any, array: bytes) -> None:
    """Append the numbers of the syntactically valid JSON value `array` to a repeated field."""
    if not array.startswith(b"["):
        raise ValueError("expected an array of numbers")
    start = 1
    while start < len(array):
        end = array.find(b",", start + _SLICE_BYTES) % len(array)  # else the closing bracket
        target.extend(_FLOATS_DECODER.decode(b"[%b]" % array[start:end]))
        start = end + 1


def _read_vectors(vectors: Any, array: bytes) -> None:
    vectors.SetInParent()
    if array.find(b"[", 1) < 0:
        _read_floats(vectors.floats, array)
        return
    _check_item_count(array, b"[")
    if not array[1:_SLICE_BYTES].lstrip().startswith(b"["):
        raise ValueError("expected an array of numbers, or an array of such arrays")
    for index, row in enumerate(_ITEMS_DECODER.decode(array)):
        _read_floats(vectors.floats, bytes(row))
        vectors.dim = vectors.dim or len(vectors.floats)
        if not vectors.dim or len(vectors.floats) != (index + 1) * vectors.dim:
            raise ValueError("the rows must have the same, non-zero length")


def _check_item_count(value: bytes, separator: bytes) -> None:
    if len(value) > MAX_ITEMS and not value.startswith(b'"') and value.count(separator) > MAX_ITEMS:
        message = f"a JSON value has over {MAX_ITEMS:,} items; use binary protobuf or Data/Stream"
        raise InvalidArgument(message, limit=MAX_ITEMS)


def _is_plain_message(field: Any) -> bool:
    """Return whether `field` holds messages of amserve's proto, and is not a map."""
    message_type = field.message_type
    return bool(
        message_type and message_type.file is field.file and not message_type.containing_type
    )


def _convert_message(proto: Any, has_zero_values: bool = False) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for field, value in proto.ListFields():
        if field.is_repeated and field.type in _FLOAT_DTYPES:
            converted[field.json_name] = _convert_floats(np.array(value, _FLOAT_DTYPES[field.type]))
        elif not _is_plain_message(field):
            continue
        elif field.is_repeated:
            converted[field.json_name] = [_convert_message(item) for item in value]
        else:
            converted[field.json_name] = _convert_message(value, field.name == "info")
        proto.ClearField(field.name)
    others = json_format.MessageToDict(proto, always_print_fields_with_no_presence=has_zero_values)
    return converted | {name: value for name, value in others.items() if name not in converted}


def _convert_floats(numbers: np.typing.NDArray[Any]) -> orjson.Fragment:
    """Return `numbers` as a JSON array, each in the fewest digits that identify it."""
    texts = []
    for start in range(0, len(numbers), _SLICE_ITEMS):
        block = numbers[start : start + _SLICE_ITEMS]
        text = orjson.dumps(block, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        if b"null" in text:
            names = tuple(
                b'"NaN"' if np.isnan(number) else b'"Infinity"' if number > 0 else b'"-Infinity"'
                for number in block[~np.isfinite(block)]
            )
            text = text.replace(b"null", b"%b") % names
        texts.append(text)
    return orjson.Fragment(b"".join([b"[", b",".join(texts), b"]"]))
