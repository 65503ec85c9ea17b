"""A semantic cache on Banking77: the default threshold beside fixed ones, and `calibrate`.

python -m benchmarks.cache DIRECTORY [--plot cache.png] [--held-out]

Questions arrive in random order, each for a random tenant, and a miss is stored. A hit is right if
its intent is the question's. The pre-filled cache holds the training split and gets the test split.
The constants of the default threshold were chosen on the even rows of the training split, which
`--held-out` leaves out.
"""

import argparse
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import amserve
from amserve.arrays import Floats, Indices
from benchmarks.timing import print_table
from examples.sample_data import E5_MODEL_NAME, MODEL_NAME, load_banking77

# The fixed thresholds of each model span the range of useful error rates.
MODELS = {
    "MiniLM": (MODEL_NAME, np.arange(780, 940, 10) / 1000),
    "e5": (E5_MODEL_NAME, np.arange(944, 982, 2) / 1000),
}
CASES = {"1 tenant": 1, "20 tenants": 20, "200 tenants": 200, "pre-filled": 0}
MAX_WRONG_SHARE = 0.06
SPLIT_COUNT = 100


class Questions(NamedTuple):
    vectors: Floats
    intents: Indices
    train_count: int  # the training split comes first


class Outcome(NamedTuple):
    hit_share: float
    wrong_share: float  # among the hits

    def __str__(self) -> str:
        return f"{self.hit_share:.1%} hits, {self.wrong_share:.1%} wrong"


def load_questions(directory: str, model_name: str, is_held_out: bool) -> Questions:
    train, test = (load_banking77(directory, split, model_name) for split in ("train", "test"))
    rows = slice(1, None, 2) if is_held_out else slice(None)
    _, intents = np.unique(train.labels[rows] + test.labels, return_inverse=True)
    return Questions(
        np.vstack([train.vectors[rows], test.vectors]), intents, len(train.labels[rows])
    )


class Stream(NamedTuple):
    filled_count: int  # tenant 0 starts with this many of the first questions
    rows: list[int]  # the other questions, in order of arrival
    tenants: Indices  # of each question


def build_stream(questions: Questions, tenant_count: int, seed: int) -> Stream:
    """With a `tenant_count` of 0, one tenant starts with the training split."""
    rng, question_count = np.random.default_rng(seed), len(questions.vectors)
    filled_count = 0 if tenant_count else questions.train_count
    rows = filled_count + rng.permutation(question_count - filled_count)
    return Stream(filled_count, rows.tolist(), rng.integers(tenant_count or 1, size=question_count))


def summarise_hits(is_right: list[bool], stream: Stream) -> Outcome:
    return Outcome(len(is_right) / len(stream.rows), 1 - float(np.mean(is_right or [True])))


def serve_stream(questions: Questions, stream: Stream, has_payloads: bool) -> Outcome:
    """Serve `stream` from a `sparse` channel on its defaults."""
    (vectors, intents, _), count, is_right = questions, stream.filled_count, []
    payloads = [b"%d" % intent if has_payloads else None for intent in intents]
    with amserve.open() as db:
        cache = db.create("cache", "sparse", key_dim=vectors.shape[1])
        cache.store(vectors[:count], ids=range(count), payloads=payloads[:count], scope=0)
        for row, tenant in zip(stream.rows, stream.tenants[stream.rows].tolist(), strict=True):
            if result := cache.recall(vectors[row], scope=tenant):
                is_right.append(intents[result.ids] == intents[row])
            else:
                cache.store(vectors[row], ids=row, payloads=payloads[row], scope=tenant)
    return summarise_hits(is_right, stream)


def list_neighbours(vectors: Floats, min_score: float) -> list[tuple[Indices, Floats]]:
    """Return the rows within `min_score` of each of `vectors` and their cosines, best first."""
    neighbours = []
    for block in np.array_split(vectors, 16):
        for cosines in block @ vectors.T:
            rows = np.flatnonzero(cosines >= min_score)
            rows = rows[np.argsort(-cosines[rows])]
            neighbours.append((rows, cosines[rows]))
    return neighbours


def simulate_stream(
    intents: Indices, neighbours: list[tuple[Indices, Floats]], stream: Stream, min_score: float
) -> Outcome:
    """Serve `stream` by exact search with a fixed threshold."""
    owners, is_right = np.where(np.arange(len(intents)) < stream.filled_count, 0, -1), []
    for row in stream.rows:
        rows, cosines = neighbours[row]
        is_stored = owners[rows] == stream.tenants[row]
        if is_stored[best := is_stored.argmax()] and cosines[best] >= min_score:
            is_right.append(intents[rows[best]] == intents[row])
        else:
            owners[row] = stream.tenants[row]
    return summarise_hits(is_right, stream)


