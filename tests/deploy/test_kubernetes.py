"""The chart against a real API server. There is no node, so no pod runs."""

import json
import secrets

import pytest
import trustme

from tests.deploy.charts import build_set_flags, render_chart
from tests.deploy.support import CHART, run_daemon, run_program, wait_until
from tests.support.server import find_free_port

pytestmark = pytest.mark.slow

VALUES_BY_RELEASE = {
    "a-release.with-a-name-as-long-as-helm-allows-53-chars": [],
    "1": ["tls.existingSecret=t", "tls.mutual=true", "auth.existingSecret=k"],
    "dashboard": ["monitoring.dashboard=true", "service.type=NodePort", "listenHost=[::]"],
    "a-cluster-with-a-name-as-long-as-helm-allows-53-chars": [
        "cluster.enabled=true",
        "cluster.shards=11",
    ],
}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    """A function that runs helm or kubectl under the "restricted" Pod Security Standard."""
    directory, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    api_port, etcd_port, peer_port = (find_free_port() for _ in range(3))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := directory / "server.pem"
    )
    (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{api_port}", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "config").write_text(json.dumps(config))

    def run_client(name, *arguments, **run_options):
        env = {"KUBECONFIG": str(directory / "config"), "HOME": str(directory)}
        return run_program(name, "--namespace=apps", *arguments, env=env, **run_options)

    with (
        run_daemon(
            "etcd",
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls=http://127.0.0.1:{etcd_port}",
            f"--advertise-client-urls=http://127.0.0.1:{etcd_port}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
            log_path=directory / "etcd.log",
        ),
        run_daemon(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api_port}",
            f"--tls-cert-file={pem}",
            f"--tls-private-key-file={pem}",
            f"--token-auth-file={directory}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={pem}",
            f"--service-account-signing-key-file={pem}",
            "--service-cluster-ip-range=10.0.0.0/24",
            log_path=directory / "api.log",
        ),
    ):
        wait_until(lambda: run_client("kubectl", "get", "--raw=/readyz"))
        run_client("kubectl", "create", "namespace", "apps")
        run_client(
            "kubectl", "label", "namespace/apps", "pod-security.kubernetes.io/enforce=restricted"
        )
        run_client("kubectl", "create", "serviceaccount", "default")
        yield run_client


def assert_admitted(kube, manifest):
    arguments = ["create", "--dry-run=server", "--validate=strict", "--filename=-"]
    kube("kubectl", *arguments, input=json.dumps(manifest))


def build_first_pod(workload):
    """Return the first pod that the controller of `workload` would create."""
    name, template = workload["metadata"]["name"], workload["spec"]["template"]
    labels = template["metadata"]["labels"] | {"controller-revision-hash": f"{name}-0123456789"}
    claims = [
        {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": name}}
        for claim in workload["spec"].get("volumeClaimTemplates", ())
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"{name}-0", "labels": labels},
        "spec": template["spec"] | {"volumes": template["spec"].get("volumes", []) + claims},
    }


@pytest.mark.parametrize("release", VALUES_BY_RELEASE)
def test_every_object_and_pod_is_admitted(kube, release):
    objects = list(render_chart(*VALUES_BY_RELEASE[release], release=release).values())
    pods = [build_first_pod(item) for item in objects if item["kind"] in ("StatefulSet", "Job")]
    assert_admitted(kube, {"apiVersion": "v1", "kind": "List", "items": objects + pods})
    kube("helm", "install", release, CHART, *build_set_flags(VALUES_BY_RELEASE[release]))

    pods[0]["spec"]["securityContext"] = {}
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        assert_admitted(kube, pods[0])


@pytest.mark.parametrize(
    ("release", "cluster", "secret"),
    [("amserve", "false", "amserve"), ("many", "true", "amserve-many-nats")],
)
def test_secrets_survive_upgrade_and_reinstall(kube, release, cluster, secret):
    def read_secret():
        return kube("kubectl", "get", "secret", secret, "--output=jsonpath={.data}")

    chart = [release, CHART, f"--set=cluster.enabled={cluster}"]
    kube("helm", "install", *chart)
    initial_data = read_secret()
    kube("helm", "upgrade", *chart, "--set=image.tag=next,cluster.replicas=3")
    assert read_secret() == initial_data != ""
    kube("helm", "uninstall", release)
    kube("helm", "install", *chart)
    assert read_secret() == initial_data
