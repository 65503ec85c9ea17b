"""The learners on tables with text columns, gaps, corrupt rows, heavy tails and rare classes.

DIRECTORY holds titanic.csv, churn.csv, taxis.csv and flights.csv. Channels have default options.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from river import forest, linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import amserve
from benchmarks.timing import print_table
from examples.sample_data import load_banking77

type Array = NDArray[Any]
CLASSIFIERS, REGRESSORS = ("elm", "chain", "switchnet"), ("elm", "total", "switchnet")
TAXI_NUMBERS = ["passengers", "distance", "tolls", "minutes"]
TAXI_TEXTS = [
    "color",
    "payment",
    "pickup_zone",
    "dropoff_zone",
    "pickup_borough",
    "dropoff_borough",
]
CORRUPT_VALUE = 99999


class Split(NamedTuple):
    keys: pd.DataFrame
    targets: Array  # integer labels or float values
    cues: pd.DataFrame
    expected: Array

    @property
    def has_labels(self) -> bool:
        return self.targets.dtype.kind == "i"

    @property
    def text_columns(self) -> list[str]:
        return list(self.keys.select_dtypes(exclude=["number", "bool"]))


def split_rows(frame: pd.DataFrame, target: str, train: Any, test: Any) -> Split:
    keys, targets = frame.drop(columns=target), frame[target].to_numpy()
    return Split(keys.iloc[train], targets[train], keys.iloc[test], targets[test])


def iter_folds(frame: pd.DataFrame, target: str, count: int) -> Iterator[Split]:
    """Yield the first `count` of five shuffled folds."""
    for train, test in list(KFold(5, shuffle=True, random_state=0).split(frame))[:count]:
        yield split_rows(frame, target, train, test)


def load_taxis(directory: Path) -> pd.DataFrame:
    frame = pd.read_csv(directory / "taxis.csv", parse_dates=["pickup", "dropoff"])
    frame["minutes"] = (frame["dropoff"] - frame["pickup"]).dt.total_seconds() / 60
    return frame.sort_values("pickup")[[*TAXI_NUMBERS, *TAXI_TEXTS, "fare"]]


def recall_channel(kind: str, split: Split) -> Any:
    """Return the recall result of a channel after one pass over the training rows."""
    options: dict[str, Any] = {"key_dim": split.keys.shape[1]}
    if split.text_columns or split.keys.isna().any(axis=None):
        names = list(split.keys)
        options |= {"key_names": names, "categorical": split.text_columns, "missing": "impute"}
    with amserve.open() as db:
        channel = db.create("table", kind, value_dim=None if split.has_labels else 1, **options)
        if split.has_labels:
            channel.train(split.keys, labels=split.targets)
        else:
            channel.train(split.keys, split.targets[:, None])
        return channel.recall(split.cues, min_score=-1)


def predict_channel(kind: str, split: Split) -> Array:
    result = recall_channel(kind, split)
    return np.array(result.labels) if split.has_labels else result.values[:, 0]


def fit_linear(split: Split) -> Any:
    """Return logistic or ridge regression on standardised numbers and one-hot text."""
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), split.text_columns),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
    )
    model = LogisticRegression(max_iter=1000) if split.has_labels else Ridge()
    return make_pipeline(encoder, model).fit(split.keys, split.targets)


def predict_boosting(split: Split) -> Array:
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    encoder = make_column_transformer((ordinal, split.text_columns), remainder="passthrough")
    model = HistGradientBoostingClassifier if split.has_labels else HistGradientBoostingRegressor
    text_indices = list(range(len(split.text_columns)))
    pipeline = make_pipeline(encoder, model(categorical_features=text_indices, random_state=0))
    return np.array(pipeline.fit(split.keys, split.targets).predict(split.cues))


def iter_river_predictions(split: Split) -> Iterator[Array]:
    """Yield the predictions of River's linear model and adaptive random forest, after one pass."""
    texts = split.text_columns
    numbers = split.keys.drop(columns=texts)

    def convert_rows(frame: pd.DataFrame) -> list[dict[str, float]]:
        filled = frame[list(numbers)].astype(float).fillna(numbers.mean())
        rows = ((filled - numbers.mean()) / numbers.std()).to_dict("records")
        for row, cells in zip(rows, frame[texts].to_numpy(), strict=True):
            row |= {f"{name}={cell}": 1.0 for name, cell in zip(texts, cells, strict=True)}
        return list(rows)

    def convert_nominal(frame: pd.DataFrame) -> list[dict[str, Any]]:
        return list(frame.fillna(numbers.mean()).fillna("").to_dict("records"))

    linear: Any = preprocessing.TargetStandardScaler(linear_model.LinearRegression())
    trees: Any = forest.ARFRegressor(nominal_attributes=texts, leaf_prediction="mean", seed=0)
    if split.has_labels:
        linear = linear_model.LogisticRegression()
        trees = forest.ARFClassifier(nominal_attributes=texts, seed=0)
    for model, convert in ((linear, convert_rows), (trees, convert_nominal)):
        for row, target in zip(convert(split.keys), split.targets.tolist(), strict=True):
            model.learn_one(row, target)
        yield np.array([model.predict_one(row) for row in convert(split.cues)])


