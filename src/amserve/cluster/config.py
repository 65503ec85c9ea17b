"""The settings of a replica. `amserve serve` has a flag for each field."""

from dataclasses import dataclass, field
from pathlib import Path

from amserve.api.errors import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """How a replica reaches its shard.

    Attributes:
        nats: Comma-separated NATS URLs, which may contain a password.
        shard: Index of this replica's shard.
        shards: Number of shards in the cluster.
        nats_name: Prefix of the cluster's streams and subjects.
        nats_replicas: Replication factor of new streams; by default 3, or 1 on a single node.
        nats_user: NATS user name.
        nats_password: That user's password.
        nats_creds: NATS credentials file.
        nats_tls_ca: PEM file of the CA that signs the NATS servers' certificates.
        nats_tls_cert: PEM file of the client certificate.
        nats_tls_key: PEM file of its private key.
        max_staleness: Seconds that the replica may lag before it stops serving.
        nats_allow_unsynced: Whether to start if NATS may acknowledge unsynced writes.
        nats_monitor: Comma-separated monitoring URLs of the NATS nodes.
    """

    nats: str = field(repr=False)
    shard: int = 0
    shards: int = 1
    nats_name: str = "amserve"
    nats_replicas: int | None = None
    nats_user: str | None = None
    nats_password: str | None = field(default=None, repr=False)
    nats_creds: Path | None = None
    nats_tls_ca: Path | None = None
    nats_tls_cert: Path | None = None
    nats_tls_key: Path | None = None
    max_staleness: float = 15.0
    nats_allow_unsynced: bool = False
    nats_monitor: str | None = None

    @property
    def monitor_urls(self) -> list[str]:
        """The URLs in `nats_monitor`."""
        return [url.strip().rstrip("/") for url in (self.nats_monitor or "").split(",") if url]

    def __post_init__(self) -> None:
        for url in self.monitor_urls:
            if not url.startswith(("http://", "https://")):
                raise InvalidArgument(
                    f"--nats-monitor must list URLs such as http://nats-0:8222, got {url!r}",
                    argument="nats_monitor",
                )
        if not 0 <= self.shard < self.shards:
            raise InvalidArgument(
                f"--shard must be from 0 to {self.shards - 1}, got {self.shard}",
                argument="shard",
                limit=self.shards - 1,
            )
        if not (self.nats_name.isascii() and self.nats_name.replace("-", "").isalnum()):
            raise InvalidArgument(
                f"--nats-name must be letters, digits and hyphens, got {self.nats_name!r}",
                argument="nats_name",
            )
        if (self.nats_tls_cert is None) != (self.nats_tls_key is None):
            raise InvalidArgument("--nats-tls-cert and --nats-tls-key must be given together")
