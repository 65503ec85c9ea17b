"""A JetStream context whose purge of one subject is safe on every NATS version."""

from typing import NamedTuple

from nats.js import JetStreamContext
from nats.js.errors import APIError, NotFoundError

_NO_MESSAGE_FOUND = 10037


class StreamMessage(NamedTuple):
    sequence: int
    data: bytes  # empty for a heartbeat


class JetStream(JetStreamContext):
    """Deletes messages one by one on NATS 2.9, for the object store too.

    A 2.9 node that restarts replays the purge of one subject as a purge of the whole stream.
    """

    @property
    def is_legacy_server(self) -> bool:
        """Whether the server is older than NATS 2.10."""
        version = self._nc.connected_server_version
        return (version.major, version.minor) < (2, 10)

    async def get_next_message(self, stream: str, subject: str, start: int) -> StreamMessage | None:
        """Return the leader's first message on `subject` from sequence `start` on, or None."""
        try:
            message = await self.get_msg(stream, start, subject, next=True)
        except NotFoundError as error:
            if error.err_code != _NO_MESSAGE_FOUND:
                raise
            return None
        return StreamMessage(message.seq or 0, message.data or b"")

    async def purge_stream(
        self, name: str, seq: int | None = None, subject: str | None = None, keep: int | None = None
    ) -> bool:
        """Remove the messages on `subject` in the stream `name`, below sequence `seq` if given."""
        assert subject and keep is None
        if seq is not None and seq <= 1:  # NATS would treat this bound as absent
            return True
        if not self.is_legacy_server:
            return await super().purge_stream(name, seq, subject)
        sequences = [0]
        while message := await self.get_next_message(name, subject, sequences[-1] + 1):
            if seq and message.sequence >= seq:
                break
            sequences.append(message.sequence)
        # Newest first, so that a reader never sees the loser of a race without its winner.
        for sequence in reversed(sequences[1:]):
            try:
                await self.delete_msg(name, sequence)
            except APIError:
                message = await self.get_next_message(name, subject, sequence)
                if message and message.sequence == sequence:  # else another replica deleted it
                    raise
        return True
