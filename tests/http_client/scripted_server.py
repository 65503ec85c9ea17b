"""A loopback HTTP server whose responses a test supplies."""

import http.client
import queue
from contextlib import suppress

from amserve.v1 import amserve_pb2 as pb
from tests.support.listener import Listener


def format_response(body=b"", status=200, content_type="application/proto"):
    head = f"HTTP/1.1 {status} X\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def format_count(count):
    return format_response(pb.CountReply(count=count).SerializeToString())


class ScriptedServer(Listener):
    """Lists no channels, and sends `respond(path, body)` for any other request.

    The result of `respond` is bytes, or None to close the connection.

    Attributes:
        requests: The path and the body of each request that was passed to `respond`.
        disconnections: Receives one item for each connection that has ended.
    """

    def __init__(self, respond):
        super().__init__()
        self.url, self.respond = f"http://{self.address}", respond
        self.requests, self.disconnections = [], queue.SimpleQueue()

    def handle_connection(self, client):
        with client, client.makefile("rb") as stream, suppress(OSError):
            while request_line := stream.readline():
                path = request_line.split()[1].decode()
                body = stream.read(int(http.client.parse_headers(stream)["Content-Length"] or 0))
                response = format_response()
                if not path.endswith("/Channels"):
                    self.requests.append((path, body))
                    response = self.respond(path, body)
                if response is None:
                    break
                client.sendall(response)
                if response.startswith(b"HTTP/1.0"):
                    break
        self.disconnections.put(None)
