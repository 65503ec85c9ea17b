"""HTTP over plain sockets. Responses are parsed by the standard library."""

import http.client
import json
import socket
import struct
from typing import NamedTuple

WRITE_KEY, READ_KEY = "write-key-123", "read-key-1234"
JSON, PROTO = "application/json", "application/proto"
STREAM_JSON, STREAM_PROTO = "application/connect+json", "application/connect+proto"


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def parse_json(self):
        return json.loads(self.body)

    def get_error_info(self):
        return self.parse_json()["details"][0]["debug"]

    def split_frames(self):
        """Return the messages of a streaming response, and its parsed end-of-stream message."""
        frames, offset = [], 0
        while offset < len(self.body):
            flags, length = struct.unpack_from(">BI", self.body, offset)
            frames.append((flags, self.body[offset + 5 : offset + 5 + length]))
            offset += 5 + length
        assert [flags for flags, _ in frames] == [0] * (len(frames) - 1) + [2]
        return [data for _, data in frames[:-1]], json.loads(frames[-1][1])


def encode_frame(data, flags=0):
    return struct.pack(">BI", flags, len(data)) + data


def encode_chunks(*chunks):
    return b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (*filter(None, chunks), b""))


def encode_request(method, body=b"", content_type=JSON, **headers):
    """Return a POST to `method`, such as "Data/Count". A header that is None is left out."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    length = None if "transfer_encoding" in headers else len(body)
    defaults = {"host": "127.0.0.1", "content_type": content_type, "content_length": length}
    lines = [f"POST /amserve.v1.{method} HTTP/1.1"]
    for name, value in (defaults | headers).items():
        lines += [f"{name.replace('_', '-')}: {value}"] * (value is not None)
    return "\r\n".join([*lines, "", ""]).encode() + body


class _SharedReader:
    """Lets consecutive `HTTPResponse` objects read from one buffered file."""

    def __init__(self, file):
        self._file = file

    def __getattr__(self, name):
        return getattr(self._file, name)

    def makefile(self, _):
        return self

    def close(self):
        pass

    flush = close


class RawClient:
    """One connection to the server at `url`, with TLS if given an `ssl_context`."""

    def __init__(self, url, ssl_context=None):
        host, _, port = url.partition("://")[2].rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_hostname=host)
        self.reader = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.reader.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read_response(self):
        response = http.client.HTTPResponse(_SharedReader(self.reader))
        response.begin()
        return Response(response.status, response.headers, response.read())

    def post(self, *arguments, **headers):
        return self.send(encode_request(*arguments, **headers)).read_response()

    def call(self, method, body, **headers):
        """Return the parsed reply of a unary JSON call that must succeed."""
        response = self.post(method, body, **headers)
        assert response.status == 200, response.body
        return response.parse_json()

    def wait_for_close(self):
        """Return whether the server closes the connection without sending anything more."""
        try:
            return self.reader.read(1) == b""
        except ConnectionResetError:
            return True
