"""Agreement with an exact scan against latency: `python -m benchmarks.sparse.peers DATA [PNG]`.

The peers are rabitqlib, faiss and USearch. All use one thread and receive unit keys, in batches of
1,000 unless they need them in one call. DATA is `wordnet` (100,000 × 384), `mpnet` (25,000 × 768)
or `fashion` (60,000 × 784). Building all peers on `wordnet` takes about seven minutes.
"""

import argparse
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import rabitqlib
from usearch.index import Index

import amserve
from amserve.arrays import Floats
from amserve.cli.plots import write_figure
from benchmarks.sparse.common import (
    Dataset,
    Measurement,
    Search,
    bind_recall,
    build_channel,
    find_nearest,
    measure_searches,
    store_keys,
    time_inserts,
)
from benchmarks.timing import print_table, time_once
from examples import sample_data
from tests.support.vectors import normalise_rows

EFFORTS = (0.05, 0.1, 0.2, 0.3, 0.45, 0.7, 1, 2, 4, 16)
BUDGETS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # values of ef_search and nprobe
TARGET_BY_K = {1: 0.985, 10: 0.95}  # the agreement at which latencies are compared
SPARSE_NAME = "amserve sparse"

type Curves = dict[str, list[Measurement]]  # by system name


@dataclass
class System:
    insert_us: float  # for each key, excluding training
    entry_bytes: float  # in memory for amserve; of the saved index for a peer
    searches: list[tuple[str, Search]]  # by ascending cost
    takes_inserts: bool = True

    def select_searches(self, dataset: Dataset) -> list[tuple[str, Search]]:
        """Return the searches up to the first that misses half as much as the target allows."""
        limit = (1 + TARGET_BY_K[dataset.k]) / 2
        for index, (_, search) in enumerate(self.searches):
            if dataset.compute_recall(search(dataset.cues, dataset.k)) >= limit:
                return self.searches[: index + 1]
        return self.searches

    def measure_curve(self, dataset: Dataset) -> list[Measurement]:
        return measure_searches(self.select_searches(dataset), dataset)


def bind_budgets(name: str, search: Callable[..., Any]) -> list[tuple[str, Search]]:
    """Return `search(budget, cues, k)` for each of BUDGETS, which are values of `name`."""
    return [(f"{name}={budget}", partial(search, budget)) for budget in BUDGETS]


def measure_file_size(save: Callable[[str], object]) -> int:
    with tempfile.TemporaryDirectory() as directory:
        save(path := f"{directory}/index")
        return Path(path).stat().st_size


def choose_list_count(key_count: int) -> int:
    """Return the power of two that is nearest to 4·√key_count, the usual size of an IVF index."""
    return 1 << round(math.log2(4 * math.sqrt(key_count)))


def build_sparse(keys: Floats) -> System:
    channel, insert_us = build_channel(keys)
    searches = [bind_recall(channel, effort=effort) for effort in EFFORTS]
    return System(insert_us, channel.info()["bytes"] / len(keys), searches)


def wrap_rabitq(index: Any, budget_name: str, insert_us: float) -> System:
    searches = bind_budgets(budget_name, lambda budget, cues, k: index.search(cues, k, budget)[0])
    takes_inserts = not isinstance(index, rabitqlib.SymqgIndex)
    return System(insert_us, measure_file_size(index.save) / len(index), searches, takes_inserts)


def build_rabitq_graph(index_type: Any, keys: Floats, nbits: int) -> System:
    """Add all `keys` in one call: SymphonyQG allows no other, and HNSW gets better links."""
    index = index_type(keys.shape[1], nbits=nbits, metric="ip", seed=0)
    index.train(keys[:40_000], num_threads=1)
    seconds = time_once(lambda: index.add(keys, num_threads=1))
    return wrap_rabitq(index, "ef_search", seconds * 1e6 / len(keys))


def build_rabitq_ivf(keys: Floats) -> System:
    index = rabitqlib.IvfIndex(
        keys.shape[1], choose_list_count(len(keys)), nbits=5, metric="ip", seed=0
    )
    index.train(keys, num_threads=1)
    insert_us = time_inserts(lambda batch, _: index.add(batch, num_threads=1), keys)
    return wrap_rabitq(index, "nprobe", insert_us)


def build_faiss(factory_string: str, budget_name: str, keys: Floats) -> System:
    index = faiss.index_factory(keys.shape[1], factory_string, faiss.METRIC_INNER_PRODUCT)
    index.train(keys[:40_000])
    insert_us = time_inserts(lambda batch, _: index.add(batch), keys)
    current_setting = None

    def search(budget: int, cues: Floats, k: int) -> Any:
        nonlocal current_setting
        if current_setting != (budget, k):
            current_setting = budget, k
            setting = f"{budget_name}={budget}"
            if budget_name == "nprobe":  # the list to refine grows with the lists to scan
                setting += f",k_factor_rf={max(2 * budget // k, 8)}"
            faiss.ParameterSpace().set_index_parameters(index, setting)
        return index.search(cues, k)[1]

    entry_bytes = measure_file_size(partial(faiss.write_index, index)) / len(keys)
    return System(insert_us, entry_bytes, bind_budgets(budget_name, search))


def build_hnsw(keys: Floats, storage: str = "Flat") -> System:
    return build_faiss(f"HNSW16,{storage}", "efSearch", keys)


def build_fast_scan(keys: Floats) -> System:
    factory_string = f"IVF{choose_list_count(len(keys))},PQ{keys.shape[1] // 4}x4fs,RFlat"
    return build_faiss(factory_string, "nprobe", keys)


