"""Verifies that the NATS nodes of a shard sync each write before they acknowledge it.

Neither the JetStream API nor the system subjects that a client account may use reveal
`sync_interval`, so it is read from each node's monitoring endpoint.
"""

import http.client
import logging
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import msgspec
from nats.js import api

from amserve.api.errors import CutOff, InvalidArgument, Unavailable
from amserve.cluster.config import ClusterConfig
from amserve.cluster.connection import STARTUP_TIMEOUT_SECONDS, NatsConnection, create_tls_context

# A node can be restarted with another configuration at any time.
_POLL_SECONDS = 5.0
_RETRY_SECONDS, _HTTP_TIMEOUT_SECONDS = 0.5, 2.0
_MAX_RESPONSE_BYTES = 1 << 20
_REMEDIES = (
    "Either set `sync_interval: always` on every NATS node (2.10 or later) and list the nodes' "
    "monitoring URLs in --nats-monitor, or pass --nats-allow-unsynced to accept that a power "
    "failure can lose acknowledged writes"
)

logger = logging.getLogger(__name__)


class _JetStreamConfig(msgspec.Struct, frozen=True):
    sync_always: bool = False


class _JetStreamVariables(msgspec.Struct, frozen=True):
    config: _JetStreamConfig = _JetStreamConfig()


class _ClusterVariables(msgspec.Struct, frozen=True):
    name: str = ""


class _ServerVariables(msgspec.Struct):
    """The fields of `/varz` that identify a node and its sync mode."""

    server_id: str
    server_name: str
    cluster: _ClusterVariables = _ClusterVariables()
    jetstream: _JetStreamVariables = _JetStreamVariables()


class _Findings(NamedTuple):
    unsynced: list[str]  # why a write is known not to be synced
    unverified: list[str]  # why that is unknown


def require_monitor_urls(config: ClusterConfig) -> None:
    """Raise InvalidArgument if `config` neither allows nor waives the verification."""
    if not (config.nats_monitor or config.nats_allow_unsynced):
        raise InvalidArgument(
            f"cannot verify that NATS syncs each write: --nats-monitor is not set. {_REMEDIES}",
            argument="nats_monitor",
        )


class SyncVerifier:
    """Checks the nodes that hold `streams`, at startup and then periodically."""

    def __init__(
        self, connection: NatsConnection, config: ClusterConfig, streams: tuple[str, ...]
    ) -> None:
        self._connection, self._streams, self._urls = connection, streams, config.monitor_urls
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=create_tls_context(config)),
        )
        self._violation = ""
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="amserve-verifier", daemon=True)

    def start(self) -> None:
        """Verify every node that is online, or raise Unavailable."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while any(findings := self._inspect_nodes()):
            if findings.unsynced:
                raise Unavailable(_describe_violation(findings.unsynced))
            if time.monotonic() > deadline:
                cause = "; ".join(findings.unverified)
                raise Unavailable(f"cannot verify that NATS syncs each write: {cause}. {_REMEDIES}")
            time.sleep(_RETRY_SECONDS)
        self._thread.start()

    def stop(self) -> None:
        """Stop the periodic verification."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def check_synced(self) -> None:
        """Raise Unavailable if a node has stopped syncing each write."""
        if self._violation:
            raise Unavailable(self._violation)

    def _run(self) -> None:
        while not self._stop_event.wait(_POLL_SECONDS):
            findings = self._inspect_nodes()
            if findings.unsynced and not self._violation:
                self._violation = _describe_violation(findings.unsynced)
                logger.error("%s", self._violation)
            elif not any(findings):
                self._violation = ""

    def _inspect_nodes(self) -> _Findings:
        connection, findings = self._connection, _Findings([], [])
        try:
            infos = [
                connection.run_request(connection.jetstream.stream_info(stream))
                for stream in self._streams
            ]
        except CutOff as error:
            return _Findings([], [str(error)])
        url_errors: list[str] = []
        with ThreadPoolExecutor(len(self._urls)) as pool:
            responses = pool.map(partial(self._fetch_variables, errors=url_errors), self._urls)
            servers = [server for server in responses if server]
        for info in infos:
            config = info.config
            if config.storage != api.StorageType.FILE or config.persist_mode == "async":
                findings.unsynced.append(f"the stream {config.name} is not stored synchronously")
            if info.cluster and info.cluster.name and not info.cluster.leader:
                findings.unverified.append(f"the stream {config.name} has no leader")
        for name, is_online in self._list_nodes(infos).items():
            server = next((server for server in servers if self._is_node(server, name)), None)
            if server and not server.jetstream.config.sync_always:
                findings.unsynced.append(f"node {name} does not have `sync_interval: always`")
            # An offline node must not prevent a restart. It is verified when it returns.
            elif not server and (is_online or not url_errors):
                findings.unverified.append(f"no URL in --nats-monitor answers for node {name}")
        if findings.unverified:
            findings.unverified.extend(url_errors)
        return findings

    def _list_nodes(self, infos: list[api.StreamInfo]) -> dict[str, bool]:
        """Return whether each node that holds one of the streams is online, by its name."""
        server_info, nodes = self._connection.server_info, dict[str, bool]()
        if not server_info.get("cluster"):
            return {server_info["server_name"]: True}
        for cluster in filter(None, (info.cluster for info in infos)):
            for peer in cluster.replicas or ():
                is_online = bool(peer.current and not peer.offline)
                nodes[peer.name or ""] = nodes.get(peer.name or "") or is_online
            if cluster.leader:
                nodes[cluster.leader] = True
        return nodes

    def _is_node(self, server: _ServerVariables, name: str) -> bool:
        """Return whether `server` is the node `name`, and not its namesake in another system."""
        server_info = self._connection.server_info
        if name == server_info["server_name"]:
            return bool(server.server_id == server_info["server_id"])
        return (server.server_name, server.cluster.name) == (name, server_info.get("cluster"))

    def _fetch_variables(self, url: str, errors: list[str]) -> _ServerVariables | None:
        try:
            with self._opener.open(f"{url}/varz", timeout=_HTTP_TIMEOUT_SECONDS) as response:
                body = response.read(_MAX_RESPONSE_BYTES)
            return msgspec.json.decode(body, type=_ServerVariables)
        except (OSError, ValueError, http.client.HTTPException) as error:
            errors.append(f"{url}: {error}")
            return None


def _describe_violation(causes: list[str]) -> str:
    return f"NATS acknowledges writes before they are on disk: {'; '.join(causes)}. {_REMEDIES}"
