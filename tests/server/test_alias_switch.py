"""Calls through an alias while it is switched and its old channel is dropped."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

import amserve
from tests.conftest import drop_all_channels


@pytest.mark.parametrize("address_name", ["address", "http_address"])
def test_no_call_fails_when_the_old_channel_is_dropped(server, address_name):
    keys, is_done = np.random.default_rng(0).standard_normal((200, 16)), Event()
    with amserve.connect(getattr(server, address_name)) as db, ThreadPoolExecutor(4) as pool:
        drop_all_channels(db).create("v0", "sparse", key_dim=16)
        db.set_alias("live", "v0")
        live = db["live"]

        def repeat_calls():
            while not is_done.is_set():
                live.store(keys)
                live.recall(keys, 20)

        callers = [pool.submit(repeat_calls) for _ in range(4)]
        try:
            for version in range(1, 12):
                db.create(f"v{version}", "sparse", key_dim=16)
                db.set_alias("live", f"v{version}")
                db.drop(f"v{version - 1}")
        finally:
            is_done.set()
        for caller in callers:
            caller.result()
