import os
import subprocess
import sys
from pathlib import Path

import pytest

from amserve.kernels import SUPPORTED_VARIANTS
from amserve.kernels.parallel import THREAD_COUNT


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def test_results_are_bit_identical_across_variants_and_thread_counts():
    digests = set()
    for variant, threads in zip([SUPPORTED_VARIANTS[0], *SUPPORTED_VARIANTS], "1234", strict=False):
        environment = {"AMSERVE_SIMD": variant, "AMSERVE_THREADS": threads}
        result = run_python("-m", "tests.kernels.fingerprint", **environment)
        assert result.returncode == 0, result.stderr
        loaded_variant, digest = result.stdout.split()
        assert loaded_variant == variant
        digests.add(digest)
    assert len(digests) == 1


def test_unknown_variant_is_rejected():
    result = run_python("-c", "import amserve.kernels", AMSERVE_SIMD="mmx")
    assert "AMSERVE_SIMD is 'mmx'" in result.stderr


@pytest.mark.skipif(THREAD_COUNT < 2, reason="needs at least two CPUs")
def test_blas_thread_count_is_capped():
    script = (
        "import amserve, threadpoolctl; amserve.open().create('c', 'elm', key_dim=2); "
        "print(min(blas['num_threads'] for blas in threadpoolctl.threadpool_info()))"
    )
    for threads in ("1", "2"):
        result = run_python("-c", script, AMSERVE_THREADS=threads, OPENBLAS_NUM_THREADS="2")
        assert result.stdout.strip() == threads, result.stderr
