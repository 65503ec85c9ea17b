"""Run the containers that a manifest describes as plain processes on loopback."""

import http.client
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from amserve.cli import main
from tests.support.server import AMSERVE, Server

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "amserve"
# Appended to a manifest's `amserve loadtest` arguments, which they override.
SHORT_LOADTEST_ARGS = ["--duration", "0.3", "--warmup", "0", "--entries", "100", "--rate", "200"]
LIST_PATH = "/amserve.v1.Admin/Channels"
SECRETS = {
    "AMSERVE_API_KEY": "a-key-for-tests",
    "GRAFANA_PASSWORD": "a-password",
    "NATS_PASSWORD": "1k #$x",
}


def require_program(name):
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run_program(name, *arguments, env=None, **run_options):
    """Return the stdout of `name`. Raise RuntimeError with its output if it exits nonzero."""
    command, env = [require_program(name), *map(str, arguments)], os.environ | (env or {})
    result = subprocess.run(command, capture_output=True, text=True, env=env, **run_options)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


@contextmanager
def run_daemon(name, *arguments, log_path, env=None):
    """Run `name` for the duration of a `with` block, with its output in `log_path`."""
    with log_path.open("w") as log:
        command = [require_program(name), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def wait_until(condition, timeout=60):
    """Poll `condition` until it is true, retrying on OSError and RuntimeError."""
    deadline, last_error = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except (OSError, RuntimeError) as error:
            last_error = error
        time.sleep(0.2)
    raise AssertionError(f"condition not met within timeout={timeout} s; last error: {last_error}")


def find_instructions(keyword):
    """Return the argument text of each Dockerfile instruction that starts with `keyword`."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def get_image_env():
    """Return the environment variables that the Dockerfile sets, except PATH."""
    pairs = (word.split("=", 1) for word in shlex.split(*find_instructions("ENV")))
    return {name: value for name, value in pairs if name != "PATH"}


def load_compose_services(filename, env=SECRETS):
    """Return the services of a Compose file, as `docker-compose config` resolves them."""
    arguments = ["--env-file=/dev/null", "--profile=loadtest", "config", "--format=json"]
    text = run_program("docker-compose", "-f", DEPLOY / "compose" / filename, *arguments, env=env)
    return json.loads(text)["services"]


def _build_container_env(command, env, root):
    """Check that `command` reads each AMSERVE_* variable, and move absolute paths under `root`."""
    supported = {parameter.envvar for parameter in main.get_command(None, command).params}
    assert {name for name in env if name.startswith("AMSERVE_")} <= supported
    env = get_image_env() | env
    return {name: re.sub("^(?=/)", str(root), value) for name, value in env.items()}


def create_image_server(arguments, env, root):
    """Return the image's server, unstarted, on loopback ports and with `root` as its `/`."""
    assert (arguments or json.loads(*find_instructions("CMD"))) == ["serve"]
    server = Server(env=_build_container_env("serve", env, root))
    server.flags = []
    return server


def post_list_request(server, api_key):
    """Return the HTTP status of a channel listing through the HTTP port of `server`."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
    address = server.http_address.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("POST", LIST_PATH, b"{}", headers)
        return connection.getresponse().status


def run_image_client(arguments, env, root, address):
    """Run `amserve ARGUMENTS` as the image would, with AMSERVE_ADDRESS set to `address`."""
    env = _build_container_env(arguments[0], env, root) | {"AMSERVE_ADDRESS": address}
    return run_program(*AMSERVE, *arguments, env=env)


def parse_mebibytes(quantity):
    return float(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


def assert_memory_fits(quota_mib, limit_mib):
    """Assert that channels, a copy, pending requests and overhead use 80-100% of `limit_mib`."""
    assert 0.8 * limit_mib < quota_mib * (2 + 1 / 3) + 400 < limit_mib
