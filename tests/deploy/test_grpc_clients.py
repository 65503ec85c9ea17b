"""The grpcurl commands of docs/server.md and the Node example, against a real server."""

import json
import re

import pytest

import amserve
from tests.deploy.support import ROOT, require_program, run_program
from tests.support.server import Server

API_KEY = "a-key-for-tests"


@pytest.fixture(scope="module")
def client_env():
    """Environment of a client of an authenticated server. Tests must drop their channels."""
    with Server(None, "--api-key", API_KEY) as server:
        yield {"AMSERVE_ADDRESS": server.address, "AMSERVE_API_KEY": API_KEY}
        with amserve.connect(server.address, api_key=API_KEY) as db:
            assert db.channels() == []


def test_documented_grpcurl_commands_run(client_env, tmp_path):
    require_program("grpcurl")
    section = (ROOT / "docs/server.md").read_text().split("## gRPC")[1].split("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    stdout = run_program("bash", "-ec", script, env=client_env, cwd=tmp_path)
    stdout = stdout.replace("callId", "call_id")
    replies = [json.loads(text) for text in re.findall(r"^\{$.*?^\}$", stdout, re.M | re.S)]
    (recalled,) = (reply for reply in replies if "found" in reply)
    assert recalled["labels"] == {"texts": ["warm"]}
    streamed = {item["call_id"]: item for reply in replies for item in reply.get("replies", ())}
    assert streamed["1"]["counted"] == {"count": "2"}
    assert streamed["2"]["error"]["reason"] == "NOT_FOUND"


def test_node_example_runs(client_env):
    example = ROOT / "examples" / "node"
    if not (example / "node_modules").is_dir():
        pytest.skip("run `npm install` in examples/node")
    stdout = run_program("node", example / "client.js", env=client_env)
    assert stdout == "unary: middle 0.99\nerror: INVALID_ARGUMENT\nstream: low middle high\n"
