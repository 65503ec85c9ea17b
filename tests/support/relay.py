"""A TCP relay on loopback that simulates a network partition."""

import socket
import threading
from contextlib import suppress

from tests.support.listener import Listener


class Relay(Listener):
    """Forwards connections to `port` on loopback."""

    def __init__(self, port):
        super().__init__()
        self._upstream = ("127.0.0.1", port)
        self._connected = threading.Event()
        self._connected.set()
        self._reset_count = 0

    def disconnect(self):
        """Stop forwarding. Data stays buffered, and neither peer receives an error."""
        self._connected.clear()

    def reconnect(self, discard_buffered=False):
        """Resume forwarding. With `discard_buffered`, close the connections that hold data."""
        self._reset_count += discard_buffered
        self._connected.set()

    def __exit__(self, *_):
        super().__exit__()
        self.reconnect()

    def handle_connection(self, client):
        self._connected.wait()
        with client, suppress(OSError), socket.create_connection(self._upstream) as server:
            reverse = threading.Thread(target=self._copy_stream, args=[server, client], daemon=True)
            reverse.start()
            self._copy_stream(client, server)
            reverse.join()

    def _copy_stream(self, source, sink):
        initial_reset_count = self._reset_count
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._connected.wait()
                if self._reset_count != initial_reset_count:
                    break
                sink.sendall(data)
        self._connected.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
