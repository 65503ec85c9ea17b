"""CPU and memory limits of this process, from cgroup v2 or v1."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def read_cpu_quota(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float:
    """Return the CPU quota in cores, or infinity if there is none.

    Args:
        root: Mount point of the cgroup file system.
        membership: File that lists the cgroups of this process.
    """
    v1_names = ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
    quotas = _read_limits(root, membership, "cpu.max", v1_names)
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)


def read_memory_limit(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float:
    """Return the memory limit in bytes, or infinity. The arguments are as in `read_cpu_quota`."""
    limits = _read_limits(root, membership, "memory.max", ["memory/memory.limit_in_bytes"])
    return min((limit for (limit,) in limits), default=math.inf)


def _read_limits(
    root: Path, membership: Path, v2_name: str, v1_names: list[str]
) -> Iterator[list[int]]:
    """Yield the integers in `v2_name` for this cgroup and each ancestor, and in `v1_names`."""
    sources = [[root / v2_name], [root / name for name in v1_names]]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            if line.startswith("0::/"):
                group = Path(line.removeprefix("0::/"))
                sources += [[root / ancestor / v2_name] for ancestor in (group, *group.parents)]
    for files in sources:
        try:
            numbers = [int(token) for file in files for token in file.read_text().split()]
        except OSError, ValueError:  # the controller is absent, or the value is "max"
            continue
        if numbers:
            yield numbers