def compute_error(split: Split, predictions: Array) -> float:
    """Return the percentage of wrong labels, or the mean absolute error."""
    if split.has_labels:
        return float(100 * np.mean(predictions != split.expected))
    return float(np.abs(predictions - split.expected).mean())


def report_raw_tables(arguments: argparse.Namespace) -> None:
    titanic = pd.read_csv(arguments.directory / "titanic.csv").drop(columns="alive")  # the target
    tables = {
        "titanic, % wrong": iter_folds(titanic, "survived", 5),
        "churn, % wrong": iter_folds(pd.read_csv(arguments.directory / "churn.csv"), "Exited", 1),
        "taxis, MAE": iter_folds(load_taxis(arguments.directory), "fare", 1),
    }
    rows = []
    for name, splits in tables.items():
        errors = []
        for split in splits:
            kinds = CLASSIFIERS if split.has_labels else REGRESSORS
            predictions = [predict_channel(kind, split) for kind in kinds]
            predictions.append(fit_linear(split).predict(split.cues))
            if not arguments.quick:
                predictions += [predict_boosting(split), *iter_river_predictions(split)]
            errors.append([compute_error(split, predicted) for predicted in predictions])
        rows.append([name, *np.mean(errors, axis=0)])
    header = ["Table", "elm", "chain or total", "switchnet", "Linear"]
    peers = [] if arguments.quick else ["Boosting", "River, linear", "River, forest"]
    print_table("Tables with text columns and gaps", header + peers, rows)


def report_corrupt_rows(arguments: argparse.Namespace) -> None:
    taxis = load_taxis(arguments.directory).drop(columns=TAXI_TEXTS)
    clean = split_rows(taxis, "fare", slice(5000), slice(5000, None))
    splits = {"None": clean}
    for indices in ([0, 1], [10, 100], [2000, 4000], [4998, 4999]):
        targets = clean.targets.copy()
        targets[indices] = CORRUPT_VALUE
        splits[f"Fare of rows {indices}"] = clean._replace(targets=targets)
    for index in (0, 4000):
        keys = clean.keys.copy()
        keys.iloc[index, TAXI_NUMBERS.index("distance")] = CORRUPT_VALUE
        splits[f"Distance of row {index}"] = clean._replace(keys=keys)
    rows = []
    for name, split in splits.items():
        predictions = [predict_channel(kind, split) for kind in REGRESSORS]
        predictions.append(fit_linear(split).predict(split.cues))
        rows.append([name, *(compute_error(split, predicted) for predicted in predictions)])
    header = [f"Cells set to {CORRUPT_VALUE}", *REGRESSORS, "Ridge"]
    print_table("MAE on taxis after the first 5,000 rows by pickup time", header, rows)


