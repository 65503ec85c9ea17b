"""A blocking interface to a NATS connection that runs on its own event loop."""

import asyncio
import logging
import signal
import ssl
import threading
import time
from collections.abc import Coroutine
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError

from amserve.api.errors import CutOff, InvalidArgument, Unavailable
from amserve.cluster.config import ClusterConfig
from amserve.cluster.jetstream import JetStream

# Short, since a request to a leader that has just died gets no response.
_REQUEST_TIMEOUT_SECONDS = 1.0
STARTUP_TIMEOUT_SECONDS = 30.0

logger = logging.getLogger(__name__)


class _FastReconnectClient(Client):
    async def _attempt_reconnect(self) -> None:
        # nats-py would first wait for an unresponsive node to accept all buffered output.
        if writer := getattr(self._transport, "_io_writer", None):
            writer.transport.abort()
        await super()._attempt_reconnect()


class NatsConnection:
    """Connects with the URLs and credentials in `config`, and reconnects indefinitely."""

    def __init__(self, config: ClusterConfig) -> None:
        self.client: Client = _FastReconnectClient()
        self.jetstream = JetStream(self.client, timeout=_REQUEST_TIMEOUT_SECONDS)
        self._last_error = "no response"
        self._has_connected = self._is_closing = False
        tls_context = create_tls_context(config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="amserve-nats", daemon=True
        )
        self._thread.start()
        try:
            self._connect(config, tls_context)
        except BaseException:
            self.close()
            raise

    @property
    def server_info(self) -> dict[str, Any]:
        """The INFO message of the connected node."""
        return self.client._server_info

    def run_request[T](self, request: Coroutine[Any, Any, T]) -> T:
        """Run `request` on the event loop and return its result. NATS errors become CutOff."""
        if not self.client.is_connected:
            request.close()
            raise CutOff(f"this replica has no connection to NATS ({self._last_error})")
        try:
            return asyncio.run_coroutine_threadsafe(request, self._loop).result()
        except APIError as error:
            raise CutOff(f"JetStream rejected a request: {error.description or error}") from error
        except (nats.errors.Error, OSError) as error:
            raise CutOff(f"JetStream did not respond ({error or 'timeout'})") from error

    def spawn_request(self, request: Coroutine[Any, Any, object]) -> None:
        """Start a best-effort request, and ignore its result or failure."""
        if self.client.is_connected:
            asyncio.run_coroutine_threadsafe(request, self._loop)
        else:
            request.close()

    def start_task(self, task: Coroutine[Any, Any, None]) -> None:
        """Run `task` on the event loop until `close`."""
        asyncio.run_coroutine_threadsafe(task, self._loop)

    def close(self) -> None:
        """Disconnect, cancel pending requests and stop the event loop."""

        async def shut_down() -> None:
            close_task = asyncio.create_task(self.client.close())
            await asyncio.wait([close_task], timeout=_REQUEST_TIMEOUT_SECONDS)
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=_REQUEST_TIMEOUT_SECONDS)

        self._is_closing = True
        asyncio.run_coroutine_threadsafe(shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _connect(self, config: ClusterConfig, tls_context: ssl.SSLContext | None) -> None:
        async def on_error(error: Exception) -> None:
            # The client retries several times a second, so repeated errors are logged once.
            cause = getattr(error, "strerror", None) or str(error) or "timeout"
            if cause != self._last_error and not self._is_closing:
                logger.warning("NATS: %s", cause)
            self._last_error = cause

        async def on_reconnected() -> None:
            self._last_error = "no response"
            logger.info("reconnected to NATS")

        async def on_closed() -> None:
            if self._has_connected and not self._is_closing:  # e.g. revoked credentials
                logger.error("NATS closed the connection permanently: %s", self.client.last_error)
                signal.raise_signal(signal.SIGTERM)

        connect_request = self.client.connect(
            [url.strip() for url in config.nats.split(",")],
            name=f"{config.nats_name} shard {config.shard}",
            user=config.nats_user,
            password=config.nats_password,
            user_credentials=str(config.nats_creds) if config.nats_creds else None,
            tls=tls_context,
            no_echo=True,
            error_cb=on_error,
            reconnected_cb=on_reconnected,
            closed_cb=on_closed,
            flush_timeout=_REQUEST_TIMEOUT_SECONDS,
            # Fails over from an unresponsive node within four seconds.
            ping_interval=1,
            max_outstanding_pings=2,
            connect_timeout=1,
            reconnect_time_wait=0.2,  # type: ignore[arg-type]
            max_reconnect_attempts=-1,
        )
        future = asyncio.run_coroutine_threadsafe(connect_request, self._loop)
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not future.done():
            if time.monotonic() > deadline or "Authorization" in self._last_error:
                raise Unavailable(f"cannot connect to NATS: {self._last_error}")
            time.sleep(0.01)
        if error := future.exception():
            raise Unavailable(f"cannot connect to NATS: {error}")
        self._has_connected = True
        if self.jetstream.is_legacy_server:
            logger.warning("NATS before 2.10 cannot sync each write; use it for tests only")


def create_tls_context(config: ClusterConfig) -> ssl.SSLContext | None:
    """Return the TLS context for NATS, or None if `config` names no certificate."""
    if not (config.nats_tls_ca or config.nats_tls_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=config.nats_tls_ca)
        if config.nats_tls_cert:
            context.load_cert_chain(config.nats_tls_cert, config.nats_tls_key, password="")
    except OSError as error:
        raise InvalidArgument(f"cannot load the TLS files for NATS: {error}") from None
    return context
