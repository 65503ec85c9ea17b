"""Connections below the public API, and a server that keeps its port across restarts."""

import socket
import sys
from contextlib import closing, contextmanager

import grpc

from amserve.transport import factory
from amserve.transport.grpc_options import get_client_options
from tests.support.server import Server


def open_connection(address, **settings):
    assert address.removeprefix("http://").startswith("127.0.0.1:"), address
    return closing(factory.open_connection(address, settings))


def open_grpc_channel(address):
    return grpc.insecure_channel(address, get_client_options(can_fail_over=False))


@contextmanager
def run_restartable_server(data_directory):
    """Yield a running server whose port stays reserved while it is down."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        server = Server(data_directory)
        server.address = f"127.0.0.1:{reservation.getsockname()[1]}"
        if sys.platform != "linux":  # elsewhere the reservation would block the server's bind
            reservation.close()
        with server:
            yield server
