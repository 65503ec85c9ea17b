"""Shapes of arguments and results, and invalid input, through each interface."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import amserve
from tests.support.vectors import compute_relative_errors, generate_unit_rows

KEYS, VALUES = generate_unit_rows(3, 384), generate_unit_rows(3, 5, seed=1)


@pytest.fixture
def channel(db):
    return db.create("c", kind="total", key_dim=384, value_dim=5, capacity=8)


def test_single_vector_returns_unbatched_results(channel):
    assert channel.store(KEYS[0], VALUES[0], labels="cat", payloads=b"p", ids="a") == "a"
    result = channel.recall(KEYS[0])
    assert (result.ids, result.labels, result.payloads, result.found) == ("a", "cat", b"p", True)
    assert (result.values.shape, np.ndim(result.scores)) == ((5,), 0)
    assert channel.recall(KEYS[0], k=1).values.shape == (1, 5)
    batch = channel.recall(KEYS[:2], k=1)
    assert (batch.values.shape, batch.scores.shape, batch.ids[0]) == ((2, 1, 5), (2, 1), ["a"])
    batch.values[:] = 0  # results are writable
    assert np.ndim(channel.train(KEYS[1], VALUES[1], errors=True)) == 0
    entry = channel.get("a")
    assert (entry.id, entry.label, entry.payload, entry.expires_at) == ("a", "cat", b"p", None)
    assert channel.get("b") is None


def test_value_dim_1_accepts_flat_values(db):
    channel = db.create("c", kind="total", key_dim=384, value_dim=1)
    channel.store(KEYS[:2], [2.0, -3.0])
    channel.store(KEYS[2], 4)
    np.testing.assert_allclose(channel.recall(KEYS).values, [[2], [-3], [4]], rtol=1e-3)


def test_ids_and_labels_keep_their_type(channel):
    identifiers = [1, "1", -(2**63), 2**64, "", "é\0日本", np.int32(7), np.str_("s")]
    keys = generate_unit_rows(8, 384)
    ids = channel.store(keys, generate_unit_rows(8, 5), labels=identifiers[::-1], ids=identifiers)
    recalled = channel.recall(keys)
    assert ids == recalled.ids == identifiers
    assert recalled.labels == identifiers[::-1]
    assert [type(identifier) for identifier in recalled.ids] == [
        int,
        str,
        int,
        int,
        str,
        str,
        int,
        str,
    ]
    assert [entry and entry.id for entry in channel.get(["1", 5, 1, "1"])] == ["1", None, 1, "1"]


def test_miss_has_no_id_or_payload(channel):
    channel.store(KEYS, VALUES, ids=[0, 1, 2], payloads=[b"a", b"b", b"c"])
    unknown_cue = generate_unit_rows(1, 384, seed=9)
    miss = channel.recall(unknown_cue)
    assert (miss.found.tolist(), miss.ids, miss.payloads) == ([False], [None], [None])
    assert np.isfinite(miss.values).all()
    assert channel.recall(unknown_cue, min_score=-1).found.all()


def test_writes_return_increasing_positions(channel):
    positions = [channel.position]
    for write in (
        lambda: channel.store(KEYS[0], VALUES[0], ids="a"),
        lambda: channel.train(KEYS, VALUES),
        lambda: channel.delete("a"),
    ):
        write()
        positions.append(channel.position)
    assert positions == sorted(set(positions))
    assert channel.info()["position"] == positions[-1]


def test_train_errors_are_measured_before_update(channel):
    channel.train(KEYS, VALUES)
    before = channel.recall(KEYS).values
    errors = channel.train(KEYS, 2 * VALUES, errors=True)
    np.testing.assert_allclose(errors, np.sqrt(((before - 2 * VALUES) ** 2).mean(1)), rtol=1e-5)
    assert channel.train(KEYS, VALUES) is None


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, -np.inf, 1e39, 1e20])
def test_non_finite_row_is_reported_and_nothing_is_applied(channel, bad_value):
    keys, values = KEYS.astype(np.float64), VALUES.astype(np.float64)
    keys[1, 7] = values[1, 2] = bad_value
    before = channel.info()
    for call, name in (
        (lambda: channel.store(keys, VALUES), "keys"),
        (lambda: channel.store(KEYS, values), "values"),
        (lambda: channel.train(keys, VALUES), "keys"),
        (lambda: channel.train(KEYS, values), "values"),
        (lambda: channel.train(KEYS, VALUES, weights=[1, bad_value, 1]), "weights"),
        (lambda: channel.recall(keys), "cues"),
    ):
        with pytest.raises(amserve.InvalidArgument, match=f"{name}: row 1 ") as raised:
            call()
        assert (raised.value.argument, raised.value.row) == (name, 1)
    assert channel.info() == before
    assert not channel.recall(KEYS).values.any()


def test_invalid_arguments_are_named(channel):
    for call, message_pattern in (
        (lambda: channel.recall(np.ones(383)), "expected 384, got 383"),
        (lambda: channel.store(np.ones((3, 512)), VALUES), "expected 384, got 512"),
        (lambda: channel.store(KEYS, np.ones((3, 8))), "values: expected 5, got 8"),
        (lambda: channel.store(KEYS, VALUES[:2]), "values: expected 3 rows, got 2"),
        (lambda: channel.store(KEYS), "needs values"),
        (lambda: channel.store(KEYS, VALUES, ids="abc"), "ids: expected 3 rows, got 1"),
        (lambda: channel.store(KEYS, VALUES, ids=[1, None, 3]), "ids: row 1 is missing"),
        (lambda: channel.store(KEYS, VALUES, ids=[1, 2.5, 3]), "ids: row 1 must be a string"),
        (lambda: channel.store(KEYS, VALUES, ids=["a", "b", "\ud800"]), "row 2 is not valid"),
        (lambda: channel.store(KEYS[0], VALUES[0], ids="i" * 5000), "over 4096 characters"),
        (lambda: channel.store(KEYS[0], VALUES[0], payloads="text"), "must be bytes"),
        (lambda: channel.store(KEYS[0], VALUES[0], payloads=bytes(2**20 + 1)), "1,048,576"),
        (lambda: channel.store(KEYS, VALUES, ttl=5), "takes no ttl"),
        (lambda: channel.store(KEYS, VALUES, scope="s"), "takes no scope"),
        (lambda: channel.store(KEYS, VALUES, colour=1), "no option 'colour'"),
        (lambda: channel.train(KEYS, labels=[1, 2, 3]), "learns values"),
        (lambda: channel.train(KEYS, VALUES, weights=[1, -1, 1]), "weights: row 1"),
        (lambda: channel.recall(KEYS, k=0), "k must be"),
        (lambda: channel.recall(KEYS, k=1.5), "k must be"),
        (lambda: channel.recall(KEYS, min_score=2), "min_score"),
        (lambda: channel.recall(KEYS, effort=2), "no option 'effort'"),
        (lambda: channel.recall(KEYS[None]), "shape"),
        (lambda: channel.recall([[1, 2], [3]]), "row 1 has 1 elements"),
        (lambda: channel.recall(KEYS.astype(complex)), "complex"),
        (lambda: channel.recall(["1"] * 384), "real numbers"),
        (lambda: channel.recall(np.broadcast_to(KEYS[0], (10**7, 384))), "the limit is"),
    ):
        with pytest.raises(amserve.InvalidArgument, match=message_pattern):
            call()
    assert channel.count() == 0


def test_array_likes_are_equivalent_to_contiguous_float32(channel):
    keys = np.rint(KEYS * 100)
    channel.store(keys, VALUES)
    expected = channel.recall(keys).values
    read_only = keys.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + keys.tobytes(), np.float32, offset=1).reshape(keys.shape)
    for array_like in (
        np.repeat(keys, 2, axis=1)[:, ::2],
        np.asfortranarray(keys),
        keys.astype(np.float64),
        keys.astype(np.int16),
        keys.astype(">f4"),
        read_only,
        unaligned,
        keys.tolist(),
        pd.DataFrame(keys),
    ):
        np.testing.assert_array_equal(channel.recall(array_like).values, expected)
        channel.store(
            array_like, pd.DataFrame(VALUES), labels=pd.Series(["a", "b", "c"], [5, 4, 3])
        )
        np.testing.assert_array_equal(np.asarray(array_like), keys)
        expected = channel.recall(keys).values
    assert channel.recall(keys).labels == ["a", "b", "c"]
    assert channel.count() == 3


def test_empty_batch_is_a_no_op(channel):
    for empty in ([], np.empty((0, 384))):
        assert channel.store(empty, np.empty((0, 5))) == []
        assert channel.train(empty, [], errors=True).shape == (0,)
        recalled = channel.recall(empty)
        assert (recalled.values.shape, recalled.scores.shape, recalled.ids) == ((0, 5), (0,), [])
    assert (channel.get([]), channel.delete([]), list(channel.scan())) == ([], 0, [])


def test_requests_responses_and_snapshots_span_messages(db, tmp_path):
    channel = db.create("c", kind="total", key_dim=384, capacity=8)
    keys, payloads = generate_unit_rows(6, 384), [bytes([row]) * 2**20 for row in range(6)]
    ids = channel.store(keys, payloads=payloads)
    assert channel.recall(keys).payloads == payloads
    expected = dict(zip(ids, payloads, strict=True))
    assert {entry.id: entry.payload for entry in channel.scan()} == expected

    large_batch = np.tile(keys, (700, 1))
    plain = db.create("plain", kind="total", key_dim=384, capacity=8)  # hits return no payloads
    plain.store(keys)
    values = plain.recall(large_batch).values
    assert compute_relative_errors(values[-6:], keys).max() < 1e-3
    before = channel.position
    assert len(channel.train(large_batch, weights=0.5, errors=True)) == 4200
    assert channel.position == before + 1
    large_batch[-1, 0] = np.nan
    with pytest.raises(amserve.InvalidArgument, match="row 4199"):
        channel.train(large_batch)
    assert channel.info()["position"] == before + 1

    channel.snapshot(tmp_path / "c")
    assert [entry.payload for entry in db.restore("d", tmp_path / "c").get(ids)] == payloads


def test_multipart_store_keeps_every_column(db):
    channel, row_count = db.create("c", kind="sparse", key_dim=384), 1500
    keys = generate_unit_rows(row_count, 384)
    labels = [None] * (row_count - 1) + ["last"]
    ids = channel.store(keys, labels=labels, payloads=[None] * row_count, ttl=600, scope=7)
    entries = channel.get(ids, scope=7)
    assert [entry.label for entry in entries] == labels
    assert all(entry.expires_at and entry.payload is None for entry in entries)


def test_concurrent_recalls_fail_independently(channel):
    channel.store(KEYS, VALUES, ids=[0, 1, 2])

    def recall_one(index):
        try:
            return channel.recall(KEYS[index % 3] * (np.nan if index % 7 == 0 else 1)).ids
        except amserve.InvalidArgument as error:
            return str(error)[:11]

    with ThreadPoolExecutor(16) as pool:
        outcomes = list(pool.map(recall_one, range(300)))
    assert outcomes == ["cues: row 0" if index % 7 == 0 else index % 3 for index in range(300)]


def test_streams_keep_order_and_stop_at_first_error(channel):
    channel.store(KEYS, VALUES, ids=[0, 1, 2])
    buffer = np.empty(384, np.float32)

    def generate_cues():
        for index in range(100):
            buffer[:] = KEYS[index % 3]
            yield buffer
        yield np.ones(3)

    outcomes = []
    with pytest.raises(amserve.InvalidArgument, match="got 3"):
        for recalled in channel.recall_stream(generate_cues()):
            outcomes.append(recalled.ids)
    assert outcomes == [index % 3 for index in range(100)]

    before = channel.position
    batches = [(KEYS, VALUES), {"keys": KEYS[0], "values": VALUES[0]}, (KEYS,), (KEYS, VALUES)]
    results = channel.train_stream(batches, errors=True)
    assert [np.shape(next(results)), np.shape(next(results))] == [(3,), ()]
    with pytest.raises(amserve.InvalidArgument, match="needs values"):
        next(results)
    assert channel.info()["position"] == before + 2


def test_frame_columns_are_matched_by_name(db):
    frame = pd.DataFrame(generate_unit_rows(4, 5), columns=["wind", "rain", "sun", "power", "flow"])
    names = {"key_names": ["sun", "wind", "rain"], "value_names": frame.columns[:2:-1]}
    channel = db.create("c", kind="elm", key_dim=3, value_dim=2, **names)
    channel.train(frame, frame)
    ids = channel.store(frame[["rain", "sun", "wind"]], frame[["power", "flow"]])
    keys, values = (frame[columns].to_numpy() for columns in names.values())
    for cues in keys, frame, frame[frame.columns[::-1]]:
        assert channel.recall(cues).ids == ids
        np.testing.assert_array_equal(channel.recall(cues).values, values)
    assert channel.recall(frame.iloc[2]).ids == ids[2]
    assert channel.recall([frame.iloc[2], frame.iloc[1]]).ids == [ids[2], ids[1]]
    assert [result.ids for result in channel.recall_stream([frame])] == [ids]
    with pytest.raises(amserve.InvalidArgument, match="has a column 'sun'"):
        channel.recall(frame[["wind", "rain", "power"]])


def test_recall_truth_value_is_found(channel):
    channel.store(KEYS[:2], VALUES[:2])
    assert channel.recall(KEYS[0])
    assert not channel.recall(KEYS[2])
    with pytest.raises(ValueError, match="any"):
        bool(channel.recall(KEYS))


def test_common_mistakes_get_specific_messages(db):
    channel = db.create("c", kind="elm", key_dim=2)
    frame_with_dates = pd.DataFrame({"x": [1.0], "when": pd.to_datetime(["2020-01-01"])})
    for call, message_pattern in [
        (lambda: channel.train([[1, 2]], ["a"]), "labels="),
        (lambda: channel.train([[1, 2]], labels=[np.nan]), "row 0 is missing"),
        (lambda: channel.recall(frame_with_dates), "column 'when'"),
        (lambda: amserve.open("localhost:50051"), "amserve.connect"),
    ]:
        with pytest.raises(amserve.InvalidArgument, match=message_pattern):
            call()
