"""Limits of the HTTP listener, in bytes and seconds."""

MAX_HEAD_BYTES = 16 << 10
# A body up to this size takes no request slot while it arrives, and is decoded on the event loop.
SMALL_BODY_BYTES = 32 << 10
# Binary protobuf up to this size is also converted there, which costs less than a thread switch.
INLINE_PROTO_BYTES = 2 << 20
# Reading from a socket pauses while this much input is unprocessed.
READ_BUFFER_BYTES = 256 << 10
# The partly received messages of all streams together.
STREAM_BUFFER_BYTES = 256 << 20

# For a TLS handshake, a request head, a pause in a body, and the peer's close after an error.
READ_TIMEOUT_SECONDS = 10.0
MIN_BODY_BYTES_PER_SECOND = 16 << 10
WRITE_TIMEOUT_SECONDS = 30.0
TIMEOUT_CHECK_SECONDS = 0.5
