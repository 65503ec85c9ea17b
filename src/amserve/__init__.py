"""An associative memory that learns while it serves.

The algorithms are Sean O'Connor's.
"""

import re
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amserve.api.errors import (
    AlreadyExists,
    AmserveError,
    CapacityExceeded,
    CorruptData,
    CutOff,
    DeadlineExceeded,
    InvalidArgument,
    KeyTooClose,
    NotFound,
    OutcomeUnknown,
    Overloaded,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    WrongShard,
)
from amserve.api.paths import StrPath
from amserve.api.results import Entry, Recall
from amserve.client.channel import Channel
from amserve.client.sync import Database
from amserve.transport.factory import open_connection as _open_connection
from amserve.transport.settings import TLS

if TYPE_CHECKING:
    from amserve import aio as aio
    from amserve import encoders
    from amserve.encoders.projection import RandomProjection, wht

__all__ = [
    "TLS",
    "AlreadyExists",
    "AmserveError",
    "CapacityExceeded",
    "Channel",
    "CorruptData",
    "CutOff",
    "Database",
    "DeadlineExceeded",
    "Entry",
    "InvalidArgument",
    "KeyTooClose",
    "NotFound",
    "OutcomeUnknown",
    "Overloaded",
    "PermissionDenied",
    "RandomProjection",
    "Recall",
    "Unauthenticated",
    "Unavailable",
    "WrongShard",
    "connect",
    "encoders",
    "open",
    "wht",
]


def open(path: StrPath | None = None, *, max_memory: int | None = None) -> Database:
    """Open a database embedded in this process.

    Args:
        path: Data directory, created if missing. None keeps all data in memory.
        max_memory: Memory limit for all channels, in bytes. The default is 3/7 of the memory of
            the machine or container.

    Raises:
        Unavailable: The data directory is locked by another open database.
    """
    if path == "":
        raise InvalidArgument("path is empty; pass None for an in-memory database", argument="path")
    is_address = isinstance(path, str) and re.fullmatch(r"https?://.+|[\w.-]+:\d{1,5}", path)
    if path and is_address and not Path(path).exists():
        raise InvalidArgument(
            f"{path} is an address; use amserve.connect, or ./{path} for a directory",
            argument="path",
        )
    _require_full_package("open")
    from amserve.engine.embedded import EmbeddedEngine

    return Database(EmbeddedEngine(None if path is None else Path(path), max_memory))


def connect(address: str | Sequence[str] = "localhost:50051", **settings: Any) -> Database:
    """Connect to a server or a cluster.

    Args:
        address: http://HOST:PORT or https://HOST:PORT, which has the lowest latency, or HOST:PORT
            for gRPC. For a cluster, a list or a comma-separated string of them.
        **settings: `api_key`; `tls`, True or an `amserve.TLS`; `timeout`, in seconds per call,
            retries included; `retry_for`, the seconds to retry while no server accepts a call.

    Raises:
        Unavailable: No server responded within `retry_for`.
        Unauthenticated: `api_key` is missing or invalid.
    """
    return Database(_open_connection(address, settings))


def _require_full_package(name: str) -> None:
    """Raise ModuleNotFoundError if this is amserve-client, which lacks the attribute `name`."""
    if find_spec(f"{__name__}.engine") is None:
        raise ModuleNotFoundError(
            f"amserve.{name} is not part of amserve-client; run "
            "`pip uninstall amserve-client`, then `pip install amserve`",
            name=f"{__name__}.engine",
        )


def __getattr__(name: str) -> Any:
    # These load asyncio, Numba or the kernels, so they are imported on first use.
    if name in ("encoders", "jit", "RandomProjection", "wht"):
        _require_full_package(name)
    if name in ("aio", "encoders", "jit"):
        return import_module(f"{__name__}.{name}")
    if name in ("RandomProjection", "wht"):
        # Cached as a global, so that later lookups do not reach this function.
        globals()[name] = getattr(import_module(f"{__name__}.encoders.projection"), name)
        return globals()[name]
    if name == "__version__":
        metadata = import_module("importlib.metadata")
        is_full_package = find_spec(f"{__name__}.engine") is not None
        return metadata.version("amserve" if is_full_package else "amserve-client")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
