"""Server startup and graceful shutdown."""

import asyncio
import gc
import importlib.util
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from amserve import kernels
from amserve.api.errors import InvalidArgument
from amserve.engine.engine import Engine
from amserve.engine.local_log import LocalLog
from amserve.engine.log import DatabaseLog
from amserve.engine.maintenance import CheckpointPolicy
from amserve.runtime import allocator
from amserve.server import access, tls
from amserve.server.admission import AdmissionController
from amserve.server.authorization import Authorizer
from amserve.server.config import ServerConfig
from amserve.server.dispatch import Dispatcher
from amserve.server.exporter import serve_metrics
from amserve.server.grpc_handlers import GrpcHandlers
from amserve.server.http.handler import ConnectHandler
from amserve.server.http.listener import DESCRIPTOR_SHARE, HttpListener
from amserve.server.http.request_head import HeadParser
from amserve.server.keys import ApiKeys
from amserve.server.metrics import Metrics, StateCollector
from amserve.server.services import Services
from amserve.transport.grpc_options import SERVER_OPTIONS
from amserve.v1 import amserve_pb2 as pb

_SERVICE_NAMES = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
_HEALTH_POLL_SECONDS = 0.25
_HEAP_TRIM_SECONDS = 5.0
_DROP_POLL_SECONDS = 1.0
# A request takes the GIL about ten times, and waits this long each time if a worker runs Python.
_GIL_SWITCH_SECONDS = 0.0005

logger = logging.getLogger(__name__)


def serve(config: ServerConfig) -> None:
    """Serve with the settings in `config` until SIGTERM or SIGINT.

    During recovery either signal kills the process at once, which loses no data.
    """

    async def main() -> None:
        stop_event = asyncio.Event()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # A closed terminal or a log rotation sends SIGHUP, whose default action is to terminate.
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGHUP, logger.info, "ignoring SIGHUP; send SIGTERM to stop the server"
        )
        trim_task = asyncio.create_task(_trim_heap_periodically())
        async with run_server(config, handles_signals=True) as log_fields:
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
            # Otherwise each full collection would traverse every imported module.
            gc.freeze()
            logger.info("serving", extra=log_fields)
            await stop_event.wait()
            trim_task.cancel()
            logger.info("stopping")

    allocator.configure_server_allocator()
    # Each HTTP connection takes a file descriptor, and the usual soft limit is 1,024.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if config.http and soft_limit < (needed_limit := DESCRIPTOR_SHARE * config.max_connections):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed_limit, hard_limit), hard_limit))
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    uvloop.run(main())


