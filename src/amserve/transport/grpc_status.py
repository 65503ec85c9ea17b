"""Conversion between `AmserveError` and the status of a gRPC call."""

from typing import Any

import grpc

from amserve.api.errors import AmserveError, Unauthenticated, Unavailable
from amserve.transport.error_codec import decode_error, encode_error
from amserve.transport.retry import ConnectionLost
from amserve.v1 import amserve_pb2 as pb

_DETAILS_KEY = "grpc-status-details-bin"


def set_error_status(context: Any, error: AmserveError) -> None:
    """Set `error` as the status of the server-side call `context`."""
    # `context.abort` would keep the call and its message in a reference cycle.
    proto = encode_error(error)
    context.set_code(grpc.StatusCode[error.status])
    context.set_details(proto.message)
    context.set_trailing_metadata(((_DETAILS_KEY, proto.SerializeToString()),))


def from_rpc_error(rpc_error: Any) -> AmserveError | None:
    """Return the error that the server sent with `rpc_error`, or None for a transport failure."""
    for key, value in rpc_error.trailing_metadata() or ():
        # A proxy may attach its own details, which have no reason.
        if key == _DETAILS_KEY and (proto := pb.Error.FromString(value)).reason:
            return decode_error(proto)
    return None


def classify_rpc_error(rpc_error: Any, address: str, is_multiplexed: bool = True) -> AmserveError:
    """Return the error for the requests on a terminated RPC. ConnectionLost means retry.

    Args:
        rpc_error: The `grpc.RpcError`, or None if the RPC ended with the status OK.
        address: The server's HOST:PORT, for error messages.
        is_multiplexed: Whether the RPC was `Stream`. It ends with Unavailable only when the server
            shuts down, so a retry may reach the restarted server.
    """
    if rpc_error is None:
        return ConnectionLost(f"{address} closed the stream")
    if error := from_rpc_error(rpc_error):
        is_shutdown = is_multiplexed and type(error) is Unavailable
        return ConnectionLost(*error.args) if is_shutdown else error
    if rpc_error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return Unavailable(f"{address} is not an amserve server")
    if rpc_error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return Unauthenticated(f"{address}: {rpc_error.details()}")
    # gRPC has no status code for this failure, only the text.
    if "http1.x server" in (rpc_error.details() or ""):
        return Unavailable(
            f"{address} is an HTTP/1.1 port, not a gRPC one; connect to http://{address}"
        )
    return ConnectionLost(f"cannot reach {address}: {rpc_error.details()}")
