"""API keys: their grants, the file that lists them, and authentication."""

import asyncio
import hashlib
import logging
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from amserve.api.errors import InvalidArgument, Unauthenticated
from amserve.api.limits import MAX_CHANNELS, MAX_NAME_LENGTH
from amserve.api.messages import Identifier
from amserve.server.config import ServerConfig

type Role = Literal["read", "write", "admin"]

_MIN_KEY_LENGTH = 8
_POLL_SECONDS = 0.25
_NON_EMPTY = msgspec.Meta(min_length=1)

logger = logging.getLogger(__name__)


class ApiKey(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One `[[keys]]` table of the keys file.

    Attributes:
        name: Identifies the key in the audit log.
        sha256: Hex digest of the key.
        role: What it may do.
        channels: Shell-style patterns of the channels that it may use.
        scopes: The only scopes that it may use, or None for all.
    """

    name: Annotated[str, _NON_EMPTY]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]
    role: Role
    channels: Annotated[tuple[str, ...], _NON_EMPTY] = ("*",)
    scopes: Annotated[frozenset[Identifier], _NON_EMPTY] | None = None

    @property
    def is_unrestricted(self) -> bool:
        """Whether it may use every channel and every scope."""
        return self.scopes is None and "*" in self.channels

    def grants_channel(self, name: str) -> bool:
        """Return whether `name` matches one of `channels`."""
        return len(name) <= MAX_NAME_LENGTH and _matches_any(name, self.channels)


class _KeysFile(msgspec.Struct, forbid_unknown_fields=True):
    keys: list[ApiKey] = []


# The key of every client of a server without keys. The empty name keeps it out of the audit log.
_ANONYMOUS_KEY = ApiKey("", "", "admin")


class ApiKeys:
    """The keys in `config.api_key`, `config.read_only_key` and `config.keys_file`.

    A connection keeps the digest of its key and looks it up for each request, so a reload also
    applies to the connections and streams that are open.

    Raises:
        InvalidArgument: A key or the file is invalid.
    """

    def __init__(self, config: ServerConfig) -> None:
        for key in (*config.api_key, *config.read_only_key):
            if len(key) < _MIN_KEY_LENGTH or not (key.isascii() and key.isprintable()):
                raise InvalidArgument(
                    f"an API key must be at least {_MIN_KEY_LENGTH} printable ASCII characters",
                    limit=_MIN_KEY_LENGTH,
                )
        if set(config.api_key) & set(config.read_only_key):
            raise InvalidArgument("a key cannot be both read-write and read-only")
        self._flag_keys = _build_flag_keys(config.api_key, "--api-key", "admin")
        self._flag_keys += _build_flag_keys(config.read_only_key, "--read-only-key", "read")
        self.is_file_invalid = False
        self._path, self._is_required = config.keys_file, config.has_api_keys
        content = _read_file(self._path) if self._path else b""
        self._content: bytes | None = content
        self._keys = self._parse_keys(content) if self._is_required else {"": _ANONYMOUS_KEY}

    def authenticate(self, headers: Iterable[tuple[str, str]]) -> str:
        """Return the digest of the API key in the lower-case `headers`.

        Raises:
            Unauthenticated: The server has keys, and the header is missing or matches none.
        """
        if not self._is_required:
            return ""
        header = next((value for name, value in headers if name == "authorization"), "")
        scheme, _, key = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("this server needs an API key, as 'authorization: Bearer KEY'")
        # The timing of a lookup by digest reveals nothing that helps to find a key.
        self.get_key(digest := _hash_key(key))
        return digest

    def get_key(self, digest: str) -> ApiKey:
        """Return the key with this `digest`, or raise Unauthenticated."""
        if (key := self._keys.get(digest)) is None:
            raise Unauthenticated("the API key is not valid")
        return key

    def reload_file(self) -> None:
        """Apply the current keys file. If it is invalid, log why and keep the previous keys."""
        assert self._path
        try:
            self._content = None  # so that a file that reappears is read again
            self._content = _read_file(self._path)
            self._keys = self._parse_keys(self._content)
        except InvalidArgument as error:
            self.is_file_invalid = True
            logger.error("keeping the previous API keys: %s", error)
        else:
            self.is_file_invalid = False
            logger.info("reloaded the API keys", extra={"keys": len(self._keys)})

    async def watch_file(self) -> None:
        """Reload the keys file whenever its content changes.

        It must be the same in two consecutive reads, since a half-written key lacks its limits.
        """
        assert self._path
        previous_content = self._content
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            content = None  # if it stays unreadable, `reload_file` reports that once
            with suppress(InvalidArgument):
                content = await asyncio.to_thread(_read_file, self._path)
            if content == previous_content != self._content:
                self.reload_file()
            previous_content = content

    def _parse_keys(self, content: bytes) -> dict[str, ApiKey]:
        try:
            document = tomllib.loads(content.decode("utf-8-sig"))
            keys = msgspec.convert(document, _KeysFile).keys + self._flag_keys
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{self._path}: {error}", argument="keys_file") from None
        keys_by_digest = {key.sha256.lower(): key for key in keys}
        for key in keys:
            if (other := keys_by_digest[key.sha256.lower()]) is not key:
                message = f"{self._path}: the keys {key.name!r} and {other.name!r} are the same"
                raise InvalidArgument(message, argument="keys_file")
        if empty_key := keys_by_digest.get(_hash_key("")):
            message = f"{self._path}: the key {empty_key.name!r} is the digest of an empty text"
            raise InvalidArgument(message, argument="keys_file")
        return keys_by_digest


@lru_cache(MAX_CHANNELS)
def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _build_flag_keys(keys: Iterable[str], flag: str, role: Role) -> list[ApiKey]:
    numbered_keys = enumerate(dict.fromkeys(keys), 1)
    return [ApiKey(f"{flag} {number}", _hash_key(key), role) for number, key in numbered_keys]


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}", argument="keys_file") from None


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