@asynccontextmanager
async def run_server(
    config: ServerConfig, handles_signals: bool = False
) -> AsyncIterator[dict[str, object]]:
    """Run a server for the duration of the block.

    Args:
        config: The server's settings.
        handles_signals: Whether SIGHUP reloads the keys file. Needs the main thread.

    Yields:
        The fields of the "serving" log line, including the bound `address`, once every channel is
        recovered and requests are accepted.
    """
    api_keys, server = ApiKeys(config), grpc.aio.server(options=SERVER_OPTIONS)
    addresses = access.resolve_listen_addresses(config)
    http_addresses = access.resolve_listen_addresses(config, "http") if config.http else []
    certificates = tls.load_certificates(config)
    if (
        config.has_api_keys
        and not certificates
        and access.is_exposed([*addresses, *http_addresses])
    ):
        logger.warning("without TLS, API keys and data cross the network in the clear")
    metrics, log = Metrics() if config.metrics else None, _create_log(config)
    shutdown: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def is_ready() -> bool:
        return not shutdown.done() and log.is_ready

    async with AsyncExitStack() as stack:
        policy = CheckpointPolicy(seconds=config.checkpoint_seconds)
        engine = await asyncio.to_thread(Engine, log, config.max_memory, policy, metrics)
        stack.push_async_callback(asyncio.to_thread, engine.close)
        max_pending_bytes = engine.quota.limit // 3
        admission = AdmissionController(config.max_streams, config.max_pending, max_pending_bytes)
        dispatcher = Dispatcher(engine, admission, metrics)
        stack.push_async_callback(asyncio.to_thread, dispatcher.close)

        if config.keys_file:
            stack.callback(asyncio.create_task(api_keys.watch_file()).cancel)
            if handles_signals:
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, api_keys.reload_file)
        services = Services(dispatcher, Authorizer(api_keys, engine), shutdown)
        server.add_generic_rpc_handlers(GrpcHandlers(services).build_handlers())
        health_servicer = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
        await _set_health_status(health_servicer, is_ready())
        stack.callback(asyncio.create_task(_watch_readiness(health_servicer, is_ready)).cancel)
        service_names = [*_SERVICE_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(service_names, server)

        address = _bind_grpc(server, config.listen, addresses, certificates)
        log_fields: dict[str, object] = {"address": address, "http": None, "metrics": None}
        sockets: list[socket.socket] = []
        if config.http:
            sockets, log_fields["http"] = access.bind_sockets(config.http, http_addresses)
            for server_socket in sockets:
                stack.enter_context(server_socket)
        http_listener = HttpListener(
            HeadParser(api_keys, _list_allowed_hosts(config)),
            ConnectHandler(services, is_ready),
            certificates,
            config.max_connections,
        )
        if metrics and config.metrics:
            metrics.registry.register(StateCollector(engine, admission, http_listener, api_keys))
            if log.is_shared:
                stack.callback(asyncio.create_task(_follow_drops(metrics, engine)).cancel)
            exporter = serve_metrics(config.metrics, metrics.registry, is_ready)
            log_fields["metrics"] = stack.enter_context(exporter)
        if config.cluster:
            log_fields["shard"] = config.cluster.shard
        else:
            log_fields["data"] = config.data and str(config.data)
        log_fields |= {"channels": len(engine.list_open_channels()), "simd": kernels.VARIANT}
        await server.start()
        http_listener.start(sockets)
        try:
            yield log_fields
        finally:
            await health_servicer.enter_graceful_shutdown()
            shutdown.set_result(None)
            await asyncio.gather(server.stop(config.grace), http_listener.stop(config.grace))


def _bind_grpc(
    server: grpc.aio.Server,
    listen: str,
    addresses: access.Addresses,
    certificates: tls.CertificateLoader | None,
) -> str:
    """Bind every usable address of `listen` to one port, and return `listen` with that port."""
    # gRPC does not report why a bind fails, so plain sockets try first.
    host, port = access.split_address(listen)
    sockets, _ = access.bind_sockets(listen, addresses)
    usable_ips = [probe.getsockname()[0] for probe in sockets]
    for probe in sockets:
        probe.close()
    for ip in usable_ips:
        address = access.format_address(ip, port)
        if certificates:
            port = server.add_secure_port(address, certificates.create_grpc_credentials())
        else:
            port = server.add_insecure_port(address)
    return access.format_address(host, port)


def _list_allowed_hosts(config: ServerConfig) -> list[str] | None:
    """Return the host names that HTTP clients may use, or None if a web page can misuse none."""
    # A page that rebinds its own name to this server has no API key and fails the TLS handshake.
    if not config.http or config.has_api_keys or config.tls_cert:
        return None
    host, _ = access.split_address(config.http)
    return ["localhost", ".localhost", host, *config.http_allowed_host]


def _create_log(config: ServerConfig) -> DatabaseLog:
    if config.cluster is None:
        return LocalLog(config.data)
    if not importlib.util.find_spec("nats"):
        raise InvalidArgument("--nats needs amserve's extra 'nats': pip install '.[nats]'")
    from amserve.cluster.replica import Replica

    return Replica(config.cluster)


async def _set_health_status(health_servicer: Any, is_ready: bool) -> None:
    statuses = health_pb2.HealthCheckResponse
    for name in ("", *_SERVICE_NAMES):
        await health_servicer.set(name, statuses.SERVING if is_ready else statuses.NOT_SERVING)


async def _watch_readiness(health_servicer: Any, is_ready: Callable[[], bool]) -> None:
    was_ready = is_ready()
    while True:
        await asyncio.sleep(_HEALTH_POLL_SECONDS)
        if was_ready != (was_ready := is_ready()):
            logger.warning("ready" if was_ready else "not ready")
            await _set_health_status(health_servicer, was_ready)


async def _follow_drops(metrics: Metrics, engine: Engine) -> None:
    """Free the labels of the channels that other replicas drop."""
    while True:
        await asyncio.sleep(_DROP_POLL_SECONDS)
        metrics.remove_dropped_channels(engine)


async def _trim_heap_periodically() -> None:
    while True:
        await asyncio.sleep(_HEAP_TRIM_SECONDS)
        await asyncio.to_thread(allocator.trim_heap)
