"""A server that restarts in milliseconds, because it is forked from a preloaded interpreter."""

import multiprocessing
import os
from multiprocessing.connection import Connection

from amserve.cli import main
from amserve.memories import KINDS
from tests.support.server import Server

_PRELOADED_MODULES = [
    __name__,
    "amserve.cli.commands.serve",
    "amserve.server.run",
    "structlog",
    *(f"amserve.memories.{kind}" for kind in KINDS),
]


class ForkedServer(Server):
    """Runs `amserve serve` in a fork of a process that has only imported its modules."""

    def spawn_process(self) -> None:
        addresses = ["--listen", self.address, "--metrics", "127.0.0.1:0"]
        self.process = _ForkedProcess(["serve", *addresses, "--log-format", "json", *self.flags])


class _ForkedProcess:
    """The part of `subprocess.Popen` that `Server` uses."""

    def __init__(self, arguments: list[str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED_MODULES)
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            self._process = context.Process(target=_run_command, args=(arguments, writer))
            self._process.start()
            self.stderr = os.fdopen(os.dup(reader.fileno()))
        self.pid = self._process.pid

    def send_signal(self, signal_number: int) -> None:
        if self._process.is_alive():
            os.kill(self.pid, signal_number)

    def wait(self, timeout: float | None = None) -> int | None:
        self._process.join(timeout)
        return self._process.exitcode


def _run_command(arguments: list[str], stderr: Connection) -> None:
    os.dup2(stderr.fileno(), 2)
    main(arguments, prog_name="amserve")
