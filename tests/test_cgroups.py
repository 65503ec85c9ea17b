import math

import pytest

from amserve.runtime.cgroups import read_cpu_quota, read_memory_limit


def write_cgroup_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root, root / "self"


@pytest.mark.parametrize(
    ("files", "expected_cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"self": "0::/a/b", "a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_read_cpu_quota_supports_v1_and_v2(tmp_path, files, expected_cores):
    assert read_cpu_quota(*write_cgroup_files(tmp_path, files)) == expected_cores


@pytest.mark.parametrize(
    ("files", "expected_bytes"),
    [
        ({"memory.max": "max"}, math.inf),
        ({"memory.max": "4096"}, 4096),
        ({"self": "0::/system.slice/a", "system.slice/a/memory.max": "8192"}, 8192),
        ({"memory/memory.limit_in_bytes": "1024"}, 1024),
    ],
)
def test_read_memory_limit_supports_v1_and_v2(tmp_path, files, expected_bytes):
    assert read_memory_limit(*write_cgroup_files(tmp_path, files)) == expected_bytes
