"""The Dockerfile's steps, without a container engine."""

import json
import shutil
import subprocess

import pytest

from amserve.memories import KINDS
from tests.deploy.support import (
    ROOT,
    SHORT_LOADTEST_ARGS,
    create_image_server,
    find_instructions,
    get_image_env,
    run_program,
)
from tests.support.server import AMSERVE


def test_default_base_image_matches_python_version_file():
    assert f"PYTHON_VERSION={(ROOT / '.python-version').read_text().strip()}" in find_instructions(
        "ARG"
    )


def test_image_requires_api_key(tmp_path):
    variables = get_image_env() | {"AMSERVE_DATA": str(tmp_path), "AMSERVE_API_KEY": ""}
    with pytest.raises(RuntimeError, match="set --api-key"):
        run_program(*AMSERVE, *json.loads(*find_instructions("CMD")), env=variables, timeout=30)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_install_step_produces_working_server(tmp_path):
    context, prefix = tmp_path / "context", tmp_path / "opt"
    context.mkdir()
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    ignored_files = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    for path in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / path).is_dir():
            shutil.copytree(ROOT / path, context / path, ignore=ignored_files)
        else:
            shutil.copy(ROOT / path, context)
    (step,) = (step for step in find_instructions("RUN") if "pip install" in step)
    step = step.replace("/opt/amserve", str(prefix))
    subprocess.run(step, shell=True, cwd=context, check=True)
    shutil.rmtree(context)

    key = {"AMSERVE_API_KEY": "a-key-for-tests"}
    server = create_image_server(None, key, tmp_path)
    server.command = [
        prefix / "bin" / word for word in json.loads(*find_instructions("ENTRYPOINT"))
    ]
    with server:
        for kind in sorted(KINDS.keys() - {"switchnet"}):
            arguments = [
                "loadtest",
                "--address",
                server.address,
                *SHORT_LOADTEST_ARGS,
                "--kind",
                kind,
            ]
            run_program(*server.command, *arguments, "--mix=recall", env=key)
