"""The options that select a server or a data directory, shared by all client commands."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

import amserve
from amserve.cli.flags import EXISTING_FILE, Command, apply_options, create_env_option

DEFAULT_ADDRESS = "localhost:50051"


@dataclass(frozen=True)
class Target:
    """A server, or a data directory if `data` is set. Picklable, for worker processes."""

    address: str
    settings: dict[str, Any] = field(repr=False)  # keyword arguments of `amserve.connect`
    data: Path | None = None

    def open(self, create: bool = False) -> amserve.Database:
        """Connect, or open the data directory. Only `create` may initialize a new directory."""
        if self.data is None:
            return amserve.connect(self.address, **self.settings)
        if not create and not (self.data / "channels").is_dir():
            raise amserve.NotFound(f"{self.data} is not a data directory; see `amserve create`")
        return amserve.open(self.data)


_DATA_OPTION = create_env_option(
    "--data", "Open this data directory instead of a server.", type=click.Path(), metavar="DIR"
)
# AMSERVE_TLS_CERT and AMSERVE_TLS_KEY configure the server, hence "client" in these names.
_SERVER_OPTIONS = [
    create_env_option(
        "--address",
        f"http(s)://HOST:PORT, or HOST:PORT for gRPC.  [default: {DEFAULT_ADDRESS}]",
        metavar="ADDRESS",
    ),
    create_env_option("--api-key", "API key for the server.", metavar="KEY"),
    create_env_option("--tls", "Use TLS with the public root CAs.", is_flag=True),
    create_env_option("--tls-ca", "Use TLS with this root CA (PEM).", type=EXISTING_FILE),
    create_env_option(
        "--tls-client-cert", "Client certificate for mutual TLS (PEM).", type=EXISTING_FILE
    ),
    create_env_option("--tls-client-key", "Client private key (PEM).", type=EXISTING_FILE),
    create_env_option(
        "--timeout",
        "Timeout of each request.",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
    ),
    create_env_option(
        "--retry-for",
        "How long to retry an unavailable server.",
        type=click.FloatRange(0),
        default=3.0,
        metavar="SECONDS",
    ),
]


def server_options(command: Command) -> Command:
    """Add the connection options, passed to the command as `target`."""

    @functools.wraps(command)
    def invoke_command(**params: Any) -> Any:
        tls_files = [params.pop(f"tls_{name}") for name in ("ca", "client_cert", "client_key")]
        settings = {name: params.pop(name) for name in ("api_key", "tls", "timeout", "retry_for")}
        if any(tls_files):
            settings["tls"] = amserve.TLS(*tls_files)
        if settings["api_key"] and not _is_on_command_line("api_key"):
            # The server reads the same variable as a list of keys.
            settings["api_key"] = next(iter(settings["api_key"].split()), None)
        address, data = params.pop("address"), params.pop("data", None)
        if "" in (address, data):
            raise click.UsageError("--address and --data must not be empty")
        if _is_on_command_line("data") and _is_on_command_line("address"):
            raise click.UsageError("give --address or --data, not both")
        if address and not _is_on_command_line("data"):
            data = None
        target = Target(address or DEFAULT_ADDRESS, settings, Path(data) if data else None)
        return command(target=target, **params)

    return apply_options(invoke_command, _SERVER_OPTIONS)


def target_options(command: Command) -> Command:
    """Add `server_options` and --data. Flags override variables; on a tie, the address wins."""
    return _DATA_OPTION(server_options(command))


def _is_on_command_line(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.COMMANDLINE
