"""Channel configurations for the conformance and fault suites. Every kind needs a case here."""

from typing import NamedTuple

import numpy as np

from tests.support.vectors import generate_unit_rows

KEY_DIM, VALUE_DIM = 70, 6


class Case(NamedTuple):
    options: dict
    # Space-separated: "store", "ttl", "scope", and "train" or, if the channel has values but
    # trains on labels, "train-labels".
    features: str

    def create(self, db, name="c", **overrides):
        return db.create(name, key_dim=KEY_DIM, **(self.options | overrides))

    def supports(self, feature):
        return any(name.partition("-")[0] == feature for name in self.features.split())

    @property
    def has_values(self):
        return "value_dim" in self.options

    def build_store_targets(self, row_count, seed=1):
        """Return keyword arguments for `store`, with a distinct target per row."""
        if self.has_values:
            return {"values": generate_unit_rows(row_count, VALUE_DIM, seed)}
        return {"labels": [f"label {seed}.{row}" for row in range(row_count)]}

    def build_train_targets(self, keys):
        """Return keyword arguments for `train`, with targets that are a function of `keys`."""
        if self.has_values and "train-labels" not in self.features:
            return {"values": np.ascontiguousarray(keys[:, :VALUE_DIM])}
        return {"labels": keys[:, :3].argmax(axis=1).tolist()}


CASES = {
    "total": Case({"kind": "total", "value_dim": VALUE_DIM, "capacity": 16}, "store train"),
    "elm-values": Case({"kind": "elm", "value_dim": VALUE_DIM, "width": 256}, "store train"),
    "elm-labels": Case({"kind": "elm", "width": 256}, "store train"),
    "chain": Case(
        {"kind": "chain", "value_dim": VALUE_DIM, "capacity": 64}, "store train-labels ttl scope"
    ),
    "chain-labels": Case(
        {"kind": "chain", "capacity": 16, "stages": ["total", "elm", "total"]}, "store train ttl"
    ),
    "sparse": Case({"kind": "sparse", "value_dim": VALUE_DIM}, "store ttl scope"),
    "switchnet-values": Case({"kind": "switchnet", "value_dim": VALUE_DIM, "width": 128}, "train"),
    "switchnet-labels": Case({"kind": "switchnet", "block": 1, "width": 128}, "train"),
    "encoded": Case(
        {"kind": "total", "value_dim": VALUE_DIM, "capacity": 16, "encoder": {"image": [7, 10]}},
        "store train",
    ),
}


def select_cases(feature):
    return {name: case for name, case in CASES.items() if case.supports(feature)}
