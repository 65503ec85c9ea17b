"""Real nats-server processes and amserve replicas on loopback, with simulated partitions."""

import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from types import SimpleNamespace

from tests.support.relay import Relay
from tests.support.server import Server, fetch_url, find_free_port

NATS_SERVER_PATH = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
_LEADER_TIMEOUT_SECONDS = 90


@cache
def supports_sync_always():
    """Return whether the nats-server under test has `sync_interval`, which came with 2.10."""
    version = subprocess.check_output([NATS_SERVER_PATH, "--version"], text=True)
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", version).groups())) >= (2, 10)


def build_durability_flags(nodes):
    """Return the flags that make a replica verify `nodes`, or waive that on NATS 2.9."""
    if not supports_sync_always():
        return ["--nats-allow-unsynced"]
    return ["--nats-monitor", ",".join(node.monitor_url for node in nodes)]


class NatsNode:
    """A nats-server named `name` that stores under `directory` and appends `extra_config`.

    Attributes:
        jetstream_options: The settings of its `jetstream` block, read at each start.
    """

    def __init__(self, directory, name, extra_config=""):
        self.jetstream_options = {"sync_interval": "always"} if supports_sync_always() else {}
        self.port, self.route_port, self.monitor_port = (find_free_port() for _ in range(3))
        self.directory, self.name, self.extra_config = directory / name, name, extra_config
        self.directory.mkdir(parents=True)
        self.url = f"nats://127.0.0.1:{self.port}"
        self.monitor_url = f"http://127.0.0.1:{self.monitor_port}"
        self.relays = []
        self.process = None

    def start(self):
        options = "".join(f", {key}: {value}" for key, value in self.jetstream_options.items())
        (config_path := self.directory / "nats.conf").write_text(f"""
            server_name: {self.name}
            listen: 127.0.0.1:{self.port}
            http: 127.0.0.1:{self.monitor_port}
            log_file: "{self.directory}/log"
            jetstream {{ store_dir: "{self.directory}"{options} }}
            {self.extra_config}""")
        self.process = subprocess.Popen([NATS_SERVER_PATH, "-c", config_path])
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get_streams(self):
        """Return this node's JetStream stream details, keyed by stream name."""
        status = fetch_url(f"{self.monitor_url}/jsz?streams=true", timeout=2)
        accounts = json.loads(status).get("account_details", [])
        return {s["name"]: s for account in accounts for s in account.get("stream_detail", [])}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Replica(Server):
    """A server that connects to each NATS node through one of `relays`."""

    def __init__(self, relays, *flags):
        urls = ",".join(f"nats://{relay.address}" for relay in relays)
        super().__init__(None, "--nats", urls, *flags)
        self.relays = relays


class Cluster(ExitStack):
    """Three NATS nodes and the replicas of every shard.

    Args:
        directory: Parent of the NATS nodes' data directories.
        shards: Number of shards.
        replicas: Number of replicas per shard.
        flags: Additional arguments of `amserve serve`.
        use_relays: Whether every connection passes through a `Relay`, which allows partitions.
    """

    def __init__(self, directory, shards=2, replicas=2, flags=(), use_relays=True):
        super().__init__()
        self.nodes = [NatsNode(directory, f"n{index}") for index in range(3)]
        self._shard_count, self._replicas_per_shard = shards, replicas
        self._flags, self._use_relays = flags, use_relays
        self.replicas = []

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for node in self.nodes:
                node.extra_config = self._build_route_config(node)
            for node in self.nodes:
                self.enter_context(node)
            for shard in range(self._shard_count):
                self.replicas += [
                    self.create_replica(shard) for _ in range(self._replicas_per_shard)
                ]
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.enter_context, self.replicas))
            on_failure.pop_all()
        return self

    @property
    def addresses(self):
        return [replica.address for replica in self.replicas]

    def create_replica(self, shard, *flags):
        """Return a new, unstarted replica of shard index `shard`, with additional `flags`."""
        relays = [self._create_relay(node, node.port) for node in self.nodes]
        shard_flags = ["--shard", shard, "--shards", self._shard_count]
        durability_flags = build_durability_flags(self.nodes)
        return Replica(relays, *shard_flags, *durability_flags, *self._flags, *flags)

    def wait_for_leader(self, stream):
        """Wait until every node has replicated the stream named `stream`; return its leader."""
        deadline = time.monotonic() + _LEADER_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for node in self.nodes:
                with suppress(OSError, KeyError):
                    details = node.get_streams()[stream]
                    if details["cluster"]["leader"] != node.name:
                        continue
                    # NATS reports a follower as current while it is still copying messages.
                    min_sequence = min(
                        n.get_streams()[stream]["state"]["last_seq"] for n in self.nodes
                    )
                    is_current = all(peer["current"] for peer in details["cluster"]["replicas"])
                    if is_current and min_sequence >= details["state"]["last_seq"]:
                        return node
            time.sleep(0.1)
        raise TimeoutError(f"stream {stream!r} not replicated within {_LEADER_TIMEOUT_SECONDS} s")

    def _create_relay(self, node, port):
        if not self._use_relays:
            return SimpleNamespace(address=f"127.0.0.1:{port}")
        relay = self.enter_context(Relay(port))
        node.relays.append(relay)
        return relay

    def _build_route_config(self, node):
        peers = [peer for peer in self.nodes if peer is not node]
        relays = [self._create_relay(peer, peer.route_port) for peer in peers]
        node.relays += relays
        routes = ", ".join(f"nats-route://{relay.address}" for relay in relays)
        # Advertise an unreachable address; gossip of the real one would bypass the relays.
        black_hole = self.enter_context(Relay(node.route_port))
        black_hole.disconnect()
        return f"""cluster {{
            name: test, listen: 127.0.0.1:{node.route_port}, routes: [{routes}]
            no_advertise: true, advertise: "{black_hole.address}"
        }}"""
