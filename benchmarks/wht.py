"""Compare `amserve.wht` with fht-cpu, both in place and single-threaded.

AMSERVE_THREADS=1 python -m benchmarks.wht
AMSERVE_THREADS=1 AMSERVE_SIMD=avx2 python -m benchmarks.wht
"""

import numpy as np
from fht_cpu import fht

from amserve import wht
from amserve.kernels import VARIANT
from amserve.kernels.parallel import THREAD_COUNT
from amserve.kernels.transform import aligned_empty
from benchmarks.timing import print_table, time_best

BATCH_FLOATS = 1 << 17


def time_batch(width: int, offset_bytes: int) -> list[float]:
    """Return nanoseconds per row for amserve, fht-cpu, and fht-cpu with orthonormal scaling."""
    row_count = max(BATCH_FLOATS // width, 1)
    data = np.random.default_rng(0).standard_normal((row_count, width), np.float32)
    x = aligned_empty(data.size + offset_bytes // 4)[-data.size :].reshape(data.shape)
    scale = np.float32(width**-0.5)
    np.testing.assert_allclose(wht(data), fht(data, inplace=False) * scale, atol=1e-4)
    times = time_best(
        lambda: wht(x, out=x),
        lambda: fht(x, num_threads=THREAD_COUNT),
        lambda: np.multiply(fht(x, num_threads=THREAD_COUNT), scale, out=x),
        setup=lambda: np.copyto(x, data),
    )
    return [seconds / row_count * 1e9 for seconds in times]


def time_single_call(width: int, repeats: int = 1000) -> list[float]:
    """Return nanoseconds per single-vector call for amserve and fht-cpu."""
    x = np.zeros(width, np.float32)
    times = time_best(
        lambda: [wht(x, out=x) for _ in range(repeats)], lambda: [fht(x) for _ in range(repeats)]
    )
    return [seconds / repeats * 1e9 for seconds in times]


def main() -> None:
    for offset in (16, 0):
        rows = []
        for power in range(8, 21):
            nanos, unscaled, scaled = time_batch(1 << power, offset)
            rows.append((f"2^{power}", nanos, unscaled, unscaled / nanos, scaled, scaled / nanos))
        print_table(
            f"ns per row; {VARIANT}, {THREAD_COUNT} thread(s), {offset} bytes past a cache line",
            ["width", "amserve", "fht-cpu, unscaled", "ratio", "fht-cpu, scaled", "ratio"],
            rows,
        )
    calls = [(width, *time_single_call(width)) for width in (256, 4096)]
    print_table("ns per call on one vector", ["width", "amserve", "fht-cpu, unscaled"], calls)


if __name__ == "__main__":
    main()
