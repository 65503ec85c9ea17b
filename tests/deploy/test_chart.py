"""The Helm chart's pods, run as processes with the chart's arguments and environment."""

import hashlib

import pytest
import yaml

import amserve
from tests.deploy.charts import (
    assert_probes_pass,
    build_set_flags,
    decode_secrets,
    generate_tls_secret,
    get_pod_spec,
    materialize_pod,
    render_chart,
)
from tests.deploy.support import (
    CHART,
    LIST_PATH,
    SHORT_LOADTEST_ARGS,
    assert_memory_fits,
    create_image_server,
    parse_mebibytes,
    post_list_request,
    run_image_client,
    run_program,
)

MUTUAL_TLS = ["tls.existingSecret=certs", "tls.mutual=true", "auth.existingSecret=keys"]


def render_server_pod(*values):
    pod = get_pod_spec(render_chart(*values)["StatefulSet", "amserve"])
    (container,) = pod["containers"]
    return pod, container, {item["name"]: item.get("value") for item in container["env"]}


def test_chart_passes_lint():
    assert "0 chart(s) failed" in run_program("helm", "lint", "--strict", CHART)


@pytest.mark.parametrize("values", [[], MUTUAL_TLS], ids=["default", "mutual-tls"])
def test_server_passes_probes_and_loadtest_job(values, tmp_path):
    objects = render_chart(*values)
    existing_secrets = {
        "certs": generate_tls_secret("127.0.0.1"),
        "keys": {"api-key": b"our-own-key"},
    }
    secrets = existing_secrets | decode_secrets(objects)
    pod, job = (
        get_pod_spec(objects["StatefulSet", "amserve"]),
        get_pod_spec(objects["Job", "amserve-loadtest"]),
    )
    arguments, env = materialize_pod(job, secrets, tmp_path / "job")
    port, _ = objects["Service", "amserve"]["spec"]["ports"]
    assert env["AMSERVE_ADDRESS"] == f"amserve.default.svc:{port['port']}"

    with create_image_server(*materialize_pod(pod, secrets, tmp_path), tmp_path) as server:
        assert_probes_pass(pod["containers"][0], server)
        run_image_client(arguments + SHORT_LOADTEST_ARGS, env, tmp_path / "job", server.address)
        assert server.read_metric("amserve_sync_seconds_count") > 0
        assert (tmp_path / "data" / "channels").is_dir()
        tls = bool(values) and amserve.TLS(ca=tmp_path / "tls" / "ca.crt")
        with pytest.raises(amserve.Unavailable if values else amserve.Unauthenticated):
            amserve.connect(server.address, tls=tls, retry_for=0)


def test_services_and_notes_expose_http_port():
    values = ["service.httpPort=8080", "listenHost=[::]"]
    objects, (_, container, env) = render_chart(*values), render_server_pod(*values)
    assert env["AMSERVE_HTTP"] == "[::]:50080"
    assert {"name": "http", "containerPort": 50080} in container["ports"]
    service, headless = (objects["Service", name]["spec"] for name in ("amserve", "amserve-pods"))
    assert {"name": "http", "port": 8080, "targetPort": "http"} in service["ports"]
    assert {"name": "http", "port": 50080} in headless["ports"]
    notes = run_program("helm", "install", "a", CHART, "--dry-run=client", *build_set_flags(values))
    assert "50051:50051 50080:8080 &" in notes
    assert f" http://localhost:50080{LIST_PATH}\n" in notes


def test_generated_api_key_is_unique_per_install():
    assert decode_secrets(render_chart()) != decode_secrets(render_chart())


@pytest.mark.parametrize("limit", ["768Mi", "1.5Gi", "64Gi"])
def test_max_memory_is_derived_from_memory_limit(limit):
    *_, env = render_server_pod(f"resources.limits.memory={limit}")
    assert_memory_fits(parse_mebibytes(env["AMSERVE_MAX_MEMORY"]), parse_mebibytes(limit))


@pytest.mark.parametrize(("limit", "expected"), [("2Gi", "1536MiB"), ("1000Mi", "750MiB")])
def test_nats_go_memory_limit_leaves_headroom(limit, expected):
    objects = render_chart("cluster.enabled=true", f"cluster.nats.resources.limits.memory={limit}")
    (container,) = get_pod_spec(objects["StatefulSet", "amserve-nats"])["containers"]
    assert {"name": "GOMEMLIMIT", "value": expected} in container["env"]


def test_pod_timeouts_cover_shutdown_and_recovery():
    pod, container, env = render_server_pod("graceSeconds=300", "recoverySeconds=7200")
    assert pod["terminationGracePeriodSeconds"] > float(env["AMSERVE_GRACE"]) == 300
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 7200


def test_env_values_override_defaults_and_are_quoted():
    *_, env = render_server_pod("env.AMSERVE_MAX_MEMORY=4000000000", 'env.NOTE=a: "b" #c')
    assert (env["AMSERVE_MAX_MEMORY"], env["NOTE"]) == ("4000000000", 'a: "b" #c')


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("tls.mutual=true", "needs tls.existingSecret"),
        ("resources.limits.memory=4G", "in Mi or Gi"),
        ("resources.limits.memory=256Mi", "at least 768Mi"),
    ],
)
def test_invalid_values_are_rejected(value, message):
    with pytest.raises(RuntimeError, match=message):
        render_chart(value)


def test_monitoring_objects_embed_rules_and_dashboard():
    objects = render_chart("monitoring.operator=true", "monitoring.dashboard=true")
    rules = yaml.safe_load((CHART / "files/alerts.yml").read_text())
    assert objects["PrometheusRule", "amserve"]["spec"] == rules
    dashboard = objects["ConfigMap", "amserve-dashboard"]["data"]["amserve.json"]
    assert dashboard == (CHART / "files/dashboard.json").read_text()
    monitor = objects["PodMonitor", "amserve"]["spec"]
    labels = objects["StatefulSet", "amserve"]["spec"]["template"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["jobLabel"]] == "amserve"


def test_named_keys_are_mounted_beside_the_generated_key(tmp_path):
    objects, digest = render_chart("auth.keysSecret=teams"), hashlib.sha256(b"team-key").hexdigest()
    text = f'[[keys]]\nname = "team"\nsha256 = "{digest}"\nrole = "read"'
    secrets = {"teams": {"keys.toml": text.encode()}} | decode_secrets(objects)
    arguments, env = materialize_pod(
        get_pod_spec(objects["StatefulSet", "amserve"]), secrets, tmp_path
    )
    with create_image_server(arguments, env, tmp_path) as server:
        keys = ("team-key", env["AMSERVE_API_KEY"], "another-key")
        assert [post_list_request(server, key) for key in keys] == [200, 200, 401]