def report_streams(datasets: dict[str, Questions], seed: int, plot_path: str | None) -> None:
    figure, table = Figure(figsize=(12, 6), layout="constrained"), []
    grid = figure.subplots(len(MODELS), len(CASES), sharey=True)
    for axes_row, (model, questions) in zip(grid, datasets.items(), strict=True):
        min_scores = MODELS[model][1].tolist()
        neighbours = list_neighbours(questions.vectors, min_scores[0])
        for axes, (case, tenant_count) in zip(axes_row, CASES.items(), strict=True):
            stream = build_stream(questions, tenant_count, seed)
            fixed = {
                s: simulate_stream(questions.intents, neighbours, stream, s) for s in min_scores
            }
            axes.plot(*100 * np.transpose([*fixed.values()]), ".-", c="gray", label="fixed")
            best = min((s for s in fixed if fixed[s].wrong_share <= MAX_WRONG_SHARE), default=None)
            row: list[object] = [model, case]
            for has_payloads, marker in (True, "o"), (False, "s"):
                row.append(outcome := serve_stream(questions, stream, has_payloads))
                label = f"default, {'with' if has_payloads else 'without'} payloads"
                axes.plot(*100 * np.array(outcome), marker, label=label)
            table.append([*row, f"{best}: {fixed[best]}" if best else "none"])
            axes.axhline(100 * MAX_WRONG_SHARE, color="black", linestyle=":", linewidth=1)
            axes.set(title=f"{model}, {case}", xlabel="Hits, %", xlim=(0, None))
        axes_row[0].set_ylabel("Wrong among hits, %")
    header = ["Model", "Cache", "Default, with payloads", "Default, without", "Best fixed"]
    print_table(
        f"Best fixed: the most hits with at most {MAX_WRONG_SHARE:.0%} wrong", header, table
    )
    if plot_path:
        grid[0, 0].set_ylim(bottom=0)
        grid[0, 0].legend()
        figure.savefig(plot_path, dpi=80)


def report_calibration(questions: Questions, seed: int) -> None:
    """Calibrate on half of the test split, and measure the other half."""
    vectors, intents, train_count = questions
    cues, expected, table = vectors[train_count:], intents[train_count:], []
    with amserve.open() as db:
        cache = db.create("cache", "sparse", key_dim=vectors.shape[1])
        cache.store(vectors[:train_count], ids=range(train_count), labels=intents[:train_count])
        router = db.create("router", "elm", key_dim=vectors.shape[1])
        router.train(vectors[:train_count], labels=intents[:train_count])
        for channel, max_error in (cache, 0.05), (router, 0.05), (router, 0.02):
            result, rng = channel.recall(cues, min_score=-1), np.random.default_rng(seed)
            is_wrong, outcomes = np.array(result.labels) != expected, []
            for _ in range(SPLIT_COUNT):
                rows, held_out = np.array_split(rng.permutation(len(cues)), 2)
                try:
                    min_score = channel.calibrate(cues[rows], expected[rows], max_error=max_error)
                except amserve.InvalidArgument:
                    continue
                is_hit = result.scores[held_out] >= min_score
                outcomes.append(Outcome(is_hit.mean(), is_wrong[held_out][is_hit].mean()))
            within_count = sum(outcome.wrong_share <= max_error for outcome in outcomes)
            counts = SPLIT_COUNT - len(outcomes), within_count, len(outcomes) - within_count
            mean = Outcome(*np.mean(outcomes, axis=0))
            table.append([channel.info()["kind"], f"{max_error:.0%}", *counts, mean])
    header = ["Kind", "max_error", "Refused", "Within the bound", "Beyond it", "Held out, mean"]
    print_table(f"calibrate on {SPLIT_COUNT} splits", header, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="directory of Banking77's train.csv and test.csv")
    parser.add_argument("--plot", help="path of the output image")
    parser.add_argument("--held-out", action="store_true", help="leave out the tuning rows")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    datasets = {
        model: load_questions(args.directory, model_name, args.held_out)
        for model, (model_name, _) in MODELS.items()
    }
    report_streams(datasets, args.seed, args.plot)
    report_calibration(datasets["MiniLM"], args.seed)


if __name__ == "__main__":
    main()
