"""A grpcio echo stream: the lower bound on the latency of a call over gRPC."""

import asyncio
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import uvloop


@contextmanager
def run_echo_server() -> Iterator[str]:
    """Yield the address of an echo server subprocess, which exits when its stdin closes."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"127.0.0.1:{int(process.stdout.readline())}"


@contextmanager
def connect_echo(address: str) -> Iterator[Callable[[bytes], bytes]]:
    """Yield a function that sends a nonempty message to `address` and returns the response."""
    requests = queue.SimpleQueue[bytes]()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        responses = channel.stream_stream("/bare/Echo")(iter(requests.get, b""))

        def echo_message(message: bytes) -> bytes:
            requests.put(message)
            return next(responses)

        yield echo_message
        requests.put(b"")


async def _serve_until_eof() -> None:
    async def echo_stream(_: Any, context: Any) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(message)

    server = grpc.aio.server()
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo_stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", methods)])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    uvloop.run(_serve_until_eof())