def report_heavy_tails(arguments: argparse.Namespace) -> None:
    flights = pd.read_csv(arguments.directory / "flights.csv").dropna().astype(float)
    split = next(iter_folds(flights, "ArrDelay", 1))
    predictions = {kind: predict_channel(kind, split) for kind in REGRESSORS}
    predictions["Ridge"] = fit_linear(split).predict(split.cues)
    longest = split.expected.argmax()
    rows = [
        [name, np.sqrt(np.mean((predicted - split.expected) ** 2)), float(predicted[longest])]
        for name, predicted in predictions.items()
    ]
    header = ["Model", "RMSE", f"Estimate for a delay of {split.expected[longest]:.0f}"]
    print_table("Arrival delay of flights, in minutes", header, rows)


def report_rare_class(arguments: argparse.Namespace) -> None:
    """40 rare rows among 20,000, in 10 Gaussian columns whose class means are 4σ apart."""
    rng = np.random.default_rng(0)
    labels = np.concatenate([rng.permutation(20_000) < 40, np.arange(10_000) < 2000]).astype(int)
    frame = pd.DataFrame(rng.normal(size=(len(labels), 10)) + labels[:, None] * 4 / np.sqrt(10))
    frame = frame.add_prefix("x").assign(label=labels)
    split = split_rows(frame, "label", slice(20_000), slice(20_000, None))
    predictions = {kind: predict_channel(kind, split) for kind in CLASSIFIERS}
    predictions["Logistic regression"] = fit_linear(split).predict(split.cues)
    rows = [
        [name, *(100 * predicted[split.expected == label].mean() for label in (1, 0))]
        for name, predicted in predictions.items()
    ]
    print_table("A rare class", ["Model", "Found, %", "False alarms, %"], rows)


def compute_calibration_error(probabilities: Array, is_correct: Array) -> float:
    """Return the expected calibration error of the top label, over 15 bins of equal width."""
    bins = np.minimum(probabilities * 15, 14).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - is_correct)).sum() / len(bins))


def report_calibration(arguments: argparse.Namespace) -> None:
    splits = {
        "churn": next(iter_folds(pd.read_csv(arguments.directory / "churn.csv"), "Exited", 1))
    }
    if arguments.banking77:
        train, test = (load_banking77(arguments.banking77, name) for name in ("train", "test"))
        frame = pd.DataFrame(np.vstack([train.vectors, test.vectors])).add_prefix("x")
        labels = np.unique(train.labels + test.labels, return_inverse=True)[1]
        order = np.random.default_rng(0).permutation(len(train.labels))
        frame = frame.assign(label=labels)
        splits["Banking77"] = split_rows(frame, "label", order, slice(len(order), None))
    rows = []
    for name, split in splits.items():
        matrix = fit_linear(split).predict_proba(split.cues)
        answers = {"Logistic regression": (matrix.max(axis=1), matrix.argmax(axis=1))}
        for kind in CLASSIFIERS:
            result = recall_channel(kind, split)
            answers[kind] = result.probabilities, np.array(result.labels)
        for model, (probabilities, predicted) in answers.items():
            is_correct = predicted == split.expected
            error = compute_calibration_error(probabilities, is_correct)
            rows.append([name, model, error, log_loss(is_correct, probabilities)])
    header = ["Data", "Model", "Expected calibration error", "Log loss of the top label"]
    print_table("Calibration", header, rows)


REPORTS = {
    "raw": report_raw_tables,
    "corrupt": report_corrupt_rows,
    "tails": report_heavy_tails,
    "rare": report_rare_class,
    "calibration": report_calibration,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--banking77", type=Path, help="directory of train.csv and test.csv")
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=list(REPORTS))
    parser.add_argument("--quick", action="store_true", help="omit gradient boosting and River")
    arguments = parser.parse_args()
    for name in arguments.only:
        REPORTS[name](arguments)


if __name__ == "__main__":
    main()
