"""What both ends of the HTTP transport share: paths, media types, limits, framing and errors.

The protocol is Connect over HTTP/1.1, as specified at https://connectrpc.com/docs/protocol.
"""

import base64
import re
import struct
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo

from amserve.api.errors import AmserveError
from amserve.transport.error_codec import ERROR_DOMAIN, decode_error, encode_error
from amserve.v1 import amserve_pb2 as pb

# Descriptors and URL paths by verb, which is the name of the method in snake case.
METHODS = {
    re.sub(r"\B(?=[A-Z])", "_", method.name).lower(): method
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
PATHS = {
    verb: f"/{method.containing_service.full_name}/{method.name}"
    for verb, method in METHODS.items()
}

UNARY_PROTO, UNARY_JSON = "application/proto", "application/json"
STREAM_PROTO, STREAM_JSON = "application/connect+proto", "application/connect+json"

# Each message of a stream follows its flags and its length.
FRAME_PREFIX = struct.Struct(">BI")
COMPRESSED_FLAG, END_STREAM_FLAG = 1, 2

MAX_TIMEOUT_MS = 10**10 - 1
MAX_UNARY_RESPONSE_BYTES = 256 << 20
# Above the 60 s of common load balancers, so that they close an idle connection first.
IDLE_TIMEOUT_SECONDS = 75.0


def encode_error_object(error: AmserveError) -> dict[str, Any]:
    """Return `error` as a Connect error object, with its structured fields in an ErrorInfo."""
    proto = encode_error(error)
    value = proto.details[0].value
    detail = {
        "type": ErrorInfo.DESCRIPTOR.full_name,
        "value": base64.b64encode(value).rstrip(b"=").decode(),
        "debug": json_format.MessageToDict(ErrorInfo.FromString(value)),
    }
    return {"code": error.status.lower(), "message": proto.message, "details": [detail]}


def decode_error_object(error_object: Any) -> AmserveError | None:
    """Return the error in a parsed Connect error object, or None if amserve did not send it."""
    try:
        for detail in error_object["details"]:
            if detail["type"] == ErrorInfo.DESCRIPTOR.full_name:
                value = base64.b64decode(detail["value"] + "==")
                if (info := ErrorInfo.FromString(value)).domain == ERROR_DOMAIN:
                    proto = pb.Error(message=error_object.get("message"), reason=info.reason)
                    proto.details.add(value=value)
                    return decode_error(proto)
    except LookupError, TypeError, ValueError, DecodeError:
        pass
    return None
