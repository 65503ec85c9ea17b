"""A stored key scores exactly 1, so `min_score=1` finds it."""

import numpy as np
import pytest

IDS = list(range(50))
KINDS = {
    "total": {"kind": "total"},
    "elm": {"kind": "elm", "width": 256},
    "chain": {"kind": "chain", "capacity": 64},
    "chain-total": {"kind": "chain", "stages": ["total", "elm"]},
}
KEYS = {
    "short": {"key_dim": 5},
    "long": {"key_dim": 200},
    "encoded": {"key_dim": 64, "encoder": {"image": [8, 8], "filters": 16, "grid": 3}},
}


def assert_exact_scores(channel, keys):
    result = channel.recall(keys, min_score=1)
    assert result.ids == IDS
    assert (result.scores == 1).all()
    assert [channel.recall(key, min_score=1).ids for key in keys[::7]] == IDS[::7]


@pytest.mark.parametrize("key_options", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_stored_key_scores_one(db, tmp_path, options, key_options):
    rng = np.random.default_rng(0)
    keys, others = 3 + rng.standard_normal((2, 50, key_options["key_dim"]), np.float32)
    values = rng.standard_normal((50, 3), np.float32)
    channel = db.create("c", value_dim=3, **options, **key_options)
    channel.store(keys[:45], values[:45], ids=IDS[:45])
    for row in IDS[45:]:
        channel.store(keys[row], values[row], ids=row)
    assert_exact_scores(channel, keys)
    targets = {"labels": IDS * 2} if options["kind"] == "chain" else {"values": [*values] * 2}
    channel.train(np.concatenate([keys, others]), **targets)
    assert_exact_scores(channel, keys)
    channel.snapshot(tmp_path / "snapshot")
    assert_exact_scores(db.restore("copy", tmp_path / "snapshot"), keys)
