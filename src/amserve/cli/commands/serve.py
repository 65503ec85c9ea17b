"""`amserve serve`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import click

from amserve.cli.flags import EXISTING_FILE, Decorator, create_env_option
from amserve.cluster.config import ClusterConfig
from amserve.server.config import DEFAULT_HTTP_ADDRESS, ServerConfig

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmg]i?|)b?", text.lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a size such as 512Mi or 4Gi")
    return int(float(match[1]) * _BYTES[match[2]])


def _config_option(flag: str, help_text: str, **attributes: Any) -> Decorator:
    """Return an option whose default is the ServerConfig or ClusterConfig field of that name."""
    name = flag.removeprefix("--").replace("-", "_")
    if default := getattr(ServerConfig, name, None) or getattr(ClusterConfig, name, None):
        attributes["default"] = default
    return create_env_option(flag, help_text, **attributes)


@click.command()
@_config_option("--data", "Data directory.", type=click.Path(path_type=Path), default="data")
@_config_option("--in-memory", "Persist nothing; data is lost at shutdown.", is_flag=True)
@_config_option("--listen", "gRPC address. Port 0 selects a free port.", metavar="HOST:PORT")
@_config_option(
    "--http",
    f"HTTP address, or 'off'.  [default: {DEFAULT_HTTP_ADDRESS} if --listen is at its default]",
    metavar="HOST:PORT",
)
@_config_option(
    "--http-allowed-host",
    "Host name that HTTP clients may use without an API key or TLS. Repeatable.",
    multiple=True,
    metavar="NAME",
)
@_config_option("--metrics", "Prometheus exporter address, or 'off'.", metavar="HOST:PORT")
@_config_option("--api-key", "Read-write API key. Repeatable.", multiple=True)
@_config_option("--read-only-key", "Read-only API key. Repeatable.", multiple=True)
@_config_option(
    "--keys-file",
    "TOML file of named keys with roles, reloaded on change and on SIGHUP.",
    type=EXISTING_FILE,
)
@_config_option("--tls-cert", "Server certificate chain (PEM).", type=EXISTING_FILE)
@_config_option("--tls-key", "Server private key (PEM).", type=EXISTING_FILE)
@_config_option("--tls-client-ca", "Require client certificates from this CA.", type=EXISTING_FILE)
@_config_option("--allow-anonymous", "Allow unauthenticated non-loopback clients.", is_flag=True)
@_config_option(
    "--max-memory",
    "Memory limit of all channels, such as 4Gi.  [default: 3/7 of the machine or container]",
    type=_parse_size,
    metavar="SIZE",
)
@_config_option("--max-streams", "Maximum number of open streams.", type=click.IntRange(1))
@_config_option("--max-pending", "Maximum number of pending requests.", type=click.IntRange(1))
@_config_option("--max-connections", "Maximum number of HTTP connections.", type=click.IntRange(1))
@_config_option(
    "--checkpoint-seconds",
    "Maximum checkpoint interval of a modified channel.",
    type=click.FloatRange(0),
)
@_config_option("--grace", "Graceful shutdown timeout in seconds.", type=click.FloatRange(0))
@_config_option("--nats", "Run as a cluster replica on these NATS servers.", metavar="URL,...")
@_config_option("--shard", "Zero-based shard index of this replica.", type=int, default=0)
@_config_option("--shards", "Shard count, fixed for a cluster.", type=click.IntRange(1))
@_config_option("--nats-name", "Prefix of the cluster's stream and subject names.")
@_config_option(
    "--nats-replicas",
    "Replication factor of new streams.  [default: 3 if NATS is a cluster, else 1]",
    type=click.IntRange(1, 5),
)
@_config_option("--nats-user", "NATS user name.")
@_config_option("--nats-password", "NATS password.")
@_config_option("--nats-creds", "NATS credentials file.", type=EXISTING_FILE)
@_config_option("--nats-tls-ca", "Root CA for TLS to NATS.", type=EXISTING_FILE)
@_config_option("--nats-tls-cert", "Client certificate for NATS.", type=EXISTING_FILE)
@_config_option("--nats-tls-key", "Client private key for NATS.", type=EXISTING_FILE)
@_config_option(
    "--nats-allow-unsynced",
    "Start even if NATS may acknowledge writes before they are on disk.",
    is_flag=True,
)
@_config_option(
    "--nats-monitor",
    "Monitoring endpoint of every NATS node, to verify that it syncs each write.",
    metavar="URL,...",
)
@_config_option(
    "--max-staleness",
    "Seconds for which a replica serves reads after losing NATS.",
    type=click.FloatRange(2),
)
@_config_option("--log-format", "Log format.", type=click.Choice(["text", "json"]), default="text")
@_config_option("--log-level", "Log level.", type=click.Choice(["info", "warning"]), default="info")
def serve(in_memory: bool, log_format: str, log_level: str, **settings: Any) -> None:
    """Run the server until SIGTERM or Ctrl-C."""
    from amserve.cli.logs import configure_logs
    from amserve.server import run

    configure_logs(log_format, log_level)
    cluster = {field.name: settings.pop(field.name) for field in dataclasses.fields(ClusterConfig)}
    if cluster["nats"]:
        settings["cluster"] = ClusterConfig(**cluster)
    elif cluster["shard"] or cluster["shards"] > 1:
        raise click.UsageError("--shard and --shards need --nats")
    if in_memory:
        settings["data"] = None
    if settings["http"] is None and settings["listen"] == ServerConfig.listen:
        settings["http"] = DEFAULT_HTTP_ADDRESS
    for name in ("http", "metrics"):
        if settings[name] == "off":
            settings[name] = None
    run.serve(ServerConfig(**settings))
