"""Creation of client gRPC channels, and detection of a fork after gRPC has started."""

import os
from types import ModuleType
from typing import Any

import grpc

from amserve.api.errors import Unavailable
from amserve.api.paths import StrPath, resolve_user_path
from amserve.runtime import allocator
from amserve.transport.grpc_options import get_client_options
from amserve.transport.settings import TLS, ConnectionSettings

_grpc_started = False
_forked_after_start = False


def create_channel(address: str, settings: ConnectionSettings, api: ModuleType = grpc) -> Any:
    """Return a gRPC channel, which connects on first use.

    Args:
        address: The server's HOST:PORT.
        settings: Supplies the TLS files and the number of servers.
        api: The module `grpc` or `grpc.aio`.
    """
    global _grpc_started
    check_not_forked()
    _grpc_started = True
    allocator.raise_mmap_threshold()
    options = get_client_options(can_fail_over=len(settings.addresses) > 1)
    if not settings.tls:
        return api.insecure_channel(address, options)
    tls = settings.tls if isinstance(settings.tls, TLS) else TLS()
    credentials = grpc.ssl_channel_credentials(*map(_read_pem, (tls.ca, tls.key, tls.cert)))
    return api.secure_channel(address, credentials, options)


def build_metadata(settings: ConnectionSettings) -> tuple[tuple[str, str], ...]:
    """Return the call metadata that carries `settings.api_key`, if there is one."""
    return (("authorization", f"Bearer {settings.api_key}"),) if settings.api_key else ()


def is_forked() -> bool:
    """Return whether this process was forked from one that had created a gRPC channel."""
    return _forked_after_start


def check_not_forked() -> None:
    """Raise Unavailable if `is_forked()`."""
    if _forked_after_start:
        raise Unavailable(
            "this process was forked from one that had connected, and gRPC does not survive a "
            "fork; connect only after forking, or start workers with the 'spawn' method"
        )


def _read_pem(path: StrPath | None) -> bytes | None:
    if path is None:
        return None
    with resolve_user_path(path) as file:
        return file.read_bytes()


def _record_fork() -> None:
    global _forked_after_start
    _forked_after_start = _grpc_started


os.register_at_fork(after_in_child=_record_fork)
