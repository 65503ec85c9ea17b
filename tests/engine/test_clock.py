"""Steps of the system clock change no interval."""

import time
from contextlib import closing

import pytest

from amserve import OutcomeUnknown
from amserve.api import messages
from amserve.engine import idempotency
from amserve.engine.embedded import EmbeddedEngine
from tests.support.kinds import CASES, KEY_DIM
from tests.support.reference_model import build_create_request
from tests.support.vectors import generate_unit_rows

HOUR = 3600


@pytest.fixture
def advance_clocks(monkeypatch):
    """A function that lets `seconds` pass, and moves the system clock by `step` more."""
    offsets = {"time": 0, "monotonic": 0}
    for name in offsets:
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda name=name, clock=clock: clock() + offsets[name])

    def advance(seconds=0, step=0):
        offsets["monotonic"] += seconds
        offsets["time"] += seconds + step

    return advance


def build_store(request_id, **fields):
    return messages.StoreRequest(
        "c", generate_unit_rows(1, KEY_DIM), ids=[request_id], request_id=request_id, **fields
    )


@pytest.mark.parametrize("step", [HOUR, -HOUR])
@pytest.mark.parametrize("restart", [False, True])
def test_retry_is_compared_with_creation_by_elapsed_time(advance_clocks, step, restart, tmp_path):
    advance_clocks(step=step)
    engine = EmbeddedEngine(tmp_path)
    engine.execute(build_create_request("c", CASES["sparse"]))
    engine.execute(build_store("first"))
    advance_clocks(60, step=-step)
    if restart:
        engine.close()
        engine = EmbeddedEngine(tmp_path)
    with closing(engine):
        assert engine.execute(build_store("later", retry_age=30)).position == 3
        with pytest.raises(OutcomeUnknown, match="created after"):
            engine.execute(build_store("earlier", retry_age=600))


@pytest.mark.parametrize("step", [HOUR, -HOUR])
def test_receipts_expire_by_elapsed_time(advance_clocks, step, monkeypatch):
    monkeypatch.setattr(idempotency, "MIN_RECEIPTS", 1)
    with closing(EmbeddedEngine()) as engine:
        engine.execute(build_create_request("c", CASES["sparse"]))
        advance_clocks(10)
        position = engine.execute(build_store("first")).position
        advance_clocks(10, step=step)
        engine.execute(build_store("second"))
        assert engine.execute(build_store("first", retry_age=10)).position == position
        advance_clocks(200)
        engine.execute(build_store("third"))
        with pytest.raises(OutcomeUnknown, match="evicted"):
            engine.execute(build_store("first", retry_age=210))
        assert engine.execute(build_store("fourth", retry_age=60)).position == position + 3
