"""Byte and text input from a file or a pipe, with transparent decompression."""

import codecs
import io
import os
import select
import shutil
import stat
import tempfile
import time
import zipfile
from collections.abc import Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import ExitStack, contextmanager
from tokenize import TokenError
from typing import Any

from amserve.api.errors import InvalidArgument

MAX_ROW_BYTES = 1 << 25
CHUNK_BYTES = 1 << 18  # the Python objects parsed from one chunk fit the CPU cache
MAX_PIPE_DELAY_SECONDS = 0.1
COMPRESSORS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}

_MAGIC_NUMBERS = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma, b"\x28\xb5\x2f\xfd": zstd}
_CODEC_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError)


class Source:
    """A binary input stream. `cleanup` closes everything that reading it opens."""

    def __init__(self, file: io.BufferedReader, name: str, cleanup: ExitStack) -> None:
        self.file: Any = file
        self._raw_file, self.name, self.cleanup = file, name, cleanup
        status = os.fstat(file.fileno())
        self.is_pipe, self._size = not stat.S_ISREG(status.st_mode), max(status.st_size, 1)
        for magic_number, codec in _MAGIC_NUMBERS.items():
            if file.peek().startswith(magic_number):
                self.file = cleanup.enter_context(io.BufferedReader(codec.open(file)))

    def get_fraction_read(self) -> float | None:
        return None if self.is_pipe else self._raw_file.tell() / self._size

    def is_idle(self, timeout: float = 0.005) -> bool:
        """Return whether this is a pipe that receives no data within `timeout` seconds."""
        return self.is_pipe and not select.select([self._raw_file], [], [], timeout)[0]

    def read_chunk(self, size: int) -> bytes:
        """Read `size` bytes, or as many as a pipe delivers without pausing."""
        if not self.is_pipe:
            return bytes(self.file.read(size))
        parts, deadline = [self.file.read1(size)], time.monotonic() + MAX_PIPE_DELAY_SECONDS
        while parts[-1] and (size := size - len(parts[-1])) and time.monotonic() < deadline:
            if self.is_idle(0.001):
                break
            parts.append(self.file.read1(size))
        return b"".join(parts)

    def make_seekable(self, file: Any) -> Any:
        """Return `file` if it is a regular file, else a temporary copy of its unread part."""
        if file is self._raw_file and not self.is_pipe:
            return file
        copy = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        return copy

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise the errors of decompressors, NumPy and pyarrow as InvalidArgument."""
        try:
            yield
        except InvalidArgument:
            raise
        except (*_CODEC_ERRORS, OSError, ValueError, RuntimeError, TokenError) as error:
            raise InvalidArgument(f"{self.name} is damaged or in another format: {error}") from None


class TextReader:
    """Buffers a source in `data` as UTF-8 with LF line endings, starting on `line_number`."""

    def __init__(self, source: Source, encoding: str, skip_lines: int) -> None:
        self.source, self._encoding = source, encoding
        self.data, self.line_number, self.at_end = b"", 1, False
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        while self.line_number <= skip_lines and self.fill_buffer():
            self.consume_lines(skip_lines + 1 - self.line_number)

    def fill_buffer(self, size: int = 0) -> bool:
        """Append one chunk to `data`. Return False if the input had already ended."""
        if self.at_end:
            return False
        if len(self.data) > MAX_ROW_BYTES:
            raise self._create_error(0, f"the row exceeds {MAX_ROW_BYTES:,} bytes")
        # Doubling keeps the repeated parsing of one long row linear.
        chunk = self.source.read_chunk(max(size, CHUNK_BYTES, len(self.data)))
        self.at_end = not chunk
        is_utf8 = self._encoding == "utf-8-sig" and self._decoder.getstate() == (b"", 0)
        is_normalized = is_utf8 and chunk.isascii() and b"\r" not in chunk
        try:
            self.data += chunk if is_normalized else self._decoder.decode(chunk, not chunk).encode()
        except UnicodeError as error:
            offset = self.data.count(b"\n") + chunk.count(b"\n", 0, getattr(error, "start", 0))
            message = f"this is not {self._encoding.removesuffix('-sig')} text; pass --encoding"
            raise self._create_error(offset, f"{message}, such as cp1252 or utf-16") from None
        if self.at_end and self.data[-1:] not in (b"", b"\n"):
            self.data += b"\n"
        return True

    def peek_lines(self, max_count: int = -1) -> list[str]:
        """Return the complete lines in the buffer, without line terminators."""
        return self.data.decode().split("\n", max_count)[:-1]

    def consume_lines(self, max_count: int) -> None:
        *lines, self.data = self.data.split(b"\n", max_count)
        self.line_number += len(lines)

    def _create_error(self, line_offset: int, text: str) -> InvalidArgument:
        return InvalidArgument(f"{self.source.name}, line {self.line_number + line_offset}: {text}")
