"""The stress tests, which take about two hours at full size: python -m tests.stress [NAME...]"""

import argparse
import math
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from tests.stress import (
    Metrics,
    corruption,
    crash,
    disk_faults,
    full_disk,
    fuzz,
    large_data,
    lost_responses,
    memory,
    overload,
    soak,
)


def build_tests(scale: float, build_directory: Path | None) -> dict[str, Callable[[], Metrics]]:
    """Return each test by name, at `scale` times its full size."""

    def shrink(size: float, minimum: int = 1) -> int:
        """`minimum` is the smallest size at which the test's assertions are meaningful."""
        return max(math.ceil(size * scale), minimum)

    return {
        "crash": lambda: crash.run_crash_test(shrink(1000), server_count=shrink(4)),
        "disk": lambda: disk_faults.run_disk_tests(shrink(400, 80), stride=math.ceil(1 / scale)),
        "full-disk": lambda: full_disk.run_full_disk_tests(disk_bytes=shrink(256, 24) << 20),
        "corruption": lambda: corruption.run_corruption_test(iterations=shrink(1000)),
        "lost-responses": lambda: lost_responses.run_retry_test(shrink(1000, 200), shrink(10)),
        "fuzz": lambda: fuzz.run_fuzzers(shrink(600), build_directory),
        "overload": lambda: overload.check_overload_limits(shrink(60, 15), idle_streams=200),
        "soak": lambda: soak.check_memory_growth(minutes=shrink(20), step_rate=150),
        "memory": lambda: memory.check_process_size(shrink(128, 64), shrink(1024, 128)),
        "snapshot": lambda: large_data.check_snapshot_memory(shrink(1024, 512) << 20),
        "large": lambda: large_data.run_large_request_test(batch_bytes=shrink(600_000_000)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=build_tests(1, None), help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="factor on every test's size")
    parser.add_argument(
        "--build-directory", type=Path, help="keeps the fuzzers' AddressSanitizer build for reuse"
    )
    args = parser.parse_args()
    if not args.scale > 0:
        parser.error(f"--scale must be positive, got {args.scale}")
    tests, failure_count = build_tests(args.scale, args.build_directory), 0
    for name in args.names or tests:
        print(name, flush=True)
        start_time = time.monotonic()
        try:
            for metric, value in tests[name]().items():
                print(f"  {metric}: {round(value, 3)}")
        except Exception:
            traceback.print_exc()
            failure_count += 1
        print(f"  duration, s: {time.monotonic() - start_time:.0f}", flush=True)
    return failure_count


if __name__ == "__main__":
    sys.exit(main())
