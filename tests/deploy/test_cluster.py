"""The manifests' cluster mode as real processes, using their configuration and secrets."""

import os
import re
import socket
import ssl
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from cryptography import x509

from tests.deploy.charts import (
    assert_probes_pass,
    decode_secrets,
    get_pod_spec,
    materialize_pod,
    render_chart,
)
from tests.deploy.monitoring import QUERIES, run_prometheus
from tests.deploy.support import (
    SHORT_LOADTEST_ARGS,
    create_image_server,
    load_compose_services,
    run_daemon,
    run_image_client,
    run_program,
    wait_until,
)
from tests.support.server import fetch_url, find_free_port

pytestmark = pytest.mark.slow

CLIENT_PORT, ROUTE_PORT, MONITOR_PORT = 4222, 6222, 8222


class PortMap:
    """Maps each port of each NATS host to a free loopback port."""

    def __init__(self, hosts):
        ports = (CLIENT_PORT, ROUTE_PORT, MONITOR_PORT)
        self.ports = {f"{host}:{port}": find_free_port() for host in hosts for port in ports}

    def rewrite_env(self, env):
        def map_address(match):
            return f"//localhost:{self.ports[match[1]]}"

        return {name: re.sub(r"//([\w.-]+:\d+)", map_address, text) for name, text in env.items()}

    def fetch_monitor(self, host, path):
        return fetch_url(f"http://127.0.0.1:{self.ports[f'{host}:{MONITOR_PORT}']}{path}")

    @contextmanager
    def run_nats(self, host, config, env, root):
        if run_program("nats-server", "--version").split()[-1].startswith("v2.9."):
            pytest.skip("sync_interval needs nats-server 2.10")
        config = re.sub(
            r"0\.0\.0\.0(:\d+)", lambda port: f"127.0.0.1:{self.ports[host + port[1]]}", config
        )
        (root / "nats.conf").write_text(config.replace('"/', f'"{root}/'))
        arguments, env = ["--config", root / "nats.conf"], self.rewrite_env(env)
        with run_daemon("nats-server", *arguments, log_path=root / "log", env=env):
            yield

    def assert_durable_and_secured(self, host, ca_path):
        """Assert that `host` syncs every write, requires TLS and rejects anonymous clients."""
        assert re.search(r'"sync_always": true', self.fetch_monitor(host, "/varz"))
        context = ssl.create_default_context(cafile=ca_path)
        port = self.ports[f"{host}:{CLIENT_PORT}"]
        with socket.create_connection(("127.0.0.1", port), timeout=10) as tcp_socket:
            assert b'"tls_required":true' in tcp_socket.recv(4096)
            with context.wrap_socket(tcp_socket, server_hostname="localhost") as tls_socket:
                tls_socket.sendall(b"CONNECT {}\r\nPING\r\n")
                assert b"Authorization Violation" in tls_socket.recv(4096)


