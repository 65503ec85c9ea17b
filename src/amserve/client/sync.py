"""The synchronous `Database`, which is thread-safe."""

from collections.abc import Iterator
from typing import Any, Self

from amserve.api import inputs, messages
from amserve.api.errors import InvalidArgument
from amserve.api.paths import StrPath, resolve_user_path
from amserve.api.scalars import to_flag
from amserve.client.backend import Backend
from amserve.client.backup import list_names, restore_backup, write_backup
from amserve.client.channel import Channel


class Database:
    """A collection of channels. `db[name]` returns one; a `with` block closes the database."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def create(
        self,
        name: str,
        kind: str | None = None,
        *,
        preset: str | None = None,
        exist_ok: bool = False,
        **options: Any,
    ) -> Channel:
        """Create a channel and return it.

        Args:
            name: 1 to 255 printable characters, case-sensitive.
            kind: Type of memory, such as "sparse". Optional with `preset`.
            preset: Name of a predefined kind and options, such as "AMTotal".
            exist_ok: Whether to accept an existing channel with the same kind and options.
            **options: `key_dim` or `key_names`, and the options of the kind.

        Raises:
            AlreadyExists: The name is in use and `exist_ok` does not apply.
        """
        request = inputs.build_create_request(name, kind, preset, exist_ok, options)
        return Channel(self._backend, name, self._backend.execute(request).position)

    def restore(self, name: str, path: StrPath, replace: bool = False) -> Channel:
        """Create a channel from a snapshot and return it.

        Args:
            name: Name of the new channel.
            path: Snapshot file on the caller's machine.
            replace: Whether to replace an existing channel of that name.

        Raises:
            AlreadyExists: The name is in use and `replace` is false.
            CorruptData: The file is not a valid snapshot.
        """
        request = messages.RestoreRequest(name, bool(replace))
        with resolve_user_path(path) as resolved_path:
            response = self._backend.restore(request, resolved_path)
        return Channel(self._backend, name, response.position)

    def drop(self, name: str) -> None:
        """Delete the channel `name` and all its data."""
        self._backend.execute(messages.DropRequest(name))

    def channels(self) -> list[str]:
        """Return the sorted names of all channels."""
        return list_names(self._backend)[0]

    def set_alias(self, alias: str, name: str) -> None:
        """Make `alias` stand for the channel `name`. An existing alias is switched atomically."""
        # The server checks `name` only within the alias's shard.
        if Channel(self._backend, name).info()["name"] != name:
            raise InvalidArgument(f"{name!r} is an alias, not a channel", argument="name")
        self._backend.execute(messages.SetAliasRequest(alias, name))

    def drop_alias(self, alias: str) -> None:
        """Remove `alias`. Its channel stays."""
        self._backend.execute(messages.DropAliasRequest(alias))

    def list_aliases(self) -> dict[str, str]:
        """Return the name of the channel behind each alias."""
        return list_names(self._backend)[1]

    def backup(self, directory: StrPath) -> list[str]:
        """Save every channel and alias to `directory` on the caller's machine, while they serve.

        Each channel is saved at one log position, with its training rows. An earlier backup in
        `directory` is replaced atomically.

        Returns:
            The names of the channels.
        """
        with resolve_user_path(directory, "directory") as resolved_path:
            return write_backup(self._backend, resolved_path)

    def restore_backup(self, directory: StrPath, replace: bool = False) -> list[str]:
        """Create the channels and aliases of a backup, and return the names of the channels.

        Args:
            directory: Where `backup` wrote it, on the caller's machine.
            replace: Whether to replace existing channels and aliases of the same names.

        Raises:
            AlreadyExists: A name is in use and `replace` is false. Nothing is restored.
            CorruptData: A file is missing or has changed. Nothing is restored.
        """
        with resolve_user_path(directory, "directory") as resolved_path:
            return restore_backup(self._backend, resolved_path, to_flag(replace, "replace"))

    def close(self) -> None:
        """Release the data directory or the connection. Later calls raise Unavailable."""
        self._backend.close()

    def __getitem__(self, name: str) -> Channel:
        self._backend.execute(messages.InfoRequest(name))  # raises NotFound
        return Channel(self._backend, name)

    def __contains__(self, name: object) -> bool:
        return any(name in list(names) for names in list_names(self._backend))

    def __iter__(self) -> Iterator[str]:
        return iter(self.channels())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
