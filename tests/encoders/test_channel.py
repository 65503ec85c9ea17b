"""Channels with a server-side patch encoder."""

import shutil

import numpy as np
import pytest

import amserve
from amserve.encoders import Patches
from amserve.memories import KINDS, encoded
from amserve.memories.base import Memory
from tests.support.kinds import CASES
from tests.support.vectors import assert_results_close, compute_relative_errors

SHAPE = [9, 8, 3]
ENCODER = {"image": SHAPE, "filters": 16, "grid": 3}
IMAGES = np.random.default_rng(0).integers(256, size=(24, 216), dtype=np.uint8)
UNENCODED_CASES = {name: case for name, case in CASES.items() if "encoder" not in case.options}


def create_channel(db, kind="sparse", **options):
    return db.create("c", kind=kind, key_dim=216, **({"encoder": ENCODER} | options))


def populate_channel(channel, case, keys):
    if case.supports("train"):
        channel.train(keys[8:], **case.build_train_targets(IMAGES[8:] / 255))
    if case.supports("store"):
        channel.store(keys[:8], ids=range(8), **case.build_store_targets(8))
        channel.delete([2, 5])
        channel.store(keys[[2, 5]], ids=[0, 9], **case.build_store_targets(2, seed=2))


@pytest.mark.parametrize("case", UNENCODED_CASES.values(), ids=UNENCODED_CASES.keys())
def test_encoded_channel_matches_client_side_encoding_after_restart(tmp_path, case):
    keys = Patches(**ENCODER, seed=3)(IMAGES)
    with amserve.open(tmp_path / "data") as db:
        unencoded = db.create("unencoded", key_dim=keys.shape[1], seed=3, **case.options)
        channel = create_channel(db, seed=3, **case.options)
        populate_channel(unencoded, case, keys)
        populate_channel(channel, case, IMAGES)
        expected = unencoded.recall(keys)
        shutil.copytree(tmp_path / "data", tmp_path / "log")
        channel.snapshot(tmp_path / "snapshot")
        with amserve.open(tmp_path / "log") as replayed:
            for instance in (channel, replayed["c"], db.restore("restored", tmp_path / "snapshot")):
                assert_results_close(instance.recall(IMAGES), expected)
                if case.supports("store"):
                    stored_keys = [entry.key for entry in instance.get([0, 1, 9])]
                    np.testing.assert_array_equal(stored_keys, IMAGES[[2, 1, 5]])


def test_raw_images_work_through_every_interface(db):
    channel = create_channel(db)
    channel.store(IMAGES, ids=range(24))
    assert channel.recall(IMAGES / 300 + 0.1).ids == list(range(24))
    np.testing.assert_array_equal([entry.key for entry in channel.scan()], IMAGES)
    info = channel.info()
    assert (info["key_dim"], info["details"]["encoded_dim"]) == (216, 144)
    assert info["options"]["encoder"] == ENCODER | {"patch": 4}
    assert create_channel(db, exist_ok=True).count() == 24
    with pytest.raises(amserve.AlreadyExists, match="encoder"):
        create_channel(db, exist_ok=True, encoder=None)
    with pytest.raises(amserve.InvalidArgument, match="keys: row 1 is a blank image"):
        channel.store([IMAGES[0] // 2, np.full(216, 9)])
    assert channel.count() == 24


@pytest.mark.parametrize("encoder", [ENCODER, {"image": [16, 16], "filters": 16, "grid": 4}])
def test_total_recalls_raw_images(encoder):
    images = np.resize(IMAGES, (6, np.prod(encoder["image"])))
    with amserve.open() as db:
        channel = db.create("c", kind="total", key_dim=images.shape[1], encoder=encoder)
        channel.store(images)
        assert compute_relative_errors(channel.recall(images).values, images).max() < 1e-3
        with pytest.raises(amserve.InvalidArgument, match="takes no passes"):
            channel.recall(images, passes=2)


def test_brighter_duplicate_is_rejected_also_after_restore(tmp_path):
    with amserve.open() as db:
        channel = create_channel(db, "elm", width=64)
        channel.store(IMAGES[:2], ids=["a", "b"], labels=[0, 1])
        channel.snapshot(tmp_path / "snapshot")
        for instance in (channel, db.restore("restored", tmp_path / "snapshot")):
            with pytest.raises(amserve.KeyTooClose, match="'b'"):
                instance.store(IMAGES[1] * 2.0, ids="duplicate", labels=2)
            instance.store(IMAGES[1] * 2.0, ids="b", labels=2)
            instance.delete("a")
            instance.store(IMAGES[0] * 2.0, ids="duplicate", labels=3)
            assert instance.recall(IMAGES[:2]).labels == [3, 2]


def test_large_recall_is_chunked_and_oversized_store_is_rejected(monkeypatch):
    with amserve.open() as db:
        channel = create_channel(db)
        channel.store(IMAGES, ids=range(24))
        unchunked = channel.recall(IMAGES, k=2, min_score=-1)
        monkeypatch.setattr(encoded, "_CUE_BLOCK_FLOATS", 5 * 144)
        monkeypatch.setattr(encoded, "MAX_REQUEST_BYTES", 10 * 4 * 144)
        assert_results_close(channel.recall(IMAGES, k=2, min_score=-1), unchunked)
        with pytest.raises(amserve.InvalidArgument, match="cues: row 24 is a blank"):
            channel.recall([*IMAGES, np.ones(216)])
        with pytest.raises(amserve.InvalidArgument, match="at most 10 images"):
            channel.store(IMAGES[:11] // 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ({"image": [9, 8]}, "needs key_dim=72, got 216"),
        ({"image": [216]}, "height, width"),
        ({"image": SHAPE, "filters": 20}, "multiple of 16"),
        ({"image": SHAPE, "stride": 2}, "stride"),
        ({}, "image"),
        ("patches", "encoder"),
    ],
)
def test_invalid_encoder_option_is_rejected(kind, encoder, message):
    with amserve.open() as db:
        with pytest.raises(amserve.InvalidArgument, match=message):
            create_channel(db, kind, encoder=encoder)
        assert not db.channels()


def test_encoded_memory_overrides_every_memory_method():
    methods = {name for name in vars(Memory) if name[0] != "_"} - Memory.__annotations__.keys()
    assert methods <= vars(encoded.EncodedMemory).keys()