def test_helm_cluster_serves_loadtest_job(tmp_path):
    objects = render_chart("cluster.enabled=true")
    secrets, nats = decode_secrets(objects), objects["StatefulSet", "amserve-nats"]
    domain = f"{nats['spec']['serviceName']}.default.svc"
    hosts = [f"amserve-nats-{index}.{domain}" for index in range(nats["spec"]["replicas"])]
    certificate = x509.load_pem_x509_certificate(secrets["amserve-nats"]["tls.crt"])
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert x509.DNSName(f"*.{domain}") in names

    port_map, replicas = PortMap(hosts), []
    config = objects["ConfigMap", "amserve-nats"]["data"]["nats.conf"]
    with ExitStack() as stack:
        for host in hosts:
            _, env = materialize_pod(get_pod_spec(nats), secrets, tmp_path / host)
            env["NATS_NAME"] = host.partition(".")[0]
            stack.enter_context(port_map.run_nats(host, config, env, tmp_path / host))
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            path = get_pod_spec(nats)["containers"][0][probe]["httpGet"]["path"]
            wait_until(lambda path=path: all(port_map.fetch_monitor(host, path) for host in hosts))
        port_map.assert_durable_and_secured(hosts[0], tmp_path / hosts[0] / "tls/ca.crt")

        for shard in ("amserve-shard-0", "amserve-shard-1"):
            workload, root = objects["StatefulSet", shard], tmp_path / shard
            labels = workload["spec"]["template"]["metadata"]["labels"].items()
            matching_services = [
                name
                for (kind, name), manifest in objects.items()
                if kind == "Service" and manifest["spec"]["selector"].items() <= labels
            ]
            assert set(matching_services) == {shard, workload["spec"]["serviceName"]}
            arguments, env = materialize_pod(get_pod_spec(workload), secrets, root)
            assert "AMSERVE_NATS_ALLOW_UNSYNCED" not in env
            for _ in range(workload["spec"]["replicas"]):
                replica = create_image_server(arguments, port_map.rewrite_env(env), root)
                replicas.append(stack.enter_context(replica))
                assert_probes_pass(get_pod_spec(workload)["containers"][0], replica)

        arguments, env = materialize_pod(
            get_pod_spec(objects["Job", "amserve-loadtest"]), secrets, tmp_path
        )
        assert env["AMSERVE_ADDRESS"].count("amserve-shard-") == 2
        shard_addresses = ",".join(replica.address for replica in replicas[::2])
        run_image_client(arguments + SHORT_LOADTEST_ARGS, env, tmp_path, shard_addresses)
        with run_prometheus(replicas, tmp_path) as run_query:
            assert {len(run_query(query)) for query in QUERIES if "replica" in query} == {4}


def test_compose_cluster_serves_loadtest(tmp_path):
    services = load_compose_services("cluster.yaml")
    hosts = [name for name in services if name.startswith("nats-")]

    def create_service_root(name):
        """Return the root directory of service `name`, with symlinks to its mounts."""
        for mount in services[name]["volumes"]:
            source = tmp_path / "volumes" / mount["source"]  # a bind mount's source is absolute
            if mount["type"] == "volume":
                source.mkdir(parents=True, exist_ok=True)
            link = tmp_path / name / mount["target"].lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)
        (tmp_path / name / "data").mkdir(exist_ok=True)
        return tmp_path / name

    def get_service_env(name):
        # `docker-compose config` escapes $ as $$.
        return {key: text.replace("$$", "$") for key, text in services[name]["environment"].items()}

    root = create_service_root("setup")
    shell, script, owner, *directories = services["setup"]["entrypoint"]
    assert {services[host]["user"] for host in hosts} == {owner}
    setup = [
        shell,
        f"{root}{script}",
        os.getuid(),
        *(f"{root}{directory}" for directory in directories),
    ]
    run_program(*setup)
    certificate = (root / "tls/tls.crt").read_text()
    run_program(*setup)
    assert (root / "tls/tls.crt").read_text() == certificate
    assert (root / "tls/tls.key").stat().st_mode & 0o077 == 0

    port_map, addresses = PortMap(hosts), {}
    with ExitStack() as stack:
        for host in hosts:
            root = create_service_root(host)
            config = Path(f"{root}{services[host]['command'][-1]}").read_text()
            stack.enter_context(port_map.run_nats(host, config, get_service_env(host), root))
        path = services[hosts[0]]["healthcheck"]["test"][-1].partition(f":{MONITOR_PORT}")[2]
        wait_until(lambda: all(port_map.fetch_monitor(host, path) for host in hosts))
        port_map.assert_durable_and_secured(hosts[0], root / "tls/ca.crt")

        for name in (name for name in services if name.startswith("amserve-")):
            assert "AMSERVE_NATS_ALLOW_UNSYNCED" not in get_service_env(name)
            replica = create_image_server(
                None, port_map.rewrite_env(get_service_env(name)), create_service_root(name)
            )
            addresses[f"{name}:50051"] = stack.enter_context(replica).address
        loadtest, env = services["loadtest"], get_service_env("loadtest")
        address = ",".join(addresses[host] for host in env["AMSERVE_ADDRESS"].split(","))
        run_image_client(
            loadtest["entrypoint"][1:] + loadtest["command"] + SHORT_LOADTEST_ARGS,
            env,
            tmp_path,
            address,
        )
