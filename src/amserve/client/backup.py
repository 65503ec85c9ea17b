"""Backups of a whole database: a directory with a manifest and one snapshot for each channel."""

import hashlib
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from amserve.api import messages
from amserve.api.errors import (
    AlreadyExists,
    AmserveError,
    CorruptData,
    InvalidArgument,
    NotFound,
    Unavailable,
    WrongShard,
)
from amserve.client.backend import Backend
from amserve.runtime.files import replace_atomically

MANIFEST_NAME = "manifest.json"
# A channel's name may contain any character, so it is not part of its file's name.
_FILE_PATTERN = r"^channel-[0-9a-f]{16}\.safetensors$"


class _SnapshotFile(msgspec.Struct):
    file: Annotated[str, msgspec.Meta(pattern=_FILE_PATTERN)]
    sha256: str


class _Manifest(msgspec.Struct):
    format: Literal["amserve-backup-1"]
    channels: dict[str, _SnapshotFile]
    aliases: dict[str, str]


def list_names(backend: Backend, for_backup: bool = False) -> tuple[list[str], dict[str, str]]:
    """Return the sorted channel names, and the channel behind each alias.

    With `for_backup`, the caller needs the admin role, and every shard must answer.
    """
    names: list[str] = []
    aliases: dict[str, str] = {}
    shards, shard_count = set(), 0
    for request in backend.build_list_requests():
        request.for_backup = for_backup
        with suppress(WrongShard):
            response = backend.execute(request)
            names += response.names
            aliases |= response.aliases
            shards.add(response.shard)
            shard_count = response.shards
    if for_backup and (missing_shards := set(range(shard_count)) - shards):
        message = f"no server of shard {min(missing_shards)} is among the addresses"
        raise InvalidArgument(message, argument="address")
    return sorted(names), dict(sorted(aliases.items()))


def write_backup(backend: Backend, directory: Path) -> list[str]:
    """Write a backup to `directory`, and return the names of its channels.

    An earlier backup in `directory` stays whole until the new manifest replaces it.
    """
    names, aliases = list_names(backend, for_backup=True)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    old_paths = [path for path in directory.iterdir() if re.match(_FILE_PATTERN, path.name)]
    if (directory / MANIFEST_NAME).exists():
        try:
            _read_manifest(directory)
        except CorruptData:
            message = f"{directory} has a {MANIFEST_NAME} that is not a backup's; choose another"
            raise InvalidArgument(message, argument="directory") from None
    manifest, new_paths = _Manifest("amserve-backup-1", {}, {}), []
    try:
        while names:
            for name in names:
                new_paths.append(path := directory / f"channel-{secrets.token_hex(8)}.safetensors")
                with suppress(NotFound):  # dropped since it was listed
                    backend.snapshot(name, path, True)
                    manifest.channels[name] = _SnapshotFile(path.name, _hash_file(path))
            # A target is saved after its alias was listed, or it might be saved half filled.
            manifest.aliases |= {
                alias: name for alias, name in aliases.items() if name in manifest.channels
            }
            # An alias whose channel was dropped meanwhile may have been switched to another.
            lost = aliases.items() - manifest.aliases.items()
            current = list_names(backend)[1] if lost else {}
            aliases = {
                alias: current[alias] for alias, name in lost if current.get(alias, name) != name
            }
            names = sorted(set(aliases.values()))
        paths = {directory / snapshot.file for snapshot in manifest.channels.values()}
        if not all(path.exists() for path in paths):
            raise Unavailable(f"a concurrent backup to {directory} has replaced this one")
    except BaseException:
        for path in new_paths:
            path.unlink(missing_ok=True)
        raise
    with replace_atomically(directory / MANIFEST_NAME) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    for path in {*old_paths, *new_paths} - paths:
        path.unlink(missing_ok=True)
    return sorted(manifest.channels)


def restore_backup(backend: Backend, directory: Path, replace: bool) -> list[str]:
    """Restore the backup in `directory`, and return the names of its channels.

    The files and the names are checked first. If a restore still fails, the channels and aliases
    that this call has created are dropped.
    """
    manifest = _read_manifest(directory)
    names, aliases = list_names(backend, for_backup=True)
    for name in sorted({*manifest.channels, *manifest.aliases} & {*names, *aliases}):
        if not replace:
            raise AlreadyExists(f"{name!r} exists; restore the backup with replace")
        if (name in aliases) != (name in manifest.aliases):
            raise AlreadyExists(f"{name!r} is a channel on one side and an alias on the other")
    for name, snapshot in manifest.channels.items():
        path = directory / snapshot.file
        if not path.is_file() or _hash_file(path) != snapshot.sha256:
            raise CorruptData(f"{path}, the snapshot of {name!r}, is missing or has changed")
    undo_requests: list[messages.Request] = []
    try:
        for name, snapshot in manifest.channels.items():
            backend.restore(messages.RestoreRequest(name, replace), directory / snapshot.file)
            undo_requests += [messages.DropRequest(name)] * (name not in names)
        for alias, name in manifest.aliases.items():
            # A key may use an alias of its channels without being allowed to change it.
            if aliases.get(alias) != name:
                backend.execute(messages.SetAliasRequest(alias, name))
            undo_requests += [messages.DropAliasRequest(alias)] * (alias not in aliases)
    except BaseException:
        with suppress(AmserveError):
            for request in reversed(undo_requests):
                backend.execute(request)
        raise
    return list(manifest.channels)


def _read_manifest(directory: Path) -> _Manifest:
    path = directory / MANIFEST_NAME
    if not path.is_file():
        raise NotFound(f"{directory} has no {MANIFEST_NAME}", argument="directory")
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Manifest)
    except (ValueError, RecursionError) as error:
        raise CorruptData(f"{path} is not the manifest of a backup: {error}") from None


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
