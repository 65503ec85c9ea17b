"""The `amserve-client` distribution is a consistent, self-sufficient subset of `amserve`."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import amserve
from tests.support.server import AMSERVE

ROOT = Path(__file__).parents[2]
FULL = tomllib.loads((ROOT / "pyproject.toml").read_text())
CLIENT = tomllib.loads((ROOT / "packages/amserve-client/pyproject.toml").read_text())


def test_metadata_matches_full_distribution():
    full, client = FULL["project"], CLIENT["project"]
    for field in ("version", "requires-python", "license"):
        assert client[field] == full[field]
    requirements = {*client["dependencies"], *client["optional-dependencies"]["grpc"]}
    assert requirements <= set(full["dependencies"])


def test_listed_packages_suffice_for_a_client(tmp_path):
    source_root = Path(amserve.__file__).parents[1]
    for package in CLIENT["tool"]["setuptools"]["packages"]:
        (directory := tmp_path / package.replace(".", "/")).mkdir()
        for path in (source_root / directory.relative_to(tmp_path)).glob("*.py"):
            shutil.copy(path, directory)
    (metadata := tmp_path / "amserve_client-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: amserve-client\nVersion: 0\n")
    server_command = ["env", f"PYTHONPATH={source_root}", *AMSERVE]
    subprocess.run(
        [sys.executable, Path(__file__).with_name("check_client.py"), *server_command],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        check=True,
    )
