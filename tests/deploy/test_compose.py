"""The Compose files as Compose resolves them, and their commands against a real server."""

from pathlib import Path

import pytest
import yaml

from tests.deploy.support import (
    SECRETS,
    SHORT_LOADTEST_ARGS,
    assert_memory_fits,
    create_image_server,
    find_instructions,
    get_image_env,
    load_compose_services,
    parse_mebibytes,
    post_list_request,
    run_image_client,
)

COMPOSE_FILES = ["compose.yaml", "cluster.yaml"]


@pytest.mark.parametrize("missing", SECRETS)
def test_secrets_have_no_default(missing):
    with pytest.raises(RuntimeError, match=missing):
        load_compose_services("cluster.yaml", SECRETS | {missing: ""})


@pytest.mark.parametrize("filename", COMPOSE_FILES)
def test_every_service_is_hardened(filename):
    for name, service in load_compose_services(filename).items():
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        user = service.get("user", find_instructions("USER")[0] if "build" in service else "0")
        assert (user.partition(":")[0] == "0") == (name == "setup")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or Path(mount["source"]).exists()


@pytest.mark.parametrize("filename", COMPOSE_FILES)
def test_prometheus_scrapes_every_server(filename):
    services = load_compose_services(filename)
    mounts = {mount["target"]: mount["source"] for mount in services["prometheus"]["volumes"]}
    (group,) = yaml.safe_load(Path(mounts["/etc/prometheus/targets.yml"]).read_text())
    port = get_image_env()["AMSERVE_METRICS"].rpartition(":")[2]
    assert set(group["targets"]) == {f"{name}:{port}" for name in services if "amserve" in name}


@pytest.mark.parametrize("filename", COMPOSE_FILES)
def test_every_server_publishes_grpc_and_http_ports(filename):
    servers = [s for name, s in load_compose_services(filename).items() if "amserve" in name]
    image_ports = [get_image_env()[f"AMSERVE_{name}"].split(":")[1] for name in ("LISTEN", "HTTP")]
    assert set(image_ports) <= set(find_instructions("EXPOSE")[0].split())
    for server in servers:
        assert [str(port["target"]) for port in server["ports"]] == image_ports
    assert len({port["published"] for s in servers for port in s["ports"]}) == 2 * len(servers)


def test_server_passes_health_check_and_loadtest(tmp_path):
    services = load_compose_services("compose.yaml")
    service, loadtest = services["amserve"], services["loadtest"]
    env = service["environment"]
    assert_memory_fits(parse_mebibytes(env["AMSERVE_MAX_MEMORY"]), int(service["mem_limit"]) >> 20)
    targets = {mount["target"] for mount in service["volumes"]}
    assert targets == {get_image_env()["AMSERVE_DATA"], "/keys"}
    with create_image_server(service.get("command"), env, tmp_path) as server:
        assert service["healthcheck"]["test"][:2] == ["CMD", "amserve"]
        run_image_client(service["healthcheck"]["test"][2:], {}, tmp_path, server.address)
        arguments = loadtest["entrypoint"][1:] + loadtest["command"] + SHORT_LOADTEST_ARGS
        run_image_client(arguments, loadtest["environment"], tmp_path, server.address)
        assert server.read_metric("amserve_sync_seconds_count") > 0
        assert post_list_request(server, SECRETS["AMSERVE_API_KEY"]) == 200
        assert post_list_request(server, "another-key") == 401
