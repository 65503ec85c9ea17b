"""Fuzz targets. An input may raise AmserveError; any other exception or a crash is a bug."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from amserve.api import messages
from amserve.api.errors import AmserveError
from amserve.engine import reads
from amserve.engine.channel import Channel
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.observer import Observer
from amserve.engine.quota import MemoryQuota
from amserve.engine.record import LogRecord, encode_record
from amserve.engine.serialization import deserialize_state, serialize_state
from amserve.storage.archive import ArrayArchive, decode_archive, encode_archive
from amserve.storage.snapshot import read_snapshot
from amserve.transport.chunking import split_message
from amserve.transport.codecs import REQUEST_CODECS, parse_proto, requests_packed_vectors, to_proto
from amserve.v1 import amserve_pb2 as pb
from tests.stress.fuzz_mutations import DataProvider, mutate_archive, mutate_bytes
from tests.stress.workload import (
    ALL_CASES,
    build_setup_requests,
    generate_valid_write,
    list_commands,
)
from tests.support.kinds import KEY_DIM
from tests.support.reference_model import build_create_request
from tests.support.vectors import generate_unit_rows

_MEMORY_LIMIT_BYTES = 96 << 20
_CUES = generate_unit_rows(5, KEY_DIM)
_CUES[:, -1] = 0  # a valid category
_FILTER = '{"$or":[{"group":{"$gte":2}},{"group":{"$in":[0,"a"]}}]}'


class FuzzTarget:
    """Processes inputs of up to `max_length` bytes."""

    max_length = 48

    def close(self) -> None:
        """Release the target's resources."""

    def generate_seeds(self) -> list[bytes]:
        """Return the initial corpus."""
        raise NotImplementedError

    def try_input(self, data: bytes) -> bool:
        """Process `data`; return False if it was rejected with an AmserveError."""
        try:
            self._process_input(data)
        except AmserveError:
            return False
        return True

    def _process_input(self, data: bytes) -> None:
        raise NotImplementedError


