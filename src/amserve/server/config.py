"""Server configuration."""

from dataclasses import dataclass, field
from pathlib import Path

from amserve.cluster.config import ClusterConfig

# Used only beside the default `listen`, so that several servers on one machine do not conflict.
DEFAULT_HTTP_ADDRESS = "127.0.0.1:50080"


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Each field is the `amserve serve` flag of the same name, in bytes or seconds."""

    data: Path | None = None  # None keeps everything in memory
    listen: str = "127.0.0.1:50051"
    http: str | None = None
    http_allowed_host: tuple[str, ...] = ()
    metrics: str | None = "127.0.0.1:9464"
    api_key: tuple[str, ...] = field(default=(), repr=False)
    read_only_key: tuple[str, ...] = field(default=(), repr=False)
    keys_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_anonymous: bool = False
    max_memory: int | None = None
    max_streams: int = 1024
    max_pending: int = 1024
    max_connections: int = 4096
    checkpoint_seconds: float = 300.0
    grace: float = 20.0
    cluster: ClusterConfig | None = None  # replaces `data`

    @property
    def has_api_keys(self) -> bool:
        return bool(self.api_key or self.read_only_key or self.keys_file)
