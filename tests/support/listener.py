"""A thread-per-connection TCP server on loopback."""

import socket
import threading
from contextlib import suppress


class Listener:
    """Accepts connections on an ephemeral port for the duration of a `with` block."""

    def __init__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"

    def handle_connection(self, client):
        """Serve the accepted socket `client`. Runs in its own thread."""
        raise NotImplementedError

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                threading.Thread(target=self.handle_connection, args=[client], daemon=True).start()
