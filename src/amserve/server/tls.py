"""The TLS credentials of both listeners, which are reloaded when their files change."""

import logging
import ssl
import threading
from pathlib import Path

import grpc

from amserve.api.errors import InvalidArgument
from amserve.server.config import ServerConfig

logger = logging.getLogger(__name__)


def load_certificates(config: ServerConfig) -> CertificateLoader | None:
    """Return a loader of the TLS files in `config`, or None if it names none.

    Raises:
        InvalidArgument: A file is missing or invalid, or the key does not match the certificate.
    """
    cert, key, client_ca = config.tls_cert, config.tls_key, config.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    try:
        return CertificateLoader(cert, key, client_ca)
    except OSError as error:
        raise InvalidArgument(f"cannot use the TLS files: {error}") from None


class CertificateLoader:
    """Holds the last valid contents of the PEM files, and rereads them before each handshake.

    Args:
        cert: The server's certificate chain.
        key: Its private key.
        client_ca: The authority whose certificates clients must present, or None.
    """

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._paths = cert, key, client_ca
        self._lock = threading.Lock()  # gRPC reloads from its own threads
        self._last_contents: list[bytes] = []
        self._load_if_changed()

    def get_ssl_context(self) -> ssl.SSLContext:
        """Return the context for a new HTTP connection."""
        self._reload()
        return self._ssl_context

    def create_grpc_credentials(self) -> grpc.ServerCredentials:
        """Return credentials that follow the files."""
        current = self._grpc_configuration

        def fetch_configuration() -> grpc.ServerCertificateConfiguration | None:
            nonlocal current
            self._reload()
            previous, current = current, self._grpc_configuration
            return None if current is previous else current

        return grpc.dynamic_ssl_server_credentials(
            current,
            fetch_configuration,  # type: ignore[arg-type]
            self._paths[2] is not None,
        )

    def _reload(self) -> None:
        try:
            with self._lock:
                self._load_if_changed()
        except OSError as error:
            logger.warning("invalid TLS files; keeping the old certificate: %s", error)

    def _load_if_changed(self) -> None:
        contents = [path.read_bytes() if path else b"" for path in self._paths]
        if contents == self._last_contents:
            return
        self._last_contents, (cert, key, client_ca) = contents, self._paths
        # This also validates the files, which gRPC would report only as a bind failure.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        cert_pem, key_pem, client_ca_pem = contents
        self._ssl_context = context
        self._grpc_configuration = grpc.ssl_server_certificate_configuration(
            [(key_pem, cert_pem)], client_ca_pem or None
        )
