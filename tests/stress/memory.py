"""The documented process size: 7/3 of `max_memory` plus 200 MiB. Linux only.

Each case runs in its own process, whose peak resident set size includes the caller's arrays.
"""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import amserve
from amserve.api.limits import MAX_DIM
from tests.stress import Metrics
from tests.stress.sampling import MIB, get_peak_rss_mib
from tests.support.disk import run_in_subprocess
from tests.support.vectors import generate_unit_rows

_OVERHEAD_MIB = 200
_MAX_BATCH_BYTES, _MAX_BATCH_ROWS = 16 * MIB, 1024
_LABELS = {"key_dim": 16}
_VALUES = {"key_dim": 16, "value_dim": 4}
# A kind, its options, and the option that is halved from its legal maximum until the channel fits.
_LARGEST_OPTIONS = [
    ("total", _VALUES | {"capacity": 1024}, "capacity"),
    ("total", _VALUES | {"capacity": 64, "density": 4096}, "density"),
    ("elm", _LABELS | {"width": 524_288}, "width"),
    ("elm", _VALUES | {"trainer": "gradient", "width": 524_288}, "width"),
    ("elm", _LABELS | {"trainer": "delta", "width": 524_288}, "width"),
    ("elm", _VALUES | {"capacity": 8192}, "capacity"),
    ("elm", _LABELS | {"max_labels": 1 << 20}, "max_labels"),
    ("chain", _LABELS | {"positions": 1024, "capacity": 8192}, "capacity"),
    ("sparse", _VALUES | {"capacity": 1 << 25}, "capacity"),
    ("switchnet", _VALUES | {"width": MAX_DIM}, "width"),
    ("switchnet", _LABELS | {"depth": 256}, "depth"),
    *(
        (kind, _VALUES | {name: MAX_DIM}, name)
        for kind in ("total", "elm", "chain", "sparse", "switchnet")
        for name in ("key_dim", "value_dim")
    ),
]


def check_process_size(max_memory_mib: int, restore_max_memory_mib: int) -> Metrics:
    """Run every case, and return each one's peak as a fraction of the documented bound."""
    cases: dict[str, tuple[Any, ...]] = {
        "restore payloads": (restore_over_itself, restore_max_memory_mib, "payloads"),
        "restore values": (restore_over_itself, restore_max_memory_mib, "values"),
        "restore keys": (restore_over_itself, max_memory_mib, "keys"),
        "chain, 16 MB train": (train_chain, 512),
    }
    for kind, options, option in _LARGEST_OPTIONS:
        name = " ".join(filter(None, (kind, options.get("trainer"), "largest", option)))
        cases[name] = (use_largest_channel, max_memory_mib, kind, options, option)
    with ThreadPoolExecutor(2) as pool:
        fractions = pool.map(lambda case: measure_peak_fraction(*case), cases.values())
        metrics = dict(zip(cases, fractions, strict=True))
    assert max(metrics.values()) <= 1, metrics
    return metrics


def measure_peak_fraction(function: Any, max_memory_mib: int, *arguments: Any) -> float:
    """Return the peak RSS of a process that calls `function`, as a fraction of the bound."""
    peak_mib = run_in_subprocess(function, max_memory_mib, *arguments)
    return peak_mib / (max_memory_mib * 7 / 3 + _OVERHEAD_MIB)


def restore_over_itself(max_memory_mib: int, content: str) -> float:
    """Fill the quota with `content`; checkpoint, snapshot, restore and recover; return peak MiB."""
    key_dim = 1024 if content == "keys" else 16
    value_dim = 4096 if content == "values" else None
    row_count = 8 if content == "payloads" else 512
    with tempfile.TemporaryDirectory() as directory:
        path, snapshot = Path(directory, "data"), Path(directory, "snapshot")
        with amserve.open(path, max_memory=max_memory_mib * MIB) as db:
            channel = db.create("c", "sparse", key_dim=key_dim, value_dim=value_dim)
            with suppress(amserve.CapacityExceeded):
                for seed in itertools.count():
                    if channel.info()["bytes"] > 0.93 * max_memory_mib * MIB:
                        break
                    payloads = [bytes([row]) * MIB for row in range(8)] if row_count == 8 else None
                    values = np.ones((row_count, value_dim), np.float32) if value_dim else None
                    keys = generate_unit_rows(row_count, key_dim, seed)
                    channel.store(keys, values, payloads=payloads)
            entry_count = channel.count()
            channel.checkpoint()
            channel.snapshot(snapshot)
            try:
                db.restore("c", snapshot, replace=True)
            except amserve.CapacityExceeded:
                assert content != "payloads"  # only arrays need a temporary copy
                db.drop("c")
                db.restore("c", snapshot)
        with amserve.open(path, max_memory=max_memory_mib * MIB) as db:
            assert db["c"].count() == entry_count > 0
    return get_peak_rss_mib()


def train_chain(max_memory_mib: int) -> float:
    """Train 16 MB of narrow keys into a chain with the longest code, and return the peak MiB."""
    keys = generate_unit_rows(250_000, 16)
    with amserve.open(max_memory=max_memory_mib * MIB) as db, suppress(amserve.CapacityExceeded):
        channel = db.create("c", "chain", key_dim=16, positions=1024)
        channel.train(keys, labels=keys[:, :4].argmax(axis=1))
        channel.recall(keys[0])
    return get_peak_rss_mib()


def use_largest_channel(
    max_memory_mib: int, kind: str, options: dict[str, Any], option: str
) -> float:
    """Run every verb on the largest channel that `max_memory_mib` admits; return the peak MiB."""
    with tempfile.TemporaryDirectory() as directory:
        with amserve.open(directory, max_memory=max_memory_mib * MIB) as db:
            while "c" not in db.channels():
                try:
                    channel = db.create("c", kind, **options)
                except amserve.CapacityExceeded, amserve.InvalidArgument:
                    assert options[option] > 1
                    options[option] //= 2
            key_dim, value_dim = options["key_dim"], options.get("value_dim", 0)
            row_count = min(_MAX_BATCH_BYTES // (4 * (key_dim + value_dim)), _MAX_BATCH_ROWS)
            keys = generate_unit_rows(row_count, key_dim)
            columns = {"values": generate_unit_rows(row_count, value_dim, 1)} if value_dim else {}
            labels = {"labels": np.arange(row_count) % 100}
            if kind != "sparse":
                targets = labels if kind == "chain" or not columns else columns
                with suppress(amserve.CapacityExceeded):
                    channel.train(keys, **targets)
            if kind != "switchnet":
                rows = slice(min(row_count, channel.info()["capacity"] or row_count))
                targets = {name: column[rows] for name, column in (columns or labels).items()}
                with suppress(amserve.CapacityExceeded, amserve.KeyTooClose):
                    channel.store(keys[rows], **targets)
            assert len(channel.recall(keys).scores) == row_count
            channel.checkpoint()
        with amserve.open(directory, max_memory=max_memory_mib * MIB) as db:
            db["c"].recall(keys[0])
    return get_peak_rss_mib()
