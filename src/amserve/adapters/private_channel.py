"""The picklable channel that backs an estimator."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from amserve import Channel, Database
from amserve.api.limits import MAX_LABELS
from amserve.engine.direct import DirectAccess
from amserve.engine.embedded import EmbeddedEngine
from amserve.storage.snapshot import read_snapshot, write_snapshot

_CHANNEL_NAME = "model"


class PrivateChannel:
    """An `elm` channel in its own in-memory database.

    It is pickled and copied as a snapshot without training rows.

    Args:
        **options: Channel options. Those that are None are omitted.

    Attributes:
        channel: The channel.
        direct: Faster access to it, for one row at a time.
    """

    # (log position, snapshot). River compares pickles, and two snapshots of the same state may
    # order their header keys differently.
    _cached_snapshot = (-1, b"")

    def __init__(self, **options: Any) -> None:
        explicit = {name: value for name, value in options.items() if value is not None}
        self._open_channel(lambda db: db.create(_CHANNEL_NAME, "elm", **explicit))

    def _open_channel(self, create_channel: Callable[[Database], Channel]) -> None:
        self.channel = create_channel(Database(engine := EmbeddedEngine()))
        self.direct = DirectAccess(engine.get_channel(_CHANNEL_NAME).state)

    def reserve_labels(self, label_count: int) -> None:
        """Replace `channel` with a copy that has a larger `max_labels`, to fit `label_count`."""
        max_labels = self.channel.info()["options"]["max_labels"]
        if label_count <= max_labels or max_labels == MAX_LABELS:
            return
        with TemporaryDirectory() as directory:
            path = Path(directory, _CHANNEL_NAME)
            self.channel.snapshot(path, include_training_rows=True)
            archive = read_snapshot(path)
            document = msgspec.json.decode(archive.document)
            # Doubling amortises the copies. No array depends on `max_labels`.
            document["options"]["max_labels"] = min(max(label_count, 2 * max_labels), MAX_LABELS)
            write_snapshot(path, archive._replace(document=msgspec.json.encode(document)))
            self._open_channel(lambda db: db.restore(_CHANNEL_NAME, path))
        self._cached_snapshot = PrivateChannel._cached_snapshot

    def __getstate__(self) -> bytes:
        position = self.channel.info()["position"]
        if position != self._cached_snapshot[0]:
            with TemporaryDirectory() as directory:
                path = Path(directory, _CHANNEL_NAME)
                self.channel.snapshot(path)
                self._cached_snapshot = (position, path.read_bytes())
        return self._cached_snapshot[1]

    def __setstate__(self, snapshot: bytes) -> None:
        with TemporaryDirectory() as directory:
            path = Path(directory, _CHANNEL_NAME)
            path.write_bytes(snapshot)
            self._open_channel(lambda db: db.restore(_CHANNEL_NAME, path))
