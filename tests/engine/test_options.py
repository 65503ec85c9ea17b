"""Options have the same types embedded and remote."""

import pytest

import amserve


def test_whole_floats_are_accepted_for_integer_options(db):
    stages = ["elm", {"kind": "elm", "width": 256.0}]
    channel = db.create("c", "chain", key_dim=8.0, capacity=4.0, positions=128.0, stages=stages)
    options = channel.info()["options"]
    values = [options["key_dim"], options["capacity"], options["positions"]]
    values.append(options["stages"][1]["width"])
    assert values == [8, 4, 128, 256] and {type(value) for value in values} == {int}


@pytest.mark.parametrize("key_dim", [8.5, "8", True])
def test_other_types_are_rejected_for_integer_options(db, key_dim):
    with pytest.raises(amserve.InvalidArgument, match="key_dim"):
        db.create("c", "total", key_dim=key_dim)
