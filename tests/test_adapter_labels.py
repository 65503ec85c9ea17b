"""Missing labels and large label sets in the scikit-learn and River classifiers."""

import pickle

import numpy as np
import pandas as pd
import pytest

from amserve.adapters import river, sklearn
from tests.support.vectors import generate_unit_rows

MISSING_VALUES = [float("nan"), np.float32("nan"), None, pd.NA, pd.NaT]


@pytest.mark.parametrize("label", [*MISSING_VALUES, ("a", float("nan"))], ids=repr)
def test_river_refuses_missing_label_and_changes_nothing(label):
    model = river.ElmClassifier()
    model.learn_one({"x": 1.0}, "a")
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="y has the missing value"):
        model.learn_one({"x": 2.0, "new": 1.0}, label)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("label", MISSING_VALUES, ids=repr)
@pytest.mark.parametrize("others", [["a", "b"], [0, 1]], ids=["text", "integer"])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # scikit-learn's own check
def test_sklearn_refuses_missing_label(label, others):
    with pytest.raises(ValueError, match=r"row 2 has the missing value|NaN"):
        sklearn.ElmClassifier().fit(np.eye(3), [*others, label])
    with pytest.raises(ValueError, match=r"row 2 has the missing value|NaN"):
        sklearn.ElmClassifier().partial_fit(np.eye(2), others, classes=[*others, label])


def test_river_learns_more_than_1024_classes():
    rows = [dict(enumerate(key.tolist())) for key in generate_unit_rows(1030, 40)]
    model = river.ElmClassifier()
    for label, row in enumerate(rows):
        model.learn_one(row, f"class {label}")
    assert model.channel.info()["options"]["max_labels"] == 2048
    model = pickle.loads(pickle.dumps(model))
    for label in (0, 1023, 1024, 1029):
        assert model.predict_one(rows[label]) == f"class {label}"
    assert len(model.predict_proba_one(rows[0])) == 1030


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_sklearn_partial_fit_learns_more_than_1024_classes():
    keys, labels = generate_unit_rows(1100, 40), np.arange(1100)
    model = sklearn.ElmClassifier().partial_fit(keys[:1000], labels[:1000])
    assert model.channel_.info()["options"]["max_labels"] == 1024
    model.partial_fit(keys[1000:], labels[1000:])
    expected = sklearn.ElmClassifier().partial_fit(keys, labels).decision_function(keys[::50])
    np.testing.assert_allclose(model.decision_function(keys[::50]), expected, atol=1e-5)
    assert model.score(keys, labels) > 0.99
