"""Fuzz targets for the parsers of untrusted text: filters, the keys file, HTTP and JSON."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np

import amserve
from amserve.api import messages
from amserve.api.errors import InvalidArgument
from amserve.kernels.recall_wire import decode_recall_request
from amserve.server.config import ServerConfig
from amserve.server.http import json_codec
from amserve.server.http.body import ChunkedDecoder, LengthDecoder
from amserve.server.http.request_head import HeadParser
from amserve.server.http.responses import encode_error_response
from amserve.server.keys import ApiKeys
from amserve.transport.codecs import REQUEST_CODECS, parse_proto, to_proto
from amserve.transport.error_codec import encode_error
from amserve.v1 import amserve_pb2 as pb
from tests.stress.fuzz_targets import FuzzTarget
from tests.support.filter_oracle import passes_filter

_VALUES = (None, -1, 0, 1, 2.5, 2**53 + 1, 2**64 - 1, "", "1", "x", True, False, [], ["x", "1"])
_METADATA = [
    {name: value for name, value in (("a", a), ("b", b)) if value is not None}
    for a in _VALUES
    for b in _VALUES[::3]
]
_FILTERS = (
    {"a": 1, "b": "x"},
    {"a": {"$gt": 0.5, "$lte": 2**53}},
    {"$or": [{"a": {"$in": [1, "x", True]}}, {"$and": [{"b": {"$exists": False}}]}]},
    {"a": {"$nin": [0]}, "b": {"$ne": -1e3}},
)


class FilterTarget(FuzzTarget):
    """Selects entries with the input as `where`, and compares them with `passes_filter`."""

    max_length = 256

    def __init__(self) -> None:
        self._db = amserve.open()
        self._keys = np.eye(len(_METADATA), dtype=np.float32)
        channel = self._db.create("c", "sparse", key_dim=len(_METADATA))
        channel.store(self._keys, ids=range(len(_METADATA)), metadata=_METADATA)

    def close(self) -> None:
        self._db.close()

    def generate_seeds(self) -> list[bytes]:
        return [json.dumps(where).encode() for where in _FILTERS]

    def _process_input(self, data: bytes) -> None:
        where, execute = data.decode(errors="replace"), self._db._backend.execute
        scanned_ids = execute(messages.ScanRequest("c", where=where)).ids
        document = json.loads(where)
        expected = [row for row, item in enumerate(_METADATA) if passes_filter(item, document)]
        assert sorted(scanned_ids) == expected
        request = messages.RecallRequest("c", self._keys[:1], len(_METADATA), -1, where=where)
        assert set(execute(request).ids) - {None} == set(expected)


class KeysFileTarget(FuzzTarget):
    """Loads the input as a keys file, and matches a channel against the grants of its key."""

    max_length = 512

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory()
        self._path = Path(self._directory.name, "keys.toml")

    def close(self) -> None:
        self._directory.cleanup()

    def generate_seeds(self) -> list[bytes]:
        table = f'[[keys]]\nname = "a"\nsha256 = "{hashlib.sha256(b"key").hexdigest()}"\n'
        grants = ('role = "read"', 'role = "admin"\nchannels = ["[a-c]*", "?"]\nscopes = ["x", 1]')
        return [f"{table}{text}\n".encode() for text in grants]

    def _process_input(self, data: bytes) -> None:
        self._path.write_bytes(data)
        keys = ApiKeys(ServerConfig(keys_file=self._path))
        keys.get_key(keys.authenticate([("authorization", "Bearer key")])).grants_channel("a-b")


class HttpTarget(FuzzTarget):
    """Parses the input as an HTTP request for a recall, with the kernel and with protobuf."""

    max_length = 1024

    def __init__(self) -> None:
        self._parser = HeadParser(ApiKeys(ServerConfig()), ["localhost"])

    def generate_seeds(self) -> list[bytes]:
        request = messages.RecallRequest("c", np.ones((1, 3), np.float32), 2, 0.5, "a", None, "{}")
        body = to_proto(request).SerializeToString()
        head = b"POST /amserve.v1.Data/Recall HTTP/1.1\r\nHost: localhost:1\r\n"
        head += b"Content-Type: application/proto\r\n"
        return [
            b"%bConnect-Timeout-Ms: 5\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body),
            b"%bConnection: upgrade\r\nUpgrade: h2c\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"%x;a=b\r\n%b\r\n0\r\nA: b\r\n\r\n" % (head, len(body), body),
        ]

    def _process_input(self, data: bytes) -> None:
        head_bytes, separator, remainder = data.partition(b"\r\n\r\n")
        head = self._parser.parse_head(head_bytes + (separator or b"\r\n\r\n"))
        if head.error:
            encode_error_response(head.error, head.error_status)
            raise head.error
        length, buffer = head.content_length, bytearray(remainder)
        decoder = ChunkedDecoder() if length is None else LengthDecoder(length)
        body = b"".join(iter(lambda: decoder.take_data(buffer), b""))
        if actual := decode_recall_request(body, messages.RecallRequest):
            expected = REQUEST_CODECS["recall"].read(pb.RecallRequest.FromString(body))
            assert repr(actual) == repr(expected)
        else:
            parse_proto(pb.RecallRequest, body)


class JsonTarget(FuzzTarget):
    """Parses the input as a JSON `Call`, converts it to a request and encodes it again."""

    max_length = 512

    def generate_seeds(self) -> list[bytes]:
        columns = {"ids": ["a", 1 << 70], "metadata": [{"a": 1}, None], "ttl": [1, "Infinity"]}
        calls = {
            "store": {"keys": [[1, 2], [3, 4e5]], "payloads": {"items": ["YQ==", ""]}} | columns,
            "recall": {"cues": [1, "NaN"], "scope": 1, "where": _FILTERS[2], "options": {"a": 2}},
            "train": {"keys": {"packed": "AACAPw==", "dim": 1}, "labels": {"numbers": ["1"]}},
            "create": {"kind": "chain", "options": {"stages": [{"kind": "elm"}], "seed": None}},
            "calibrate": {"cues": [[1]], "labels": [None], "maxError": 0.5},
            "renameLabel": {"label": {"text": "a"}, "new_label": "b"},
        }
        return [json.dumps({verb: {"channel": "c"} | calls[verb]}).encode() for verb in calls]

    def _process_input(self, data: bytes) -> None:
        try:
            call = json_codec.parse_json(pb.Call, data)
            if verb := call.WhichOneof("request"):
                REQUEST_CODECS[verb].read(getattr(call, verb))
        except InvalidArgument as error:
            encode_error(error)
            raise
        json_codec.encode_json(call)
