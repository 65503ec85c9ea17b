"""The HTTP listener for /metrics, and for /healthz and /readyz, which probes use without TLS."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import prometheus_client

from amserve.api.errors import Unavailable
from amserve.server.access import split_address


@contextmanager
def serve_metrics(
    address: str, registry: prometheus_client.CollectorRegistry, is_ready: Callable[[], bool]
) -> Iterator[str]:
    """Serve HTTP in a background thread, and yield the bound HOST:PORT.

    Args:
        address: HOST:PORT to listen on. Port 0 selects a free port.
        registry: The metrics to export.
        is_ready: Returns whether /readyz reports success.
    """
    host, port = split_address(address)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        server, _ = prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise Unavailable(
            f"cannot export metrics on {address}: {error.strerror}; "
            "choose another --metrics address, or 'off'"
        ) from None
    metrics_app: Any = server.get_app()

    def route_request(environ: dict[str, Any], start_response: Any) -> Any:
        path = environ["PATH_INFO"]
        if path not in ("/healthz", "/readyz"):
            return metrics_app(environ, start_response)
        status = "200 OK" if path == "/healthz" or is_ready() else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [status.encode()]

    server.set_app(route_request)
    try:
        yield f"{address.rpartition(':')[0]}:{server.server_port}"
    finally:
        # `shutdown` blocks until the server's next poll, for up to 0.5 s.
        threading.Thread(target=server.shutdown, daemon=True).start()
