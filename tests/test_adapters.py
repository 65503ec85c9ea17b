import pickle

import numpy as np
import pandas as pd
import pytest
from river import checks, datasets, evaluate, metrics, preprocessing
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import amserve
from amserve.adapters import river, sklearn


@parametrize_with_checks([sklearn.ElmClassifier(), sklearn.ElmRegressor()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_partial_fit_accepts_new_classes_in_any_order():
    keys, codes = load_wine(return_X_y=True)
    names = np.array(["c", "b", "a"])[codes]
    model = sklearn.ElmClassifier()
    for name in "cba":
        model.partial_fit(keys[::2][names[::2] == name], names[::2][names[::2] == name])
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert model.score(keys[1::2], names[1::2]) > 0.9
    top_classes = model.classes_[model.decision_function(keys).argmax(axis=1)]
    assert (top_classes == model.predict(keys)).all()


def test_grid_search_result_restores_from_snapshot(tmp_path):
    keys, codes = load_wine(return_X_y=True)
    grid = {"width": np.array([64, 128]), "ridge": np.logspace(-2, 0, 2)}
    search = GridSearchCV(sklearn.ElmClassifier(), grid, cv=2, error_score="raise").fit(keys, codes)
    search.best_estimator_.channel_.snapshot(tmp_path / "wine")
    restored = amserve.open().restore("wine", tmp_path / "wine")
    assert restored.recall(keys, min_score=-1).labels == search.predict(keys).tolist()


@pytest.mark.parametrize("model", [river.ElmClassifier(), river.ElmRegressor()], ids=str)
def test_river_estimator_checks(model):
    checks.check_estimator(model)


@pytest.mark.parametrize("is_regression", [False, True])
def test_river_model_answers_like_a_channel_with_the_same_rows(is_regression):
    model = river.ElmRegressor() if is_regression else river.ElmClassifier()
    rows = np.random.default_rng(0).standard_normal((150, 3)).astype(np.float32)
    targets = rows[:, 0].tolist() if is_regression else [0, 1, 2, *(rows[3:, 0] > 0).astype(int)]
    options = {"key_dim": 3, "value_dim": 1 if is_regression else None, "missing": "impute"}
    channel = amserve.open().create("c", "elm", **options)
    for index, (row, target) in enumerate(zip(rows, targets, strict=True)):
        features = dict(zip("abc", row.tolist(), strict=True))
        if index:
            result = channel.recall(row, min_score=-1)
            expected = result.values[0] if is_regression else result.labels
            assert model.predict_one(features) == expected
        model.learn_one(features, target)
        channel.train(row, **{"values" if is_regression else "labels": target})
    assert model.channel.info()["position"] == channel.info()["position"]
    with pytest.raises(amserve.InvalidArgument, match="infinity"):
        model.learn_one({"a": np.inf}, targets[0])


def test_river_pipeline_learns_phishing_stream():
    model = preprocessing.StandardScaler() | river.ElmClassifier()
    accuracy = evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy())
    assert accuracy.get() > 0.88


def test_river_learns_early_feature_and_warns_on_late_feature():
    rng, model = np.random.default_rng(0), river.ElmRegressor()
    for row, (a, b) in enumerate(rng.random((1000, 2))):
        model.learn_one({"a": a} if row < 50 else {"b": b, "a": a}, a + (row >= 50) * 2 * b)
    with pytest.warns(UserWarning, match="first appear after 1,000 rows"):
        model.learn_one({"a": 0.5, "b": 0.5, "c": 1}, 1.5)
    unpickled = pickle.loads(pickle.dumps(model))
    assert unpickled.predict_one({"a": 0.2, "b": 0.7}) == pytest.approx(1.6, abs=0.02)


@pytest.mark.parametrize("invalid_row", [{"a": np.inf}, {"a": "red"}, {"a": 1, "b": [1, 2]}])
def test_river_rejected_row_leaves_model_unchanged(invalid_row):
    model = river.ElmClassifier()
    model.learn_one({"a": 1}, True)
    with pytest.raises(amserve.InvalidArgument):
        model.learn_one(invalid_row, False)
    assert model.predict_proba_one({"a": 1}) == {True: 1}


def generate_customers(row_count):
    """Return a frame with a text column and gaps, labels, and their true probabilities."""
    rng = np.random.default_rng(0)
    city, age = rng.choice(["Oslo", "Lima", "Pune"], row_count), rng.standard_normal(row_count)
    probabilities = 1 / (1 + np.exp(1 - age - 3 * (city == "Lima")))
    frame = pd.DataFrame({"age": age, "city": city, "noise": rng.standard_normal(row_count)})
    frame.loc[::7, "noise"], frame.loc[::50, "city"] = np.nan, None
    return frame, rng.random(row_count) < probabilities, probabilities


def test_sklearn_takes_text_and_gaps_and_gives_calibrated_probabilities():
    frame, labels, truth = generate_customers(3000)
    model = pickle.loads(pickle.dumps(sklearn.ElmClassifier().fit(frame[:2000], labels[:2000])))
    loss = log_loss(labels[2000:], model.predict_proba(frame[2000:]))
    assert loss < 1.1 * log_loss(labels[2000:], truth[2000:])
    assert model.predict(frame[:1].assign(city="Quito")).shape == (1,)


def test_river_takes_text_and_gaps_and_gives_calibrated_probabilities():
    frame, labels, truth = generate_customers(2000)
    model, predicted = river.ElmClassifier(), []
    for row, label in zip(frame.to_dict("records"), labels.tolist(), strict=True):
        predicted.append(model.predict_proba_one(row).get(True, 0.5))
        model.learn_one(row, label)
    assert log_loss(labels[1000:], predicted[1000:]) < 1.1 * log_loss(labels[1000:], truth[1000:])


def test_pickles_hold_no_training_rows():
    keys = np.random.default_rng(0).standard_normal((200, 40)).astype(np.float32)
    online = river.ElmClassifier()
    for row, key in enumerate(keys.tolist()):
        online.learn_one(dict(enumerate(key)), row % 2)
    batch = sklearn.ElmClassifier().fit(keys, np.arange(200) % 2)
    for data in map(pickle.dumps, (online, batch)):
        assert not any(key[:2].tobytes() in data for key in keys)
        assert sum(key[:1].astype(">f8").tobytes() in data for key in keys) == 0


def test_categorical_mask_is_not_read_as_indices():
    with pytest.raises(amserve.InvalidArgument, match="not a name or index"):
        sklearn.ElmClassifier(categorical=[False, False, True]).fit(np.eye(3), [0, 1, 0])
