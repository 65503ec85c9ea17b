"""File operations that survive a power loss."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from amserve.api.errors import InvalidArgument

TEMPORARY_PREFIX = ".tmp"


def sync_path(path: Path) -> None:
    """Flush the file or directory `path` to its disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def build_temporary_path(path: Path) -> Path:
    """Return a random temporary path in the same directory as `path`."""
    return path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file that atomically and durably replaces `path` if the block succeeds.

    Raises:
        InvalidArgument: `path` exists and is not a regular file.
    """
    path = Path(os.path.realpath(path))  # replace a symbolic link's target, not the link
    if path.exists() and not path.is_file():
        raise InvalidArgument(f"{path} is a directory, a device or a pipe", argument="path")
    temporary = build_temporary_path(path)
    try:
        temporary.touch(0o600, exist_ok=False)
        yield temporary
        sync_path(temporary)
        temporary.replace(path)
        sync_path(path.parent)
    finally:
        temporary.unlink(missing_ok=True)
