"""Check the loaded kernel variant against the oracle, and print a digest of its results."""

import hashlib

import numpy as np

import amserve
from amserve import encoders
from amserve.kernels import VARIANT
from amserve.kernels.transform import aligned_empty
from amserve.memories.base import EntryBatch, Query, TrainBatch
from amserve.memories.switchnet import SwitchNet, SwitchNetOptions
from amserve.memories.total import Total, TotalOptions, TotalRecallOptions
from tests.kernels import oracles


def generate_results():
    """Yield arrays that must be bit-identical for every variant and thread count."""
    rng = np.random.default_rng(0)
    for power in range(20):
        x = rng.standard_normal(1 << power, np.float32)
        expected = oracles.compute_wht(x)
        for offset in (0, 1, 4):
            out = aligned_empty(x.size + offset)[offset:]
            assert np.abs(amserve.wht(x, out=out) - expected).max() < 1e-5
            yield out
    yield amserve.wht(rng.standard_normal((999, 4096), np.float32))
    yield amserve.RandomProjection(100, 3000, 3, seed=5)(rng.random((999, 100)))
    yield encoders.Patches((28, 28))(rng.random((50, 784)))
    yield encoders.Patches((9, 21, 3), patch=5, filters=272)(rng.random((9, 21, 3)))
    yield encoders.Reservoir(3, 500, leak=0.7, input_scale=2)(rng.standard_normal((99, 3)))
    yield encoders.fastrp(rng.integers(3000, size=(9000, 2)), 300)[1]
    yield encoders.SparseBits(5)(rng.integers(2, size=(300, 5)))
    yield encoders.GaussianNoise()(9999)

    for options in (
        {"key_dim": 300, "value_dim": 200, "capacity": 64},
        {"key_dim": 3, "value_dim": 2},
        {"key_dim": 8, "value_dim": 8, "step": "fixed"},
        {"key_dim": 8, "value_dim": 8, "step": "fixed", "mixing": False},
    ):
        memory = Total(TotalOptions(**options))
        keys = rng.random((200, options["key_dim"]), np.float32)
        values = rng.random((200, options["value_dim"]), np.float32)
        slots = np.arange(32)
        memory.stage_entries(
            EntryBatch(slots[:0], slots, keys[:32], values[:32], None, slots), False
        )()
        memory.stage_train(TrainBatch(keys[40:], values[40:], None, None), False)()
        result = memory.recall(keys, Query(1, TotalRecallOptions(), 0, None, 0))
        yield from (result.values, result.scores, result.slots, *memory.export_state().values())

    keys, labels = rng.random((600, 70), np.float32), rng.integers(40, size=600)
    for options in ({"block": 4}, {"block": 1, "value_dim": 3, "width": 16}):
        net = SwitchNet(SwitchNetOptions(key_dim=70, **options))
        targets = (keys[:, :3].copy(), None) if net.returns_estimates else (None, labels)
        net.stage_train(TrainBatch(keys, *targets, keys[:, 5].copy()), False)()
        result = net.recall(keys, Query(1, None, 0, None, 0))
        yield result.values if net.returns_estimates else result.labels
        yield from (result.scores, *net.export_state().values())

    keys = rng.standard_normal((2500, 100), np.float32)
    cues = keys[:200] + rng.standard_normal((200, 100), np.float32)
    for kind, row_count in (("chain", 2500), ("total", 400)):  # past their exhaustive sizes
        channel = amserve.open().create("c", kind, key_dim=100, value_dim=9)
        channel.store(keys[:row_count], keys[:row_count, :9], ids=range(row_count))
        result = channel.recall(cues, min_score=-1)
        yield from (result.values, result.scores, np.float64(channel.info()["min_score"]))


if __name__ == "__main__":
    digest = hashlib.sha256()
    for array in generate_results():
        digest.update(array.tobytes())
    print(VARIANT, digest.hexdigest())
