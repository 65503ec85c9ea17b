"""Recorded column names and reused label codes are the same on every replica."""

import numpy as np
import pandas as pd
import pytest

import amserve
from amserve.api.messages import get_shard_index
from amserve.storage.snapshot import read_snapshot

pytestmark = pytest.mark.xdist_group("replicated_metadata")


def test_replicas_agree_on_column_names_and_label_codes(cluster, tmp_path):
    name = next(name for name in "abcdefgh" if get_shard_index(name, 2) == 0)
    frame = pd.DataFrame(np.eye(4), columns=list("wxyz"))
    first_address, second_address = cluster.addresses[:2]
    with amserve.connect(first_address) as first, amserve.connect(second_address) as second:
        for row, db in enumerate([first, second, first, second]):
            channel = db.create(name, kind="elm", key_dim=4, max_labels=2, exist_ok=True)
            columns = list("zyxw" if row else "wxyz")
            channel.store(frame.loc[[row], columns], ids=[row % 2], labels=[f"label {row}"])
        for index, db in enumerate([first, second]):
            db[name].snapshot(tmp_path / str(index))
            assert db[name].info()["options"]["key_names"] == list("wxyz")
            assert db[name].recall(np.eye(4)[2:]).labels == ["label 2", "label 3"]
    assert read_snapshot(tmp_path / "0").document == read_snapshot(tmp_path / "1").document
