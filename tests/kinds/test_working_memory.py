"""Large batches are computed in blocks, with the same results, and refits never run inline."""

import os
import subprocess
import sys

import numpy as np
import pytest

import amserve
import amserve.encoders
from amserve.memories.base import Query, TrainBatch
from amserve.memories.chain import codeword_classifier as chain_labels
from amserve.memories.chain import memory as chain_memory
from amserve.memories.elm import Elm, entries, options
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(700, 40)
LABELS = KEYS[:, :5].argmax(axis=1)


def compare_with_small_blocks(monkeypatch, limits, **channel_options):
    results = []
    for patches in ((), limits):
        for patch in patches:
            monkeypatch.setattr(*patch)
        with amserve.open() as db:
            channel = db.create("c", key_dim=40, **channel_options)
            channel.train(KEYS[:10], labels=LABELS[:10])
            channel.train(KEYS[10:600], labels=LABELS[10:600], weights=np.arange(590) % 3)
            channel.store(KEYS[600:650], labels=LABELS[:50])
            results.append(channel.recall(KEYS[550:], k=3, min_score=-1))
    assert results[0].labels == results[1].labels
    np.testing.assert_allclose(results[0].scores, results[1].scores, atol=1e-4)


def test_elm_blocks_change_no_result(monkeypatch):
    limits = [(options, "MAX_BATCH_ELEMENTS", 7 * 256), (entries, "_MAX_BLOCK_ELEMENTS", 2 * 256)]
    compare_with_small_blocks(monkeypatch, limits, kind="elm", trainer="gradient", width=256)


@pytest.mark.parametrize("stage", ["elm", "total"])
def test_chain_blocks_change_no_result(monkeypatch, stage):
    size = 64 * 256
    limits = [
        (chain_labels, "_MAX_TRAIN_ELEMENTS", size),
        (chain_memory, "_MAX_BLOCK_ELEMENTS", size),
    ]
    compare_with_small_blocks(monkeypatch, limits, kind="chain", stages=[stage, "elm"], capacity=64)


def test_chain_train_rejected_in_later_block_changes_nothing(monkeypatch):
    monkeypatch.setattr(chain_labels, "_MAX_TRAIN_ELEMENTS", 64 * 256)
    with amserve.open() as db:
        channel = db.create("c", "chain", key_dim=80, stages=["total", "elm"])
        keys = generate_unit_rows(200, 80)
        channel.train(keys[:10], labels=LABELS[:10])
        expected = channel.recall(keys[:20], min_score=-1).scores
        keys[150] *= 5e-15 / np.abs(keys[150]).max() / 20
        with pytest.raises(amserve.InvalidArgument, match="row 150"):
            channel.train(keys, labels=LABELS[:200])
        np.testing.assert_array_equal(channel.recall(keys[:20], min_score=-1).scores, expected)


def test_elm_recall_is_inline_only_after_a_low_rank_update():
    memory, is_inline = Elm(options.ElmOptions(key_dim=40, width=128)), []
    for start, stop in [(0, 64), (64, 65), (65, 96), (96, 128), (128, 129), (129, 200)]:
        memory.stage_train(TrainBatch(KEYS[start:stop], None, LABELS[start:stop], None), False)()
        is_inline.append(memory.max_inline_rows > 0)
        memory.recall(KEYS[:1], Query(1, None, -1, None, 0))
        assert memory.max_inline_rows > 0
    # The scaler is refitted at 96 rows, and a block is complete at 128.
    assert is_inline == [False, True, False, False, True, False]


def test_python_cpu_count_caps_blas_threads():
    code = (
        "import amserve.kernels.linalg, threadpoolctl;"
        "print(min(pool['num_threads'] for pool in threadpoolctl.threadpool_info()))"
    )
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    environment["PYTHON_CPU_COUNT"] = "1"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"1"


def test_huge_integer_is_an_invalid_real():
    with pytest.raises(amserve.InvalidArgument, match=r"radius .* an integer of 33,220 bits"):
        amserve.encoders.Reservoir(2, radius=10**10000)
