"""Truncations and bit flips in logs, checkpoints and snapshots."""

import logging
import math
import shutil
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.random import Generator

from amserve.api import messages
from amserve.api.errors import CorruptData
from amserve.engine.embedded import EmbeddedEngine
from tests.stress import Metrics
from tests.stress.workload import (
    CASES,
    build_setup_requests,
    generate_any_write,
    generate_valid_write,
)
from tests.support.reference_model import ChannelView, ReferenceModel, build_create_request

# The channel whose files are never corrupted.
_CONTROL_CHANNEL = "control"


def run_corruption_test(iterations: int) -> Metrics:
    """Corrupt one file per iteration, and count the outcomes by file type.

    The affected channel must raise CorruptData or be intact. Other channels must be intact.
    """
    rng, outcomes = np.random.default_rng(0), Counter[str]()
    logging.disable()
    try:
        for name in CASES:
            with tempfile.TemporaryDirectory() as root:
                outcomes += _test_channel(name, Path(root), math.ceil(iterations / len(CASES)), rng)
    finally:
        logging.disable(logging.NOTSET)
    return dict(sorted(outcomes.items()))


def _create_crash_image(name: str, root: Path, model: ReferenceModel, rng: Generator) -> Path:
    """Return a data directory after two crashes: a checkpoint, a closed log, a log with its WAL."""
    path = root / "initial"
    for run_index, write_count in enumerate((6, 3)):
        with closing(EmbeddedEngine(path)) as engine:
            if run_index == 0:
                assert model.send_requests(engine, build_setup_requests(name))
            for write_index in range(write_count):
                generate = generate_any_write if write_index % 2 else generate_valid_write
                model.send_request(engine, generate(rng, name))
                if (run_index, write_index) == (0, 2):
                    engine.execute(messages.CheckpointRequest(name))
            engine.snapshot(name, root / "snapshot", include_training_rows=True)
            path = path.copy(root / f"crash-{run_index}")
    return path


def _test_channel(name: str, root: Path, iterations: int, rng: Generator) -> Counter[str]:
    model, outcomes, copy = ReferenceModel(), Counter[str](), root / "copy"
    crash_image = _create_crash_image(name, root, model, rng)
    files = [path.relative_to(crash_image) for path in sorted(crash_image.glob("channels/*/*"))]
    files += [path for path in files if path.name.startswith("log")]  # double the logs' weight
    with closing(EmbeddedEngine(root / "control")) as engine:
        model.send_request(engine, build_create_request(_CONTROL_CHANNEL, CASES["total"]))
    shutil.copytree(root / "control", crash_image, dirs_exist_ok=True)
    expected, expected_control = (
        model.get_expected_view(name),
        model.get_expected_view(_CONTROL_CHANNEL),
    )
    for iteration in range(iterations):
        crash_image.copy(copy)
        if iteration % 5 == 0:
            target = (root / "snapshot").copy_into(copy)
        else:
            target = copy / files[rng.integers(len(files))]
        _corrupt_file(target, rng)
        with closing(EmbeddedEngine(copy)) as engine:
            try:
                if target.name == "snapshot":
                    engine.restore(messages.RestoreRequest("restored"), target)
                    view = ChannelView.capture(engine, "restored")
                    view._replace(position=expected.position).assert_same(expected)
                else:
                    ChannelView.capture(engine, name).assert_same(expected)
                outcome = "intact"
            except CorruptData:
                outcome = "detected"
            ChannelView.capture(engine, _CONTROL_CHANNEL).assert_same(expected_control)
            assert name in engine.execute(messages.ListChannelsRequest("")).names
        outcomes[f"{target.stem.partition('-')[0]}: {outcome}"] += 1
        shutil.rmtree(copy)
    return outcomes


def _corrupt_file(path: Path, rng: Generator) -> None:
    """Truncate `path` or flip one bit, with offsets biased towards nonzero and header bytes."""
    data = bytearray(path.read_bytes())
    regions = (np.flatnonzero(data), np.arange(min(len(data), 128)), np.arange(len(data)))
    offset = int(rng.choice(regions[rng.choice(3, p=(0.6, 0.2, 0.2))]))
    if rng.random() < 0.3:
        del data[offset - offset % rng.choice((1, 4096)) :]
    else:
        data[offset] ^= 1 << int(rng.integers(8))
    path.write_bytes(data)
