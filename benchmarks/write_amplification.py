"""Bytes written per payload byte stored, from creation to close. Linux only.

python benchmarks/write_amplification.py [MEGABYTES...]
"""

import os
import sys
import tempfile
import time

import numpy as np
import psutil

import amserve

_PAYLOAD_BYTES, _BATCH_ROWS, _KEY_DIM = 100_000, 10, 32
# Slow enough for the maintenance thread to write every checkpoint that its policy calls for.
_PAUSE_SECONDS = 0.02


def measure_amplification(megabytes: int) -> float:
    """Store `megabytes` of payloads, 1 MB per request, and return the ratio of bytes written."""
    rng, process = np.random.default_rng(0), psutil.Process()
    payloads = [os.urandom(_PAYLOAD_BYTES)] * _BATCH_ROWS
    initial_bytes = process.io_counters().write_chars
    with tempfile.TemporaryDirectory() as directory, amserve.open(directory) as db:
        channel = db.create("c", "sparse", key_dim=_KEY_DIM)
        for _ in range(megabytes):
            channel.store(rng.standard_normal((_BATCH_ROWS, _KEY_DIM)), payloads=payloads)
            time.sleep(_PAUSE_SECONDS)
    return (process.io_counters().write_chars - initial_bytes) / (megabytes * 1e6)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (250, 500, 1000)):
        print(f"{size:,} MB stored: {measure_amplification(size):.2f}x written", flush=True)