class ChannelTarget(FuzzTarget):
    """Holds a populated channel for each of `ALL_CASES`, with its snapshot and valid writes."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)
        self.engine = EmbeddedEngine()
        self.archives, self.writes = {}, {}
        for name in ALL_CASES:
            setup = build_setup_requests(name)
            # Further writes would complete the refit that the initial stores have started.
            write_count = 1 if len(setup) > 2 else 16
            writes = [generate_valid_write(self.rng, name) for _ in range(write_count)]
            configure, *commands = list_commands(self.rng, name, name)
            for index, write in enumerate([*setup, *writes, configure]):
                write.request_id = str(index)
                self.engine.execute(write)
            self.engine.snapshot(name, self.directory / name)
            document, arrays = serialize_state(self.engine.get_channel(name).state, True)()
            self.archives[name] = ArrayArchive(
                document, {k: np.asarray(v) for k, v in arrays.items()}
            )
            self.writes[name] = [generate_valid_write(self.rng, name) for _ in range(12)]
            self.writes[name] += [configure, *commands]
        self.engine.quota.limit = self.engine.quota.used + _MEMORY_LIMIT_BYTES

    def close(self) -> None:
        self.engine.close()
        self._temporary_directory.cleanup()

    def generate_seeds(self) -> list[bytes]:
        return [self.rng.bytes(24) for _ in range(100)]

    def _exercise_channel(self, channel: Channel, provider: DataProvider) -> None:
        """Read, write and serialize a `channel` that passed validation."""
        name, key_dim = channel.name, channel.state.options.key_dim
        for write in (None, provider.draw_item(self.writes[name])):
            (outcome,) = channel.write([write]) if write else [None]
            if isinstance(outcome, Exception) and not isinstance(outcome, AmserveError):
                raise outcome
            for cue_count in (1, len(_CUES)):
                cues = np.resize(_CUES[:cue_count], (cue_count, key_dim))
                k = provider.draw_item((1, 1, 3))
                where = provider.draw_item((None, _FILTER)) if name.startswith("sparse") else None
                with suppress(AmserveError):
                    channel.recall(messages.RecallRequest(name, cues, k, -1, where=where))
            with suppress(AmserveError):
                channel.read(reads.scan_entries, messages.ScanRequest(name))
        reads.get_info(channel.state, name)
        serialize_state(channel.state, True)()


def _load_channel(name: str, archive: ArrayArchive, limit_bytes: int) -> Channel:
    quota = MemoryQuota(limit_bytes)
    return Channel(name, deserialize_state(archive, quota), None, quota, Observer())


class SnapshotTarget(ChannelTarget):
    """Loads a mutated snapshot."""

    def _process_input(self, data: bytes) -> None:
        provider = DataProvider(data)
        name = provider.draw_item(list(ALL_CASES))
        if provider.draw_int(16):
            archive = mutate_archive(self.archives[name], provider)
        else:
            path = self.directory / "mutated"
            path.write_bytes(mutate_bytes((self.directory / name).read_bytes(), provider, 2000))
            archive = read_snapshot(path)
        self._exercise_channel(_load_channel(name, archive, _MEMORY_LIMIT_BYTES), provider)


class LogTarget(ChannelTarget):
    """Replays a mutated log record."""

    def _process_input(self, data: bytes) -> None:
        provider = DataProvider(data)
        name = provider.draw_item(list(ALL_CASES))
        writes = [provider.draw_item(self.writes[name]) for _ in range(1 + provider.draw_int(2))]
        log_record = LogRecord(writes, 1e9, bool(provider.draw_int(2)), 0)
        log_record.min_score = provider.draw_item((None, 0.5))
        log_record.evictions = provider.draw_item((None, None, {0: [1, 2]}))
        archive = encode_record(log_record)
        if provider.draw_int(4):
            encoded = b"".join(encode_archive(mutate_archive(archive, provider)))
        else:
            encoded = mutate_bytes(b"".join(encode_archive(archive)), provider, 600)
        record, (document, arrays) = decode_archive(encoded), self.archives[name]
        checkpoint = ArrayArchive(document, {key: array.copy() for key, array in arrays.items()})
        channel = _load_channel(name, checkpoint, sys.maxsize)
        channel.replay(channel.state.position + 1, record)
        self._exercise_channel(channel, provider)


class RequestTarget(ChannelTarget):
    """Parses the input as a protobuf `Call` and executes it."""

    max_length = 4096

    def generate_seeds(self) -> list[bytes]:
        requests, recall_options = [messages.ListChannelsRequest("")], {"passes": 2, "effort": 2}
        for name, case in ALL_CASES.items():
            requests += [
                *self.writes[name],
                messages.RecallRequest(name, _CUES[:1]),
                messages.RecallRequest(name, _CUES[:2], 3, 0.5, "tenant", recall_options),
                messages.GetRequest(name, [1, "a", 1 << 70]),
                messages.ScanRequest(name, 1, 2),
                messages.RecallRequest(name, _CUES[:1], where=_FILTER, max_staleness=1),
                messages.CountRequest(name, where=_FILTER, all_scopes=True),
                messages.ListScopesRequest(name),
                messages.SetAliasRequest("alias", name),
                messages.InfoRequest(name),
                messages.CheckpointRequest(name),
                messages.DropRequest(name),
                build_create_request("new", case),
            ]
        return [pb.Call(**{r.verb: to_proto(r)}).SerializeToString() for r in requests]

    def _process_input(self, data: bytes) -> None:
        call = parse_proto(pb.Call, data)
        if (verb := call.WhichOneof("request")) is None:
            raise AmserveError("Call.request is not set")
        request_proto = getattr(call, verb)
        request = REQUEST_CODECS[verb].read(request_proto)
        for chunk, _ in split_message(self.engine.execute(request)):
            to_proto(chunk, requests_packed_vectors(request_proto)).SerializeToString()
        if isinstance(request, messages.MutationRequest):
            self._verify_and_reset(request.channel)

    def _verify_and_reset(self, name: str) -> None:
        """Assert that channel `name` survives serialization, and restore its initial state."""
        engine, archive = self.engine, None
        if engine.aliases.find_target(name):
            engine.execute(messages.DropAliasRequest(name))
        elif channel := engine.find_open_channel(name):
            cues = np.resize(_CUES, (2, channel.state.options.key_dim))
            with suppress(AmserveError):
                channel.recall(messages.RecallRequest(name, cues))
            archive = channel.run_exclusive(lambda: serialize_state(channel.state, True))()
            engine.execute(messages.DropRequest(name))
        if name in ALL_CASES:
            engine.restore(messages.RestoreRequest(name), self.directory / name)
        try:
            if archive:
                deserialize_state(archive, MemoryQuota(sys.maxsize))
        except AmserveError as error:
            raise AssertionError(f"channel {name!r} cannot be loaded after a write") from error
