"""Writes that carry column names, as a data frame or a raw client sends them."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from amserve import AlreadyExists, CapacityExceeded, InvalidArgument
from amserve.api import messages
from amserve.engine.embedded import EmbeddedEngine
from tests.support.kinds import CASES, KEY_DIM, VALUE_DIM, select_cases
from tests.support.reference_model import build_create_request
from tests.support.vectors import generate_unit_rows

KEY_NAMES = [f"key {index}" for index in range(KEY_DIM)]
VALUE_NAMES = [f"value {index}" for index in range(VALUE_DIM)]


def build_write(case, verb, seed, shift=0, **fields):
    """Return a write whose columns, with their names, are rotated by `shift`."""
    keys = generate_unit_rows(3, KEY_DIM, seed)
    is_store = verb == "store"
    fields |= case.build_store_targets(3, seed) if is_store else case.build_train_targets(keys)
    fields["key_names"] = np.roll(KEY_NAMES, shift).tolist()
    if "values" in fields:
        fields["values"] = np.roll(fields["values"], shift, axis=1)
        fields["value_names"] = np.roll(VALUE_NAMES, shift).tolist()
    request_type = messages.StoreRequest if is_store else messages.TrainRequest
    return request_type("c", np.roll(keys, shift, axis=1), **fields)


def get_options(engine):
    return engine.execute(messages.InfoRequest("c")).info["options"]


def recall_all(engine):
    cues = np.concatenate([generate_unit_rows(3, KEY_DIM, seed) for seed in (1, 2, 3)])
    response = engine.execute(messages.RecallRequest("c", cues, min_score=-1))
    values = None if response.values is None else response.values.tobytes()
    return response.scores.tolist(), values, response.labels


@pytest.mark.parametrize(
    "name, verb", [(name, verb) for verb in ("store", "train") for name in select_cases(verb)]
)
def test_first_names_are_recorded_and_later_ones_matched(name, verb, tmp_path):
    case, results = CASES[name], []
    last_fields = {"errors": True} if verb == "train" else {}
    for shift in (0, 1):
        with closing(EmbeddedEngine(tmp_path / f"data {shift}")) as engine:
            engine.execute(build_create_request("c", case))
            engine.write("c", [build_write(case, verb, 1), build_write(case, verb, 2, shift)])
            errors = engine.execute(build_write(case, verb, 3, 2 * shift, **last_fields)).errors
            results.append((recall_all(engine), errors is not None and errors.tolist()))
            options = get_options(engine)
            shutil.copytree(tmp_path / f"data {shift}", tmp_path / f"crashed {shift}")
            engine.snapshot("c", tmp_path / "snapshot")
    assert results[0] == results[1]
    has_values = build_write(case, verb, 1).values is not None
    assert options["key_names"] == KEY_NAMES
    assert options["value_names"] == (VALUE_NAMES if has_values else None)
    with closing(EmbeddedEngine(tmp_path / "crashed 1")) as engine:
        assert get_options(engine) == options
        assert recall_all(engine)[2] == results[0][0][2]
        engine.restore(messages.RestoreRequest("c", replace=True), tmp_path / "snapshot")
        assert get_options(engine) == options


@pytest.fixture
def engine():
    with closing(EmbeddedEngine()) as engine:
        engine.execute(messages.CreateRequest("c", "total", None, {"key_dim": 2, "capacity": 2}))
        yield engine


def build_store(key_names, row_count=1, **fields):
    keys = generate_unit_rows(row_count, 2)
    return messages.StoreRequest("c", keys, key_names=key_names, **fields)


@pytest.mark.parametrize("names", [["a", "c"], ["a", "a"], ["a"], ["a", "b", "c"]])
def test_other_names_are_rejected(engine, names):
    first, second = engine.write("c", [build_store(["a", "b"]), build_store(names)])
    assert (type(second), second.argument) == (InvalidArgument, "key_names")
    assert engine.execute(messages.InfoRequest("c")).info["position"] == first.position


def test_rejected_write_records_no_names(engine):
    with pytest.raises(CapacityExceeded):
        engine.execute(build_store(["a", "b"], 3))
    assert get_options(engine)["key_names"] is None


@pytest.mark.parametrize("names", [["a", "a"], ["", "a"]])
def test_ambiguous_names_are_not_recorded(engine, names):
    engine.execute(build_store(names))
    assert get_options(engine)["key_names"] is None


def test_value_names_of_default_value_dim_survive_a_snapshot(engine, tmp_path):
    engine.execute(build_store(None, values=np.float32([[1, 2]]), value_names=["x", "y"]))
    engine.snapshot("c", tmp_path / "snapshot")
    engine.restore(messages.RestoreRequest("c", replace=True), tmp_path / "snapshot")
    assert get_options(engine)["value_names"] == ["x", "y"]


def test_create_with_exist_ok_ignores_recorded_names(engine):
    position = engine.execute(build_store(["a", "b"])).position
    options = {"key_dim": 2, "capacity": 2}
    request = messages.CreateRequest("c", "total", None, options, exist_ok=True)
    assert engine.execute(request).position == position
    options["key_names"] = ["b", "a"]
    with pytest.raises(AlreadyExists, match="key_names"):
        engine.execute(request)
