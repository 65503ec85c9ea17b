"""Render the Helm chart, and emulate the kubelet for its pods."""

import base64
import re

import grpc
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.support import CHART, run_program
from tests.support.server import fetch_url


def build_set_flags(values):
    return [f"--set={value}" for value in values]


def render_chart(*values, release="amserve"):
    """Return the manifests for the `--set` assignments `values`, keyed by (kind, name)."""
    text = run_program("helm", "template", release, CHART, *build_set_flags(values))
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def get_pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def decode_secrets(objects):
    return {
        name: {key: base64.b64decode(value) for key, value in secret["data"].items()}
        for (kind, name), secret in objects.items()
        if kind == "Secret"
    }


def generate_tls_secret(*hostnames):
    ca = trustme.CA()
    leaf = ca.issue_cert(*hostnames)
    return {
        "ca.crt": ca.cert_pem.bytes(),
        "tls.crt": leaf.cert_chain_pems[0].bytes(),
        "tls.key": leaf.private_key_pem.bytes(),
    }


def materialize_pod(pod, secrets, root):
    """Write the volumes of `pod` under `root`, and return its container's arguments and env."""
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod.get("volumes", ())}
    for mount in container.get("volumeMounts", ()):
        directory, volume = root / mount["mountPath"].lstrip("/"), volumes.get(mount["name"], {})
        directory.mkdir(parents=True, exist_ok=True)
        for source in volume.get("projected", {}).get("sources", [volume]):
            if reference := source.get("secret"):
                secret = secrets[reference.get("name") or reference["secretName"]]
                for item in reference.get("items", [{"key": key, "path": key} for key in secret]):
                    (directory / item["path"]).write_bytes(secret[item["key"]])
    env = {}
    for variable in container["env"]:
        if "value" in variable:
            expanded = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], variable["value"])
            env[variable["name"]] = expanded
        elif reference := variable["valueFrom"].get("secretKeyRef"):
            secret = secrets[reference["name"]]
            if reference["key"] in secret or not reference.get("optional"):
                env[variable["name"]] = secret[reference["key"]].decode()
    return container["args"], env


def assert_probes_pass(container, server):
    for name in ("startupProbe", "readinessProbe", "livenessProbe"):
        if probe := container[name].get("grpc"):
            assert server.env["AMSERVE_LISTEN"] == f"0.0.0.0:{probe['port']}"
            with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
                request = health_pb2.HealthCheckRequest(service=probe.get("service"))
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
            assert reply.status == reply.SERVING
        else:
            probe = container[name]["httpGet"]
            ports = {port["name"]: port["containerPort"] for port in container["ports"]}
            assert server.env["AMSERVE_METRICS"] == f"0.0.0.0:{ports[probe['port']]}"
            fetch_url(f"http://{server.metrics_address}{probe['path']}")
