"""`amserve evaluate`."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np
from click import Choice, FloatRange, IntRange
from numpy.random import Generator

from amserve.api.errors import InvalidArgument
from amserve.cli.assignments import parse_assignments
from amserve.cli.datafiles.batches import read_batches
from amserve.cli.datafiles.columns import ColumnSpec
from amserve.cli.evaluation import datasets, experiments
from amserve.cli.evaluation.datasets import Dataset, ReservoirSampler
from amserve.cli.evaluation.learners import ChannelLearner, ConstantPredictor, NearestNeighbour
from amserve.cli.evaluation.tables import print_report
from amserve.cli.flags import create_option
from amserve.cli.output import format_count, json_option, print_json
from amserve.cli.plots import plot_option, write_figure
from amserve.cli.progress import Progress
from amserve.cli.row_input import RowReader, reader_options
from amserve.memories import KINDS

_SYNTHETIC_ROW_COUNT, _SYNTHETIC_KEY_DIM = 5000, 256
_MAX_SYNTHETIC_ELEMENTS = 1 << 28
_DEFAULT_LOADS = (10, 100, 1000)
_RESERVED_OPTIONS = {"self", "name", "kind", "preset", "exist_ok", "key_dim", "value_dim"}
_RESERVED_RECALL_OPTIONS = {"self", "cues", "k", "min_score"}


def _parse_learner(text: str) -> ChannelLearner:
    kind, *assignments = shlex.split(text) or [""]
    options = parse_assignments(assignments)
    recall_options, epochs = options.pop("recall", {}), options.pop("epochs", None)
    if not isinstance(recall_options, dict):
        raise ValueError(f"recall options must have the form recall.NAME=VALUE, got {text!r}")
    if reserved := _RESERVED_OPTIONS & {*options} | _RESERVED_RECALL_OPTIONS & {*recall_options}:
        raise ValueError(f"{text!r} sets {min(reserved)}, which evaluate controls")
    if epochs is not None and not (type(epochs) is int and epochs > 0):
        raise ValueError(f"epochs must be a positive integer, got {epochs!r}")
    return ChannelLearner(" ".join(text.split()), kind, options, recall_options, epochs)


def _parse_loads(text: str) -> list[int]:
    loads = sorted({int(item) for item in text.split(",")})
    if loads[0] < 2:
        raise ValueError(f"each load must be at least 2, got {loads[0]}")
    return loads


def _parse_noise(text: str) -> list[float]:
    levels = sorted({float(item) for item in text.split(",")})
    if not all(0 <= level <= 1000 for level in levels):
        raise ValueError(f"each noise level must be from 0 to 1000, got {text}")
    return levels


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@create_option(
    "--kind",
    "A kind or preset to evaluate, with options: 'elm width=512'. recall.NAME=VALUE sets a recall "
    "option, and epochs=N fits by N passes of train. May be repeated.  [default: each kind]",
    metavar="SPEC",
    type=_parse_learner,
    multiple=True,
)
@create_option("--only", "Run one experiment.", type=Choice(["correction", "generalisation"]))
@create_option("--loads", "Entry counts.  [default: 10,100,1000]", metavar="N,N", type=_parse_loads)
@create_option(
    "--noise",
    "Cue noise, in standard deviations.",
    metavar="X,X",
    type=_parse_noise,
    default="0,.5,1,2,3",
)
@create_option("--test", "Use this file as the test set, instead of --holdout.", metavar="FILE")
@create_option(
    "--holdout",
    "Fraction of the rows to use as the test set.",
    metavar="FRACTION",
    type=FloatRange(0, 1, min_open=True, max_open=True),
    default=0.2,
)
@create_option("--in-order", "Do not shuffle, and hold out the last rows.", is_flag=True)
@create_option("--rows", "Sample at most N rows.", metavar="N", type=IntRange(2), default=20_000)
@create_option(
    "--synthetic", "Synthetic targets.  [default: labels]", type=Choice(["labels", "values"])
)
@create_option(
    "--key-dim", "Key length.  [default: the file's, or 256]", metavar="N", type=IntRange(1)
)
@create_option("--seed", "Seed of all random choices.", metavar="N", type=IntRange(0), default=0)
@plot_option
@reader_options("key", "value", "label")
@json_option
def evaluate(
    files: Sequence[str],
    kind: Sequence[ChannelLearner],
    only: str | None,
    loads: list[int] | None,
    noise: Sequence[float],
    test: str | None,
    holdout: float,
    in_order: bool,
    rows: int,
    synthetic: str | None,
    key_dim: int | None,
    seed: int,
    plot: Path | None,
    reader: RowReader,
    as_json: bool,
) -> None:
    """Compare kinds of memory on your files, or on synthetic data.

    Error correction stores keys and recalls them from noisy cues. Generalisation fits labels or
    values on a training set and predicts a test set. Both run in memory, with nearest-neighbour
    baselines.
    """
    if files and synthetic:
        raise click.UsageError("FILE and --synthetic are mutually exclusive")
    if not files and (test or reader.selectors):
        raise click.UsageError("--test and the column options require a training FILE")
    rng, test_set = np.random.default_rng(seed), None
    with Progress(reader.quiet) as progress:
        if files:
            dataset, test_set = _read_datasets(files, test, reader, key_dim, rows, rng, progress)
            key_pool, key_dim = dataset.drop_duplicate_keys(), dataset.keys.shape[1]
        else:
            key_dim, max_load = key_dim or _SYNTHETIC_KEY_DIM, (loads or _DEFAULT_LOADS)[-1]
            if key_dim * max(max_load, _SYNTHETIC_ROW_COUNT) > _MAX_SYNTHETIC_ELEMENTS:
                raise InvalidArgument("synthetic keys exceed 1 GiB; lower --key-dim or --loads")
            row_count = min(rows, _SYNTHETIC_ROW_COUNT)
            dataset = datasets.generate_dataset(synthetic or "labels", row_count, key_dim, rng)
            key_pool = Dataset(rng.standard_normal((max_load, key_dim), np.float32))

        report = experiments.Report(", ".join(files) or "synthetic data", key_dim, noise)
        channels = {learner.name: learner for learner in kind or map(_parse_learner, KINDS)}
        value_dim = dataset.value_dim if only == "generalisation" else experiments.VALUE_DIM
        for channel in channels.values():
            channel.validate_options(key_dim, value_dim)
        split = None
        if only != "correction" and dataset.targets is not None:
            split = _prepare_split(dataset, test_set, holdout, None if in_order else rng, reader)
        elif only == "generalisation":
            raise InvalidArgument("--only generalisation requires --label or --value")
        elif only is None:
            reader.print_note("without --label or --value, only error correction is evaluated")

        common_learners = [*channels.values(), NearestNeighbour("cosine")]
        if only != "generalisation":
            loads = _resolve_loads(loads, len(key_pool))
            learners = [*common_learners, NearestNeighbour("distance", key_pool.compute_key_std())]
            trials = experiments.evaluate_correction(learners, key_pool, loads, noise, seed)
            trial_count = len(loads) * len(learners)
            report.correction = _run_trials(trials, trial_count, "correction", progress)
        if split:
            train_set, test_set = split
            report.target = "labels" if dataset.has_labels else "values"
            report.held_out = len(test_set)
            sizes = sorted({max(len(train_set) // divisor, 1) for divisor in (16, 4, 1)})
            learners = [*common_learners, NearestNeighbour("distance"), ConstantPredictor()]
            fits = experiments.evaluate_generalisation(learners, train_set, test_set, sizes)
            trial_count = len(sizes) * len(learners)
            report.generalisation = _run_trials(fits, trial_count, "generalisation", progress)

    if as_json:
        print_json(asdict(report))
    else:
        print_report(report)
    if plot:
        from amserve.cli.evaluation.plot import draw_report

        with write_figure(plot, bool(report.correction) + bool(report.generalisation), 2) as figure:
            draw_report(report, figure)


def _read_datasets(
    files: Sequence[str],
    test_file: str | None,
    reader: RowReader,
    key_dim: int | None,
    max_rows: int,
    rng: Generator,
    progress: Progress,
) -> tuple[Dataset, Dataset | None]:
    """Return samples of at most `max_rows` rows of `files` and of `test_file`."""
    samplers = train_sampler, test_sampler = [ReservoirSampler(max_rows, rng) for _ in range(2)]
    roles = ("key", "value") if "value" in reader.selectors else ("key", "value", "label")
    spec = ColumnSpec(
        roles, reader.selectors, reader.identifier_types, ["label"], key_dim, any_order=True
    )
    codes: dict[Any, int] = {}
    target_roles = set()
    for file_index, table, selection in reader.open_tables(
        [*files, *filter(None, [test_file])], spec
    ):
        if {*selection.columns["key"]} & {*selection.columns.get("value", ())}:
            raise table.create_error("--key and --value share a column, which leaks the target")
        target_role = next((role for role in ("label", "value") if role in selection.columns), None)
        target_roles.add(target_role)
        if len(target_roles) > 1:
            raise table.create_error(
                "the files must all have labels, all have values, or have neither"
            )
        sampler = train_sampler if file_index < len(files) else test_sampler
        for batch in read_batches(table, spec, selection):
            targets = batch.fields.get(f"{target_role}s")
            if target_role == "label":
                targets = np.array([codes.setdefault(label, len(codes)) for label in targets or ()])
            sampler.add_batch(Dataset(batch.fields["keys"], targets))
            progress.update("reading", sampler.seen_count, table.fraction_read)
    for sampler in samplers:
        if sampler.seen_count > max_rows:
            reader.print_note(f"sampled {max_rows:,} of {sampler.seen_count:,} rows; see --rows")
    if train_sampler.sample is None or (test_file and test_sampler.sample is None):
        raise InvalidArgument("there are no rows to evaluate")
    return train_sampler.sample, test_sampler.sample


def _prepare_split(
    train_set: Dataset,
    test_set: Dataset | None,
    holdout: float,
    rng: Generator | None,
    reader: RowReader,
) -> tuple[Dataset, Dataset]:
    """Return the training set, shuffled unless `rng` is None, and a test set of unseen keys."""
    if not test_set:
        train_set, test_set = datasets.split_dataset(train_set, holdout, rng)
    unseen_set = test_set.drop_keys_of(train_set)
    if leaked_count := len(test_set) - len(unseen_set):
        reader.print_note(f"skipped {format_count(leaked_count, 'test row')} with a training key")
    if not (train_set and unseen_set):
        raise InvalidArgument("there are too few distinct keys for a training set and a test set")
    return train_set[rng.permutation(len(train_set))] if rng else train_set, unseen_set


def _resolve_loads(requested: list[int] | None, key_count: int) -> list[int]:
    """Return the `requested` loads, or the default loads capped at `key_count`."""
    loads = requested or sorted({max(min(load, key_count), 2) for load in _DEFAULT_LOADS})
    if loads[-1] > key_count:
        message = f"--loads {loads[-1]} exceeds the {key_count:,} distinct keys; see also --rows"
        raise InvalidArgument(message, argument="loads", limit=key_count)
    return loads


def _run_trials[R](trials: Iterable[R], count: int, stage: str, progress: Progress) -> list[R]:
    """Collect the `count` results of `trials`, reporting progress under the name `stage`."""
    results = []
    for result in trials:
        results.append(result)
        progress.update(stage, len(results), len(results) / count, "trials")
    return results
