"""Throughput of `Patches`, `SparseBits` and `GaussianNoise`, for small and large calls."""

from functools import partial

import numpy as np

from amserve.encoders import GaussianNoise, Patches, SparseBits
from benchmarks.timing import print_table, time_best


def main() -> None:
    rng = np.random.default_rng(0)
    rows = []
    for name, encoder, count in (
        ("Patches, 28 × 28", Patches((28, 28)), 1000),
        ("Patches, 32 × 32 × 3", Patches((32, 32, 3)), 1000),
        ("Patches, 224 × 224 × 3", Patches((224, 224, 3)), 32),
        ("SparseBits, 384 to 40 of 2,048", SparseBits(384), 10_000),
    ):
        batch = rng.random((count, encoder.in_dim), np.float32)
        single, batched = time_best(partial(encoder, batch[0]), partial(encoder, batch), seconds=1)
        rows.append([name, 1e6 * single, 1e6 * batched / count])
    print_table("Microseconds per row", ["Encoder", "Single row", "Batched"], rows)

    noise, baseline = GaussianNoise(), np.random.Generator(np.random.SFC64(0))
    rows = []
    for count in (256, 65_536, 1 << 24):
        calls = partial(noise, count), partial(baseline.standard_normal, count, np.float32)
        repeats = range(max(65_536 // count, 1))  # most small calls only read the buffered block
        loops = (lambda call=call, times=repeats: [call() for _ in times] for call in calls)
        rows.append([f"{count:,}", *(1e9 * s / count / len(repeats) for s in time_best(*loops))])
    print_table("Nanoseconds per sample", ["Samples", "GaussianNoise", "NumPy, SFC64"], rows)


if __name__ == "__main__":
    main()
