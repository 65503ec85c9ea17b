"""Recovery of a channel from its SQLite log, with protection against crash loops."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from amserve.api.errors import CorruptData, Unavailable
from amserve.engine.channel import Channel
from amserve.engine.observer import Observer
from amserve.engine.quota import MemoryQuota
from amserve.engine.serialization import deserialize_state
from amserve.storage.disk_space import DiskSpace
from amserve.storage.sqlite_log import SqliteLog

# One unfinished recovery is probably a restart. From this many on, a subprocess tries it first.
_MAX_FAILED_RECOVERIES = 2


def recover_channel(
    name: str, log: SqliteLog, quota: MemoryQuota, observer: Observer, scratch_directory: Path
) -> Channel:
    """Load the checkpoint and replay the log, even if the channel exceeds `quota`."""
    is_suspect = log.count_failed_recoveries() >= _MAX_FAILED_RECOVERIES
    if is_suspect and (signal_number := _probe_in_subprocess(log.directory, scratch_directory)):
        raise CorruptData(f"recovery kills the process with signal {signal_number}; out of memory?")
    with log.track_recovery():
        channel = _replay_log(name, log, quota, observer, scratch_directory)
    log.finish_recovery(channel.checkpoint_position, channel.state.position)
    return channel


def _replay_log(
    name: str, log: SqliteLog, quota: MemoryQuota, observer: Observer, scratch_directory: Path
) -> Channel:
    with log.open_checkpoint() as archive:
        state = deserialize_state(archive, MemoryQuota(sys.maxsize), 0, scratch_directory)
    del archive
    channel = Channel(name, state, log, quota, observer)
    try:
        for position, record in log.read_records(state.position):
            channel.replay(position, record)
    except BaseException:
        channel.close(Unavailable(f"channel {name!r} failed to load"))
        raise
    return channel


def _probe_in_subprocess(*directories: Path) -> int:
    """Return the signal that kills a subprocess as it loads the channel, or 0."""
    command: list[str | Path] = [
        sys.executable,
        "-c",
        f"import {__name__} as m; m._run_probe()",
        *directories,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        return max(-child.wait(), 0)


def _run_probe() -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)  # returns when the parent's end of the pipe closes
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    directory, scratch_directory = map(Path, sys.argv[1:])
    log = SqliteLog(directory, DiskSpace(scratch_directory / "unused"), lambda _: None)
    _replay_log("probe", log, MemoryQuota(0), Observer(), scratch_directory)