def build_usearch(keys: Floats) -> System:
    index = Index(ndim=keys.shape[1], metric="cos", dtype="i8", connectivity=16)
    insert_us = time_inserts(lambda batch, ids: index.add(ids, batch, threads=1), keys)

    def search(budget: int, cues: Floats, k: int) -> Any:
        index.expansion_search = budget
        return index.search(cues, k, threads=1).keys

    return System(insert_us, index.serialized_length / len(keys), bind_budgets("ef", search))


BUILDERS: dict[str, Callable[[Floats], System]] = {
    SPARSE_NAME: build_sparse,
    "SymphonyQG": partial(build_rabitq_graph, rabitqlib.SymqgIndex, nbits=32),
    "SymphonyQG, 8-bit": partial(build_rabitq_graph, rabitqlib.SymqgIndex, nbits=8),
    "rabitqlib IVF": build_rabitq_ivf,
    "rabitqlib HNSW": partial(build_rabitq_graph, rabitqlib.HnswIndex, nbits=5),
    "faiss HNSW, 8-bit": partial(build_hnsw, storage="SQ8"),
    "faiss IVF fast-scan": build_fast_scan,
    "USearch, 8-bit": build_usearch,
}


def load_jobs(name: str) -> dict[str, Dataset]:
    """Return the jobs of the data set `name` by title. Their targets come from an exact scan."""
    if name == "fashion":
        pixels, rng = sample_data.load_idx_images("train")[0], np.random.default_rng(2)
        originals = rng.choice(pixels, 1000, replace=False)
        keys = normalise_rows(pixels)
        noisy = normalise_rows(originals + 0.3 * rng.standard_normal(originals.shape))
        held_out = normalise_rows(sample_data.load_idx_images("t10k")[0][:1000])
    else:
        data = (
            sample_data.load_wordnet()
            if name == "wordnet"
            else sample_data.load_wordnet(
                model_name=sample_data.MPNET_MODEL_NAME, key_count=25_000, cue_count=500
            )
        )
        keys, noisy, held_out = data.keys, data.test.vectors, data.unseen[:1000]
    return {
        "Noisy cues, top 1": Dataset(keys, noisy, find_nearest(keys, noisy, 1)),
        "Held-out queries, top 10": Dataset(keys, held_out, find_nearest(keys, held_out, 10)),
    }


def interpolate_latency(curve: list[Measurement], recall: float, field: str) -> float:
    """Return the lowest latency `field` that reaches `recall`, or NaN if no setting does.

    Interpolates geometrically between the settings whose recalls bracket `recall` most tightly.
    """
    latencies = [getattr(point, field) for point in curve if point.recall >= recall]
    for low, high in product(curve, repeat=2):
        is_adjacent = not any(low.recall < point.recall < high.recall for point in curve)
        if is_adjacent and low.recall < recall < high.recall:
            weight = (recall - low.recall) / (high.recall - low.recall)
            latencies.append(getattr(low, field) ** (1 - weight) * getattr(high, field) ** weight)
    return min(latencies, default=math.nan)


def report_curves(title: str, systems: dict[str, System], dataset: Dataset) -> Curves:
    selected = {name: system.select_searches(dataset) for name, system in systems.items()}
    points = iter(measure_searches([s for group in selected.values() for s in group], dataset))
    curves = {name: [next(points) for _ in group] for name, group in selected.items()}
    rows: list[Sequence[object]] = [
        [name, point.setting, f"{point.recall:.4f}", point.batched_us, point.single_us]
        for name, curve in curves.items()
        for point in curve
    ]
    print_table(title, ["System", "Setting", "Agreement", "Batched, µs", "Single, µs"], rows)
    target, rows = TARGET_BY_K[dataset.k], []
    for name, system in systems.items():
        row = [name, "yes" if system.takes_inserts else "no", system.insert_us, system.entry_bytes]
        for field in ("batched_us", "single_us"):
            latency = interpolate_latency(curves[name], target, field)
            row += [latency, latency / interpolate_latency(curves[SPARSE_NAME], target, field)]
        rows.append(row)
    header = ["System", "Takes inserts", "Insert, µs", "Bytes an entry"]
    header += ["Batched, µs", "Over sparse", "Single, µs", "Over sparse"]
    print_table(f"{title}, at an agreement of {target}", header, rows)
    return curves


def plot_pareto_fronts(results: dict[str, Curves], axes: Any) -> None:
    for panel, (title, curves) in zip(axes, results.items(), strict=True):
        for name, curve in curves.items():
            times, recalls = np.array(sorted((point.batched_us, point.recall) for point in curve)).T
            front = recalls >= np.maximum.accumulate(recalls)
            panel.semilogx(times[front], recalls[front], marker="o", markersize=4, label=name)
        panel.set(title=title, xlabel="µs per cue, batched, one thread", ylabel="Agreement")
        panel.grid(alpha=0.3)
        panel.legend(loc="lower right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["wordnet", "mpnet", "fashion"])
    parser.add_argument("png", nargs="?")
    parser.add_argument("--peers", default="", help="a regular expression that selects peers")
    arguments = parser.parse_args()
    jobs = load_jobs(arguments.data)
    keys = next(iter(jobs.values())).keys
    systems = {
        name: build(keys)
        for name, build in BUILDERS.items()
        if name == SPARSE_NAME or re.search(arguments.peers, name)
    }
    compact = amserve.open().create("c", kind="sparse", key_dim=keys.shape[1], key_storage="int8")
    store_keys(compact, keys)
    print(f'With key_storage="int8": {compact.info()["bytes"] / len(keys):,.0f} bytes an entry')
    results = {title: report_curves(title, systems, dataset) for title, dataset in jobs.items()}
    if arguments.png:
        with write_figure(arguments.png, 1, len(results)) as figure:
            plot_pareto_fronts(results, figure.axes)


if __name__ == "__main__":
    main()
