"""Encoders and decoders for each type of protobuf field."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_IDENTIFIER_BITS
from amserve.api.messages import Identifier
from amserve.arrays import Floats
from amserve.v1 import amserve_pb2 as pb

_INT64_RANGE = range(-(1 << 63), 1 << 63)
_NONE, _TEXT = pb.Tags.KIND_NONE, pb.Tags.KIND_TEXT
_NUMBER, _BIG_NUMBER = pb.Tags.KIND_NUMBER, pb.Tags.KIND_BIG_NUMBER
_OPTIONAL_INFO_FIELDS = ("value_dim", "capacity", "rolling_error")
_DTYPES = {
    FieldDescriptor.TYPE_FLOAT: np.float32,
    FieldDescriptor.TYPE_DOUBLE: np.float64,
    FieldDescriptor.TYPE_BOOL: np.bool_,
}


class FieldCodec(NamedTuple):
    """`encode(field, value)` writes into a protobuf field, and `decode(field)` reads it."""

    encode: Callable[[Any, Any], object] | None  # None: assign the value
    decode: Callable[[Any], Any] | None  # None: use the field's value unchanged


def _encode_packed(field: pb.Vectors, vectors: Floats) -> None:
    field.packed = vectors.tobytes()
    field.dim = vectors.shape[1]


def encode_float_list(field: pb.Vectors, vectors: Floats) -> None:
    """Write `vectors`, of shape (rows, dim), into `field` as a list of floats."""
    field.floats.extend(vectors.reshape(-1).tolist())
    field.dim = vectors.shape[1]


def _decode_vectors(field: pb.Vectors) -> Floats:
    packed, dim = field.packed, field.dim
    if not packed:
        numbers = np.array(field.floats, np.float32)
    elif len(packed) % 4 or field.floats:
        raise InvalidArgument("set either floats, or packed with whole float32 numbers")
    else:
        numbers = np.frombuffer(packed, np.float32)
    if not dim:
        return numbers.reshape(min(len(numbers), 1), len(numbers))
    if len(numbers) % dim:
        raise InvalidArgument(f"{len(numbers)} numbers are not whole vectors of dim={dim}")
    return numbers.reshape(-1, dim)


def _encode_identifier(field: pb.Tag, identifier: Identifier) -> None:
    if isinstance(identifier, str):
        field.text = identifier
    elif identifier in _INT64_RANGE:
        field.number = identifier
    else:
        field.big_number = str(identifier)


def _decode_identifier(field: pb.Tag) -> Identifier:
    kind = field.WhichOneof("value")
    if kind is None:
        raise InvalidArgument("a Tag must set text, number or big_number")
    value: Identifier = getattr(field, kind)
    return _parse_big_number(field.big_number) if kind == "big_number" else value


def _parse_big_number(text: str) -> int:
    if len(text) > MAX_IDENTIFIER_BITS or not text.removeprefix("-").isdecimal():
        raise InvalidArgument(f"{text[:40]!r} is not a decimal integer")
    return int(text)


def _encode_identifiers(field: pb.Tags, identifiers: list[Any]) -> None:
    types = set(map(type, identifiers))
    if types <= {str}:
        field.texts.extend(identifiers)
    elif types == {int} and min(identifiers) in _INT64_RANGE and max(identifiers) in _INT64_RANGE:
        field.numbers.extend(identifiers)
    else:
        kinds, texts, numbers = [], [], []
        for identifier in identifiers:
            if identifier is None:
                kinds.append(_NONE)
            elif isinstance(identifier, int) and identifier in _INT64_RANGE:
                kinds.append(_NUMBER)
                numbers.append(identifier)
            else:
                kinds.append(_TEXT if isinstance(identifier, str) else _BIG_NUMBER)
                texts.append(str(identifier))
        field.kinds.extend(kinds)
        field.texts.extend(texts)
        field.numbers.extend(numbers)


def _decode_identifiers(field: pb.Tags) -> list[Any]:
    texts, numbers, kinds = field.texts[:], field.numbers[:], field.kinds[:]
    if not kinds and not (texts and numbers):
        return texts or numbers
    counts = [kinds.count(kind) for kind in (_NONE, _TEXT, _BIG_NUMBER, _NUMBER)]
    if (sum(counts), counts[1] + counts[2], counts[3]) != (len(kinds), len(texts), len(numbers)):
        raise InvalidArgument("kinds must have one matching entry per item of texts and numbers")
    text_iterator = iter(texts)
    sources: dict[int, Iterator[Any]] = {
        _NONE: iter([None] * counts[0]),
        _TEXT: text_iterator,
        _NUMBER: iter(numbers),
        _BIG_NUMBER: map(_parse_big_number, text_iterator),
    }
    return [next(sources[kind]) for kind in kinds]


def _encode_payloads(field: pb.Payloads, payloads: list[Any]) -> None:
    if None in payloads:
        field.absent.extend([row for row, payload in enumerate(payloads) if payload is None])
        payloads = [payload or b"" for payload in payloads]
    field.items.extend(payloads)


def _decode_payloads(field: pb.Payloads) -> list[Any]:
    payloads: list[Any] = field.items[:]
    for row in field.absent[:]:
        if row >= len(payloads):
            raise InvalidArgument(f"absent has index {row}, but there are {len(payloads)} items")
        payloads[row] = None
    return payloads


def _restore_integers(value: Any) -> Any:
    """Convert integral floats to `int`, recursively. Protobuf sends every option as a double."""
    if isinstance(value, Mapping):
        return {name: _restore_integers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _decode_struct(field: Any) -> Any:
    try:
        return _restore_integers(json_format.MessageToDict(field))
    except ValueError, json_format.Error:
        raise InvalidArgument("numbers must be finite") from None


def _decode_info(field: pb.ChannelInfo) -> dict[str, Any]:
    info = {name: getattr(field, name) for name in field.DESCRIPTOR.fields_by_name}
    info |= {name: None for name in _OPTIONAL_INFO_FIELDS if not field.HasField(name)}
    return info | {name: _decode_struct(info[name]) for name in ("options", "details")}


def _encode_dict(field: Any, value: dict[str, Any]) -> None:
    json_format.ParseDict(value, field)


_CODECS_BY_MESSAGE_NAME = {
    "Vectors": FieldCodec(_encode_packed, _decode_vectors),
    "Tag": FieldCodec(_encode_identifier, _decode_identifier),
    "Tags": FieldCodec(_encode_identifiers, _decode_identifiers),
    "Payloads": FieldCodec(_encode_payloads, _decode_payloads),
    "Struct": FieldCodec(_encode_dict, _decode_struct),
    "ChannelInfo": FieldCodec(_encode_dict, _decode_info),
    "AliasesEntry": FieldCodec(lambda field, value: field.update(value), dict),
    "OptionsEntry": FieldCodec(lambda field, value: field.update(value), _restore_integers),
}


# An empty string stands for a row without metadata.
_METADATA_CODEC = FieldCodec(
    lambda field, texts: field.extend([text or "" for text in texts]),
    lambda field: [text or None for text in field[:]],
)


def get_field_codec(descriptor: Any, default: object) -> FieldCodec:
    """Return the codec for the field `descriptor`, whose value in an empty message is `default`."""
    if descriptor.message_type:
        return _CODECS_BY_MESSAGE_NAME[descriptor.message_type.name]
    if descriptor.name == "metadata":
        return _METADATA_CODEC
    if isinstance(default, str | bytes | int | float):
        return FieldCodec(None, None)
    if (dtype := _DTYPES.get(descriptor.type)) is None:
        return FieldCodec(lambda field, value: field.extend(value), list)
    return FieldCodec(
        lambda field, value: field.extend(value.tolist()),
        # Slicing is faster for short fields, and protobuf's array conversion for long ones.
        lambda field: np.array(field[:] if len(field) < 64 else field, dtype),
    )
