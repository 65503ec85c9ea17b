"""Coverage-guided fuzzing with atheris, on kernels built with AddressSanitizer.

Only amserve's Python code is instrumented for coverage.
"""

import filecmp
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.stress import Metrics

# By name, since the fuzzer must instrument amserve at its first import.
TARGET_CLASSES = {
    "snapshot": "fuzz_targets:SnapshotTarget",
    "log": "fuzz_targets:LogTarget",
    "request": "fuzz_targets:RequestTarget",
    "filter": "fuzz_parsers:FilterTarget",
    "keys": "fuzz_parsers:KeysFileTarget",
    "http": "fuzz_parsers:HttpTarget",
    "json": "fuzz_parsers:JsonTarget",
}
_PROJECT_ROOT = Path(__file__).parents[2]
_BUILD_SCRIPT = """
import setuptools, sys
from distutils.core import run_setup
project = run_setup("setup.py", ["build_ext", "--inplace", "-j1"], "commandline")
project.ext_modules = [e for e in project.ext_modules if e.name.split(".")[-2] in sys.argv[1:]]
for extension in project.ext_modules:
    extension.extra_compile_args += ["-O1", "-g1", "-fsanitize=address"]
project.run_commands()
"""
# Writes slot 1 of a 1-slot table, to verify that the sanitizer is active.
_OVERFLOW_SCRIPT = """
from amserve.kernels.columns import EntryColumns
EntryColumns(1).put([1], [0], [None], [None], [0], [0.0], [0])
"""
_LIBFUZZER_FLAGS = [
    "-rss_limit_mb=4096",
    "-verbosity=0",
    "-detect_leaks=0",
    "-report_slow_units=999",
]


def create_target(name: str) -> Any:
    """Return a new instance of the `FuzzTarget` called `name`."""
    return pkgutil.resolve_name(f"tests.stress.{TARGET_CLASSES[name]}")()


def run_fuzzers(cpu_seconds: float, build_directory: Path | None = None) -> Metrics:
    """Fuzz each target for `cpu_seconds`. A failing input is saved in the working directory.

    If `build_directory` has an earlier build, only the kernels that have changed are compiled.
    """
    with tempfile.TemporaryDirectory() as directory:
        _build_with_sanitizer(build_root := (build_directory or Path(directory)).resolve())
        return {
            f"{name}: {metric}": value
            for name in TARGET_CLASSES
            for metric, value in _spawn_fuzzer(name, cpu_seconds, build_root, directory).items()
        }


def _build_with_sanitizer(build_root: Path) -> None:
    """Copy the project to `build_root` and build this CPU's kernels there."""
    # Imported late: the fuzzer subprocess must instrument amserve at its first import.
    from amserve.kernels import VARIANT

    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("src", "tests/support", "tests/stress"):
        source, target = _PROJECT_ROOT / name, build_root / name
        shutil.copytree(source, target, False, ignore, _copy_if_changed, dirs_exist_ok=True)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        _copy_if_changed(_PROJECT_ROOT / name, build_root / name)
    command = [sys.executable, "-c", _BUILD_SCRIPT, "kernels", VARIANT]
    subprocess.run(command, cwd=build_root, check=True, stdout=subprocess.DEVNULL)
    command = [sys.executable, "-c", _OVERFLOW_SCRIPT]
    result = subprocess.run(command, env=_get_env(build_root), capture_output=True, text=True)
    assert "heap-buffer-overflow" in result.stderr, f"overflow not detected: {result.stderr}"


def _copy_if_changed(source: Path | str, target: Path | str) -> None:
    if not (Path(target).exists() and filecmp.cmp(source, target, shallow=False)):
        shutil.copy(source, target)


def _spawn_fuzzer(name: str, cpu_seconds: float, build_root: Path, directory: str) -> Metrics:
    corpus = Path(directory, name)
    # -P imports `tests` from build_root instead of the working directory.
    command = [sys.executable, "-P", "-m", __name__, name, str(cpu_seconds), corpus]
    result = subprocess.run(command, env=_get_env(build_root), stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, f"fuzz target {name!r} failed: {result.stdout}"
    new_inputs = [path for path in corpus.iterdir() if not path.name.startswith("seed")]
    assert new_inputs, f"fuzz target {name!r} added no input to the corpus"
    return json.loads(result.stdout.splitlines()[-1]) | {"new corpus inputs": len(new_inputs)}


def _get_env(build_root: Path) -> dict[str, str]:
    import atheris

    return os.environ | {
        "LD_PRELOAD": str(Path(atheris.path(), "asan_with_fuzzer.so")),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONPATH": f"{build_root / 'src'}:{build_root}",
        "OPENBLAS_NUM_THREADS": "1",
        "AMSERVE_THREADS": "1",
    }


def _fuzz_target(name: str, cpu_seconds: float, corpus: Path) -> None:
    import atheris

    with atheris.instrument_imports(include=["amserve"]):
        target = create_target(name)
    corpus.mkdir(exist_ok=True)
    seeds = [seed for seed in target.generate_seeds() if len(seed) <= target.max_length]
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    metrics, start_time = {"inputs": 0, "accepted": 0}, time.process_time()

    def test_one_input(data: bytes) -> None:
        nonlocal start_time
        if metrics["inputs"] <= len(seeds):  # the initial corpus is outside `cpu_seconds`
            start_time = time.process_time()
        metrics["inputs"] += 1
        metrics["accepted"] += target.try_input(data)
        if (elapsed := time.process_time() - start_time) >= cpu_seconds:
            print(json.dumps(metrics | {"CPU seconds": round(elapsed)}), flush=True)
            target.close()
            os._exit(0)

    flags = [f"-max_len={target.max_length}", *_LIBFUZZER_FLAGS]
    atheris.Setup([name, str(corpus), *flags], test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    _fuzz_target(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]))
