"""The top-level command group, and the mapping from errors to exit codes."""

import os
import sys
from importlib import import_module
from typing import Any

import click

from amserve.api import errors
from amserve.cli.output import print_note

# The module of each command, imported only when that command runs or is listed.
COMMAND_MODULES = {
    "serve": "serve",
    "health": "health",
    **dict.fromkeys(("create", "list", "info", "drop"), "channels"),
    **dict.fromkeys(("store", "train"), "write"),
    "recall": "recall",
    **dict.fromkeys(("get", "scan", "count", "scopes", "delete"), "entries"),
    **dict.fromkeys(("update", "drop-scope", "drop-label", "rename-label"), "edit"),
    **dict.fromkeys(("configure", "calibrate"), "edit"),
    **dict.fromkeys(("snapshot", "restore", "checkpoint"), "channels"),
    **dict.fromkeys(("set-alias", "drop-alias", "aliases", "backup", "restore-backup"), "database"),
    "evaluate": "evaluate",
    "loadtest": "loadtest",
    "demo": "demo",
}

# Any other error exits with 1. click also exits with 2 on a usage error.
EXIT_CODES: dict[type[BaseException], int] = {
    errors.InvalidArgument: 2,
    errors.NotFound: 3,
    errors.AlreadyExists: 4,
    errors.CapacityExceeded: 5,
    errors.CorruptData: 6,
    errors.Unavailable: 7,
    errors.Unauthenticated: 8,
    errors.PermissionDenied: 8,
    # 128 + the number of SIGINT and of SIGPIPE, as a shell reports them.
    KeyboardInterrupt: 130,
    BrokenPipeError: 141,
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_MODULES:
            return None
        module = import_module(f"{__package__}.commands.{COMMAND_MODULES[cmd_name]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (errors.AmserveError, OSError, KeyboardInterrupt) as error:
            sentences = getattr(error, "__notes__", [])
            if isinstance(error, BrokenPipeError):
                # Python flushes standard output again at exit, which would raise again.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            elif isinstance(error, KeyboardInterrupt):
                sentences.insert(0, "Interrupted.")
            else:
                period = "." if sentences and not str(error).endswith("?") else ""
                sentences.insert(0, f"Error: {error}{period}")
            if sentences:
                print_note(" ".join(sentences))
            codes = (code for cls, code in EXIT_CODES.items() if isinstance(error, cls))
            ctx.exit(next(codes, 1))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="amserve")
def main() -> None:
    """An associative memory that learns while it serves.

    Commands use the server at --address, or the data directory given by --data.

    Exit codes: 2 invalid input, 3 not found, 4 already exists, 5 capacity exceeded, 6 corrupt data,
    7 unavailable, 8 not authorized, 9 load test failed, 130 interrupted, 1 any other error.
    """
