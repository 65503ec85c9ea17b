"""`amserve evaluate`, checked against scikit-learn and the SDK."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import amserve
from amserve.cli.evaluation import datasets
from amserve.cli.evaluation.datasets import Dataset, ReservoirSampler
from amserve.cli.evaluation.experiments import evaluate_correction
from amserve.cli.evaluation.learners import ChannelLearner
from amserve.memories import KINDS

SMALL_KINDS = "--kind 'elm width=128' --kind sparse"


def get_final_results(report):
    """Return the generalisation results for the whole training set, by learner."""
    size = report["generalisation"][-1]["rows"]
    return {result["name"]: result for result in report["generalisation"] if result["rows"] == size}


def write_datasets(target, dim=12):
    """Write a training set to a.npz and a test set to b.npz, and return both."""
    dataset = datasets.generate_dataset(target, 500, dim, np.random.default_rng(1))
    dataset = Dataset(dataset.keys * np.arange(1, dim + 1, dtype=np.float32), dataset.targets)
    for name, subset in (("a", dataset[:400]), ("b", dataset[400:])):
        np.savez(f"{name}.npz", x=subset.keys, y=subset.targets)
    return dataset[:400], dataset[400:]


def test_label_errors_match_scikit_learn_and_sdk(default_cli):
    train_set, test_set = write_datasets("labels")
    command = f"evaluate a.npz --test b.npz --key x --label y --in-order {SMALL_KINDS}"
    results = get_final_results(default_cli.run_json(f"{command} --only generalisation")[0])
    for name, oracle in {
        "nearest by cosine": KNeighborsClassifier(1, metric="cosine"),
        "nearest by distance": make_pipeline(StandardScaler(), KNeighborsClassifier(1)),
    }.items():
        oracle.fit(train_set.keys, train_set.targets)
        accuracy = oracle.score(test_set.keys, test_set.targets)
        assert results[name]["error"] == pytest.approx(1 - accuracy)
    with amserve.open() as db:
        channel = db.create("c", "elm", key_dim=12, width=128)
        channel.train(train_set.keys, labels=train_set.targets)
        is_misclassified = channel.recall(test_set.keys, min_score=-1).labels != test_set.targets
    assert results["elm width=128"]["error"] == pytest.approx(is_misclassified.mean())
    assert (results["elm width=128"]["how"], results["sparse"]["how"]) == ("train", "store")


def test_value_errors_match_scikit_learn(default_cli):
    train_set, test_set = write_datasets("values")
    command = f"evaluate a.npz --test b.npz --key x --value y --only generalisation {SMALL_KINDS}"
    results = get_final_results(default_cli.run_json(command)[0])
    oracle = KNeighborsRegressor(1, metric="cosine").fit(train_set.keys, train_set.targets)
    for name, predictions in (
        ("nearest by cosine", oracle.predict(test_set.keys)),
        ("constant", train_set.targets.mean()),
    ):
        rms = np.sqrt(np.square(predictions - test_set.targets).mean())
        assert results[name]["error"] == pytest.approx(rms, rel=1e-4)


@pytest.mark.parametrize("flags", ["", "--in-order", "--test b.npz"])
def test_duplicate_keys_do_not_leak_into_test_set(default_cli, flags):
    """Labels are random, so an error below chance indicates leakage."""
    rng = np.random.default_rng(0)
    keys, labels = rng.standard_normal((600, 8)), rng.integers(10, size=600)
    rows = rng.integers(500, size=1000)
    np.savez("a.npz", keys=keys[rows], labels=labels[rows])
    np.savez("b.npz", keys=keys, labels=labels)
    (report,) = default_cli.run_json(f"evaluate a.npz --only generalisation {SMALL_KINDS} {flags}")
    assert all(result["error"] > 0.7 for result in report["generalisation"])


def test_overlapping_key_and_value_columns_are_rejected(default_cli):
    Path("a.csv").write_text("a,b,c\n1,2,3\n4,5,6\n")
    assert "leaks the target" in default_cli("evaluate a.csv --key a:c --value c", 2).stderr


@given(st.lists(st.integers(0, 9), min_size=2, max_size=40), st.floats(0.05, 0.95))
def test_split_partitions_rows_by_key(keys, test_fraction):
    dataset = Dataset(np.array(keys, np.float32)[:, None], np.arange(len(keys)))
    train_set, test_set = datasets.split_dataset(dataset, test_fraction, np.random.default_rng(0))
    assert sorted([*train_set.targets, *test_set.targets]) == list(range(len(keys)))
    assert not {*train_set.keys[:, 0]} & {*test_set.keys[:, 0]}


def test_reservoir_sample_is_uniform_and_ordered():
    sampler = ReservoirSampler(1000, np.random.default_rng(0))
    for indices in np.split(np.arange(10_000), 10):
        sampler.add_batch(Dataset(indices[:, None].astype(np.float32), indices))
    targets = sampler.sample.targets
    assert np.array_equal(sampler.sample.keys[:, 0], np.sort(targets))
    assert np.bincount(targets // 1000) == pytest.approx([100] * 10, abs=35)


def test_all_kinds_are_evaluated_by_default(default_cli):
    (report,) = default_cli.run_json("evaluate --key-dim 32 --loads 10 --noise 0,100 --rows 100")
    results = {result["name"]: result for result in report["correction"]}
    assert results.keys() == {*KINDS, "nearest by cosine", "nearest by distance"}
    assert get_final_results(report).keys() == {*results, "constant"}
    for result in results.values():
        noiseless_accuracy, noisy_accuracy = result["right"]
        assert noiseless_accuracy == 1
        assert noisy_accuracy < 0.2
        assert result["bytes"] > 0
    assert all(result["error"] is not None for result in report["generalisation"])


def test_failed_trial_is_reported_with_other_results(default_cli):
    kinds = "--kind 'total capacity=8' --kind 'LSH epochs=2'"
    table = default_cli(f"evaluate --only correction --loads 5,20 {kinds}").stdout
    assert re.search(r"^total capacity=8, 20 rows: .*\b8\b", table, re.MULTILINE)
    assert "train ×2" in table


def test_rejected_keys_count_as_incorrect():
    keys = np.random.default_rng(0).standard_normal((10, 64), np.float32)
    keys[9] = 2 * keys[0]
    (result,) = evaluate_correction([ChannelLearner("total", "total")], Dataset(keys), [10], [0], 0)
    assert (result.refused, result.right) == (1, [0.9])


@pytest.mark.parametrize("spec", ["elk", "'elm wdith=3'", "'total recall.pases=2'", "''"])
def test_invalid_kind_spec_fails_before_output(default_cli, spec):
    assert not default_cli(f"evaluate --kind {spec}", 2).stdout


def test_plot_requires_matplotlib_and_has_legend(default_cli, monkeypatch):
    command = "evaluate --kind sparse --key-dim 8 --rows 100 --loads 5,10 --plot a.svg"
    with monkeypatch.context() as patch:
        patch.setattr("amserve.cli.plots.find_spec", lambda name: None)
        assert "plot extra" in default_cli(command, 2).stderr
    default_cli(command)
    assert "nearest by cosine" in Path("a.svg").read_text()
