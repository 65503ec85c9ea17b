"""Start-up time, file reading speed and peak memory of the `amserve` command.

Usage: python -m benchmarks.cli [startup] [csv] [parquet] [narrow] [other] [jobs] [memory]
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import amserve
from amserve.cli.datafiles.batches import read_batches
from amserve.cli.datafiles.columns import ColumnSpec, select_columns
from amserve.cli.datafiles.formats import open_table
from amserve.cli.datafiles.table import ReadOptions
from benchmarks.timing import print_table, time_best

AMSERVE = ["-m", "amserve"]
DIM = 384

# The equivalent of `amserve store` and `amserve train` with pandas and the SDK.
PANDAS_SCRIPT = """
import sys, amserve, pandas
path, directory, method = sys.argv[1:]
frame = pandas.read_csv(path)
keys, labels = frame.iloc[:, 1:].to_numpy("float32"), frame["label"].tolist()
with amserve.open(directory) as db:
    getattr(db["c"], method)(keys, labels=labels)
"""

# For each file layout, the peer's name and its reader.
PEERS = {
    "csv": ("pd.read_csv", pd.read_csv),
    "quoted.csv": ("pd.read_csv", pd.read_csv),
    "list.csv": (
        "pd.read_csv, orjson",
        lambda path: np.array(list(map(orjson.loads, pd.read_csv(path)["key"])), np.float32),
    ),
    "parquet": ("pd.read_parquet", pd.read_parquet),
    "to_array.parquet": (
        "pd.read_parquet, to a C-order array",
        lambda path: np.ascontiguousarray(pd.read_parquet(path).iloc[:, 1:], np.float32),
    ),
    "list.parquet": ("pd.read_parquet", pd.read_parquet),
    "jsonl": ("pd.read_json", partial(pd.read_json, lines=True)),
    "npz": ("np.load", lambda path: np.load(path)["key"]),
}


def write_file(directory: Path, layout: str, row_count: int, dim: int = DIM) -> Path:
    """Write random float32 keys and a label, as one column per number or as a list column."""
    rng, path = np.random.default_rng(0), directory / f"{row_count}x{dim}.{layout}"
    keys = rng.standard_normal((row_count, dim), np.float32) / np.float32(dim**0.5)
    labels = rng.integers(0, 10, row_count)
    encode_json = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
    if layout == "npz":
        np.savez(path, key=keys, label=labels)
    elif layout == "jsonl":
        rows = ({"label": label, "key": key} for label, key in zip(labels, keys, strict=True))
        path.write_bytes(b"\n".join(map(encode_json, rows)))
    else:
        columns = {"label": [f"a, {n}" for n in labels] if layout == "quoted.csv" else labels}
        if layout == "list.csv":
            columns["key"] = [encode_json(key).decode() for key in keys]
        elif layout == "list.parquet":
            columns["key"] = pa.ListArray.from_arrays(range(0, keys.size + 1, dim), keys.ravel())
        else:
            columns |= {f"x{index}": column for index, column in enumerate(keys.T)}
        write = pyarrow.csv.write_csv if layout.endswith("csv") else pyarrow.parquet.write_table
        write(pa.table(columns), path)
    return path


def read_file(path: Path) -> None:
    """Read to validated, C-contiguous float32 batches, as `store` and `train` do."""
    spec = ColumnSpec(("key", "label"))
    with open_table(str(path), ReadOptions(), spec) as table:
        for _ in read_batches(table, spec, select_columns(table, spec)):
            pass


def measure_process(*arguments: object) -> tuple[float, float]:
    """Run Python, and return the elapsed seconds and the peak RSS in MB, sampled every 5 ms."""
    start_time, peak_rss = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_rss = max(peak_rss, process.memory_info().rss)
        time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - start_time, peak_rss / 1e6


def create_channel(directory: Path, kind: str, dim: int = DIM) -> Path:
    """Return a new data directory with the channel "c"."""
    data = Path(tempfile.mkdtemp(dir=directory))
    with amserve.open(data) as db:
        db.create("c", kind, key_dim=dim, **({"width": 64} if kind == "elm" else {}))
    return data


def measure_startup(directory: Path) -> None:
    data, path = create_channel(directory, "sparse"), write_file(directory, "csv", 100)
    commands = {
        "python -c 'import numpy'": ["-c", "import numpy"],
        "amserve list": [*AMSERVE, "list", "--data", data],
        "amserve store, 100 rows of CSV": [*AMSERVE, "store", "c", path, "--data", data],
        "the same with pandas and the SDK": ["-c", PANDAS_SCRIPT, path, data, "store"],
    }
    run_command = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    calls = [partial(run_command, [sys.executable, *command]) for command in commands.values()]
    milliseconds = [seconds * 1e3 for seconds in time_best(*calls, seconds=4)]
    print_table("Start to exit", ["Command", "ms"], zip(commands, milliseconds, strict=True))


def measure_reading(layouts: list[str], row_count: int, dim: int, directory: Path) -> None:
    rows = []
    for layout in layouts:
        path, (peer_name, read_peer) = write_file(directory, layout, row_count, dim), PEERS[layout]
        seconds, peer_seconds = time_best(
            partial(read_file, path), partial(read_peer, path), seconds=2
        )
        rows.append([layout, seconds, peer_name, peer_seconds, seconds / peer_seconds])
        path.unlink()
    header = ["File", "amserve, s", "Peer", "Peer, s", "Ratio"]
    print_table(f"Reading {row_count:,} × {dim}", header, rows)


def measure_jobs(directory: Path) -> None:
    rows = []
    for method, kind, shape in (("store", "sparse", (20_000, DIM)), ("train", "elm", (500_000, 8))):
        path = write_file(directory, "csv", *shape)
        data, peer_data = (create_channel(directory, kind, shape[1]) for _ in range(2))
        command = measure_process(*AMSERVE, method, "c", path, "--data", data)
        script = measure_process("-c", PANDAS_SCRIPT, path, peer_data, method)
        rows.append([f"{method} {shape[0]:,} × {shape[1]}, {kind}", *command, *script])
    print_table("Whole jobs from CSV", ["Job", "amserve, s", "MB", "Script, s", "MB"], rows)


def measure_memory(directory: Path) -> None:
    data, rows, row_counts = create_channel(directory, "elm"), [], (100_000, 300_000, 600_000)
    for layout in ("csv", "parquet", "list.parquet"):
        rows.append(row := [layout])
        for row_count in row_counts:
            path = write_file(directory, layout, row_count)
            row.append(measure_process(*AMSERVE, "train", "c", path, "-q", "--data", data)[1])
            path.unlink()
    print_table("Peak RSS of train, MB", ["File", *(f"{n:,} × {DIM}" for n in row_counts)], rows)


BENCHMARKS = {
    "startup": measure_startup,
    "csv": partial(measure_reading, ["csv", "quoted.csv"], 100_000, DIM),
    "parquet": partial(
        measure_reading, ["parquet", "to_array.parquet", "list.parquet"], 100_000, DIM
    ),
    "narrow": partial(measure_reading, ["csv", "quoted.csv", "parquet"], 500_000, 8),
    "other": partial(measure_reading, ["list.csv", "jsonl", "npz"], 20_000, DIM),
    "jobs": measure_jobs,
    "memory": measure_memory,
}


def main() -> None:
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main()
