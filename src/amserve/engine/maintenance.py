"""Background maintenance: purging expired entries and writing checkpoints."""

import logging
import random
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from amserve.api.errors import AmserveError, CutOff, NotFound
from amserve.engine.channel import Channel

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 5.0
# Rewriting a channel of this size at every interval adds little to the write amplification.
_SMALL_CHANNEL_BYTES = 16 << 20
# The ratio of a log to its channel's memory above which AmserveCheckpointsBehind fires.
_MAX_LOG_RATIO = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointPolicy:
    """A modified channel is checkpointed as soon as it reaches any of these thresholds.

    Attributes:
        seconds: Time since its first write after the previous checkpoint. A large channel whose log
            holds only new entries is exempt, since rewriting it would erase and free nothing.
        replay_seconds: Estimated time to replay its log.
        log_bytes: Size of its log. The size of the channel applies instead if that is larger.
    """

    seconds: float = 300.0
    replay_seconds: float = 5.0
    log_bytes: int = 64 << 20

    def add_jitter(self) -> CheckpointPolicy:
        """Return a randomly delayed policy, so that one replica's checkpoint serves the others."""
        factor = random.uniform(1, 1.5)
        return CheckpointPolicy(
            self.seconds * factor, self.replay_seconds * factor, int(self.log_bytes * factor)
        )


class MaintenanceThread:
    """Polls the channels until it is stopped or their engine is garbage-collected.

    Args:
        list_channels: A bound method that returns the open channels. It is held weakly.
        policy: When to write checkpoints.
    """

    def __init__(
        self, list_channels: Callable[[], list[Channel]], policy: CheckpointPolicy
    ) -> None:
        self._list_channels = weakref.WeakMethod(list_channels)
        self._policy = policy
        # A checkpoint position, and the monotonic time at which a later write was first seen.
        self._dirty_since = weakref.WeakKeyDictionary[Channel, tuple[int, float]]()
        self._retry_times = weakref.WeakKeyDictionary[Channel, float]()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="amserve-maintenance", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread and wait for it."""
        self._stop_event.set()
        self._thread.join()

    def detach_after_fork(self) -> None:
        """Make `stop` safe in a forked child, where the thread may have died holding a lock."""
        self._stop_event = threading.Event()

    def _run(self) -> None:
        while not self._stop_event.wait(_POLL_SECONDS) and self._poll_channels():
            pass

    def _poll_channels(self) -> bool:
        """Maintain each channel that needs it, and return whether the engine still exists."""
        list_channels, now = self._list_channels(), time.time()
        for channel in list_channels() if list_channels else ():
            is_dirty = channel.log and channel.state.position != channel.checkpoint_position
            if not is_dirty and now < channel.state.table.next_expiry:
                continue
            if self._stop_event.is_set() or time.monotonic() < self._retry_times.get(channel, 0):
                continue
            try:
                # The checkpoint goes first, since on a full disk it may free space for the purge.
                if is_dirty and self._is_checkpoint_due(channel):
                    channel.write_checkpoint()
                    self._retry_times.pop(channel, None)
                with suppress(CutOff):  # every replica purges, and all but the first conflict
                    channel.purge_expired()
            except NotFound:
                pass
            except Exception as error:
                self._retry_times[channel] = time.monotonic() + _RETRY_SECONDS
                is_bug = not isinstance(error, AmserveError)
                logger.warning("maintenance of %r failed: %s", channel.name, error, exc_info=is_bug)
        return list_channels is not None

    def _is_checkpoint_due(self, channel: Channel) -> bool:
        now, policy, log = time.monotonic(), self._policy, channel.log
        position, dirty_time = self._dirty_since.get(channel, (None, now))
        if position != channel.checkpoint_position:
            _, dirty_time = self._dirty_since[channel] = channel.checkpoint_position, now
        if log is None:
            return False
        has_garbage = channel.discard_position > channel.checkpoint_position
        stored_bytes, state = channel.stored_bytes, channel.state
        is_worthwhile = (
            has_garbage
            or stored_bytes <= _SMALL_CHANNEL_BYTES
            or log.log_bytes >= _MAX_LOG_RATIO * (state.memory.nbytes + state.table.nbytes)
        )
        return (
            channel in self._retry_times
            or (has_garbage and log.is_full)
            or (is_worthwhile and now - dirty_time >= policy.seconds)
            or channel.replay_seconds >= policy.replay_seconds
            or log.log_bytes >= max(policy.log_bytes, stored_bytes)
        )
