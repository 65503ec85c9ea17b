"""Connection settings, independent of the transport."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self
from urllib.parse import urlsplit

from amserve.api.errors import InvalidArgument
from amserve.api.paths import StrPath
from amserve.api.validation import build_argument_error

# A host, an optional port, and an optional path prefix for a server behind a reverse proxy.
_URL_PATTERN = re.compile(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d+)?(/[\w.~%/-]*)?", re.A | re.I)


@dataclass(frozen=True)
class TLS:
    """A client's TLS configuration, as paths of PEM files.

    Attributes:
        ca: Certificate authority to trust instead of the public ones.
        cert: Client certificate chain, for mutual TLS.
        key: Private key of `cert`.
    """

    ca: StrPath | None = None
    cert: StrPath | None = None
    key: StrPath | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgument("a client certificate needs both cert and key", argument="tls")


@dataclass(frozen=True)
class ConnectionSettings:
    """The validated arguments of `amserve.connect`."""

    addresses: tuple[str, ...]
    api_key: str | None = field(default=None, repr=False)
    tls: TLS | bool = False
    timeout: float | None = None  # seconds per request, retries included; None is unlimited
    retry_for: float = 10.0  # seconds to retry a server that is down or overloaded

    @classmethod
    def from_arguments(cls, address: str | Sequence[str], keywords: dict[str, Any]) -> Self:
        """Return the settings for the `address` and the `keywords` of `amserve.connect`."""
        names = [setting.name for setting in fields(cls)][1:]
        for name in keywords.keys() - names:
            raise InvalidArgument(
                f"connect has no option {name!r}; it has {', '.join(names)}", argument=name
            )
        addresses = address.split(",") if isinstance(address, str) else address
        if not isinstance(addresses, list | tuple) or not addresses:
            raise _build_address_error(address)
        return cls(tuple(dict.fromkeys(map(_normalize_address, addresses))), **keywords)

    @property
    def scheme(self) -> str | None:
        """The scheme of every address: "http", "https", or None for gRPC."""
        return _get_scheme(self.addresses[0])

    def __post_init__(self) -> None:
        for address in self.addresses:
            if _get_scheme(address) != self.scheme:
                predicate = f"mixes schemes, in {self.addresses[0]!r} and {address!r}"
                raise build_argument_error("address", predicate)
        if self.tls and self.scheme == "http":
            predicate = f"needs an https:// address, got {self.addresses[0]!r}"
            raise build_argument_error("tls", predicate)
        key = self.api_key
        if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
            raise build_argument_error("api_key", "must be printable ASCII, with no line break")
        if not isinstance(self.tls, TLS | bool):
            raise build_argument_error("tls", "must be True, False or an amserve.TLS")
        if self.timeout is not None and not 0 < self.timeout < 1e9:
            raise build_argument_error("timeout", f"must be a positive number, got {self.timeout}")
        if not self.retry_for >= 0:
            raise build_argument_error("retry_for", f"must not be negative, got {self.retry_for}")


def _get_scheme(address: str) -> str | None:
    scheme, separator, _ = address.lower().partition("://")
    return scheme if separator and scheme in ("http", "https") else None


def _normalize_address(address: object) -> str:
    if not isinstance(address, str) or not (text := address.strip()):
        raise _build_address_error(address)
    if not _get_scheme(text):
        return text  # gRPC has its own target syntax
    if "@" in text:  # the address is not quoted, since it holds a secret
        raise build_argument_error("address", "must not contain credentials; pass api_key")
    try:
        url = urlsplit(text)
        if _URL_PATTERN.fullmatch(text) and url.port != 0 and str(url.hostname).encode("idna"):
            return text.rstrip("/")
    except ValueError:
        pass
    raise _build_address_error(address)


def _build_address_error(address: object) -> InvalidArgument:
    predicate = f"must be http://HOST:PORT, https://HOST:PORT or HOST:PORT, got {address!r}"
    return build_argument_error("address", predicate)
