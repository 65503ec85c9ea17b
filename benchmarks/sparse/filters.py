"""Filtered against unfiltered recall on WordNet-100k: `python -m benchmarks.sparse.filters`.

A filter on `rank` passes random entries. One on `topic_rank` passes whole topics, so it excludes
all neighbours of most cues. Agreement is with an exact scan of the entries that pass.
"""

from functools import partial

import numpy as np

import amserve
from benchmarks.sparse.common import (
    SINGLE_CUE_COUNT,
    Dataset,
    Search,
    bind_recall,
    find_nearest,
    time_inserts,
)
from benchmarks.timing import print_table, time_best
from examples.sample_data import load_wordnet

SELECTIVITIES = (0.5, 0.25, 0.1, 0.03, 0.01, 0.0001)


def search_singly(search: Search, dataset: Dataset) -> None:
    for cue in dataset.cues[:, None]:
        search(cue, dataset.k)


def main() -> None:
    data = load_wordnet()
    keys, key_count = data.keys, len(data.keys)
    fields = {
        "rank": np.random.default_rng(0).permutation(key_count),
        "topic_rank": np.argsort(np.argsort(data.topics, kind="stable")),
    }
    metadata = [{name: int(fields[name][row]) for name in fields} for row in range(key_count)]
    channel = amserve.open().create("bench", kind="sparse", key_dim=keys.shape[1])
    time_inserts(
        lambda batch, ids: channel.store(batch, ids=ids, metadata=metadata[ids[0] : ids[-1] + 1]),
        keys,
    )
    cases = [("none", np.arange(key_count), bind_recall(channel)[1])]
    for name, ranks in fields.items():
        for selectivity in SELECTIVITIES:
            limit = round(selectivity * key_count)
            search = bind_recall(channel, where={name: {"$lt": limit}})[1]
            cases.append((name, np.flatnonzero(ranks < limit), search))

    jobs = [("Noisy cues, top 1", data.test.vectors, 1), ("Held-out, top 10", data.unseen, 10)]
    for title, all_cues, k in jobs:
        cues, calls, cells = all_cues[:SINGLE_CUE_COUNT], [], []
        for name, rows, search in cases:
            dataset = Dataset(keys, cues, rows[find_nearest(keys[rows], cues, k)])
            calls += [partial(search, cues, k), partial(search_singly, search, dataset)]
            agreement = dataset.compute_recall(search(cues, k))
            cells.append([name, f"{len(rows) / key_count:.2%}", f"{agreement:.4f}"])
        times = np.reshape(time_best(*calls), (-1, 2)) * 1e6 / len(cues)
        header = ["Filter", "Passes", "Agreement", "Batched, µs", "Single, µs"]
        header += ["Batched, over unfiltered", "Single, over unfiltered"]
        table = [[*row, *time, *time / times[0]] for row, time in zip(cells, times, strict=True)]
        print_table(title, header, table)


if __name__ == "__main__":
    main()
