"""A proxy on loopback that delivers requests and drops their responses."""

import socket
import threading
from contextlib import suppress

from tests.support.listener import Listener

# An HTTP/2 frame header starts with a 3-byte payload length and a 1-byte type (RFC 9113, 4.1).
_FRAME_HEADER_SIZE = 9
_DATA_FRAME = 0


class ResponseDroppingProxy(Listener):
    """Closes the connection instead of forwarding a response, while `pending_drops` > 0.

    It speaks HTTP/1.1 if `server_address` starts with http://, and otherwise HTTP/2.

    Attributes:
        pending_drops: Number of upcoming responses to drop.
        drop_count: Number of responses dropped so far.
        on_drop: Callback that runs after each drop, before the connection closes.
    """

    def __init__(self, server_address):
        super().__init__()
        self._is_http1 = server_address.startswith("http://")
        if self._is_http1:
            self.address = f"http://{self.address}"
        host, port = server_address.removeprefix("http://").rsplit(":", 1)
        self._upstream = (host, int(port))
        self.pending_drops = 0
        self.drop_count = 0
        self.on_drop = lambda: None

    def handle_connection(self, client):
        with client, suppress(OSError), socket.create_connection(self._upstream) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_forward_requests, args=[client, server], daemon=True).start()
            try:
                read_responses = _read_http1_data if self._is_http1 else _read_http2_frames
                for data, is_response in read_responses(server):
                    if is_response and self.pending_drops:
                        self.pending_drops -= 1
                        self.drop_count += 1
                        self.on_drop()
                        return
                    client.sendall(data)
            finally:
                _close_sockets(client, server)


def _read_http2_frames(server):
    """Yield each frame from `server`, and whether it carries a response message."""
    with server.makefile("rb") as frames:
        while len(header := frames.read(_FRAME_HEADER_SIZE)) == _FRAME_HEADER_SIZE:
            payload = frames.read(int.from_bytes(header[:3]))
            yield header + payload, header[3] == _DATA_FRAME and bool(payload)


def _read_http1_data(server):
    """Yield the data from `server`, and whether it has more than the head of a stream.

    The server sends that head before it executes the call.
    """
    while data := server.recv(1 << 16):
        yield data, not data.endswith(b"chunked\r\n\r\n")


def _forward_requests(client, server):
    with suppress(OSError):
        while data := client.recv(1 << 16):
            server.sendall(data)
    _close_sockets(client, server)


def _close_sockets(*connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
