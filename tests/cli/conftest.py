import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import amserve
from amserve.cli import main


class Cli:
    """Runs commands in this process, on the data directory or server that `flags` select."""

    def __init__(self, flags, database):
        self.flags, self.database = flags, database

    def __call__(self, line, exit_code=0):
        result = CliRunner().invoke(main, [*shlex.split(line), *self.flags], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    def run_json(self, line, exit_code=0):
        return [json.loads(row) for row in self(f"{line} --json", exit_code).stdout.splitlines()]


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ADDRESS", "DATA", "API_KEY"):
        monkeypatch.delenv(f"AMSERVE_{name}", raising=False)


@pytest.fixture
def default_cli():
    return Cli([], None)


@pytest.fixture
def local():
    return Cli(["--data", "data"], lambda: amserve.open(Path("data")))


@pytest.fixture
def served(server, remote):
    return Cli(["--address", server.address], lambda: amserve.connect(server.address))


@pytest.fixture(params=["local", "served"])
def cli(request):
    return request.getfixturevalue(request.param)
