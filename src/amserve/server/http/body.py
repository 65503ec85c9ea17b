"""Decoders of the two framings of a request body: Content-Length and chunked (RFC 9112)."""

import re

from amserve.api.errors import InvalidArgument
from amserve.server.http import limits

_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:;[\t\x20-\x7e]*)?")
_TRAILER_LINE = re.compile(rb"[\w!#$%&'*+.^`|~-]+:[\t\x20-\x7e\x80-\xff]*")


class LengthDecoder:
    """Takes a body of `byte_count` bytes from the front of a buffer."""

    def __init__(self, byte_count: int) -> None:
        self._remaining_bytes = byte_count

    @property
    def is_done(self) -> bool:
        """Whether the whole body has been taken."""
        return not self._remaining_bytes

    def take_data(self, buffer: bytearray) -> bytes:
        """Remove and return the next bytes of the body. Empty if it is done or needs more input."""
        with memoryview(buffer) as view:
            data = bytes(view[: min(self._remaining_bytes, len(view))])
        del buffer[: len(data)]
        self._remaining_bytes -= len(data)
        return data


class ChunkedDecoder:
    """Takes a chunked body from the front of a buffer, and discards extensions and trailers.

    httptools cannot stop at the end of a message, so it would also parse every pipelined request.

    Attributes:
        is_done: Whether the whole body has been taken.
    """

    def __init__(self) -> None:
        self.is_done = False
        self._chunk: LengthDecoder | None = None
        self._trailer_bytes: int | None = None  # None before the last chunk

    def take_data(self, buffer: bytearray) -> bytes:
        """Remove and return bytes of one chunk. Empty if the body is done or needs more input.

        Raises:
            InvalidArgument: The framing is malformed.
        """
        while not self.is_done:
            if self._chunk and not self._chunk.is_done:
                return self._chunk.take_data(buffer)
            max_bytes = limits.MAX_HEAD_BYTES - (self._trailer_bytes or 0)
            if (end := buffer.find(b"\r\n", 0, max_bytes)) < 0:
                if len(buffer) >= max_bytes:
                    message = f"a chunk header or trailer exceeds {limits.MAX_HEAD_BYTES:,} bytes"
                    raise InvalidArgument(message, limit=limits.MAX_HEAD_BYTES)
                break
            self._read_line(bytes(buffer[:end]))
            del buffer[: end + 2]
        return b""

    def _read_line(self, line: bytes) -> None:
        if self._chunk:
            if line:
                raise InvalidArgument("a chunk of the body is longer than its size")
            self._chunk = None
        elif self._trailer_bytes is not None:
            if line and not _TRAILER_LINE.fullmatch(line):
                raise InvalidArgument(f"malformed trailer {line[:40]!r}")
            self._trailer_bytes += len(line) + 2
            self.is_done = not line
        elif not (match := _SIZE_LINE.fullmatch(line)):
            raise InvalidArgument(f"malformed chunk size {line[:40]!r}")
        elif byte_count := int(match[1], 16):
            self._chunk = LengthDecoder(byte_count)
        else:
            self._trailer_bytes = 0
