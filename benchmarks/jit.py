"""Compare an `@njit` loop over single vectors with the batched call. Set AMSERVE_THREADS=1."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numba import njit

import amserve
from amserve import jit
from amserve.arrays import Floats
from benchmarks.timing import print_table, time_best

type Case = tuple[str, int, Callable[[], object], Callable[[], object]]


@njit
def transform_rows(rows: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        jit.wht(rows[i], out[i])


@njit
def project_rows(projection: jit.Projection, rows: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        projection.project(rows[i], out[i])


@njit
def recall_rows(memory: jit.Memory, cues: Floats, out: Floats) -> None:
    for i in range(len(cues)):
        memory.recall(cues[i], out[i])


@njit
def train_rows(memory: jit.Memory, keys: Floats, values: Floats) -> None:
    for i in range(len(keys)):
        memory.train(keys[i], values[i])


def generate_rows(count: int, dim: int) -> Floats:
    return np.random.default_rng(dim).standard_normal((count, dim), np.float32)


def generate_cases(db: amserve.Database) -> Iterator[Case]:
    for width in (16, 64, 256, 1024, 16384):
        rows = generate_rows(max(65536 // width, 16), width)
        out = amserve.wht(rows)
        loop, batch = partial(transform_rows, rows, out), partial(amserve.wht, rows, out)
        yield f"WHT, {width}", len(rows), loop, batch
    for dims in ((64, 64), (384, 4096), (784, 100)):
        rows, batched = generate_rows(256, dims[0]), amserve.RandomProjection(*dims)
        loop = partial(project_rows, jit.Projection(*dims), rows, batched(rows))
        yield "projection, {} to {}".format(*dims), 256, loop, partial(batched, rows)
    for dim, density in ((64, 4), (256, 10), (1024, 32)):
        rows, memory = generate_rows(1024, dim), jit.Memory(dim, density=density)
        channel = db.create(str(dim), kind="total", key_dim=dim, density=density)
        loop, batch = partial(train_rows, memory, rows, rows), partial(channel.train, rows, rows)
        yield f"train, {dim} × {density}", 1024, loop, batch
        loop = partial(recall_rows, memory, rows, np.empty_like(rows))
        yield f"recall, {dim} × {density}", 1024, loop, partial(channel.recall, rows)


def main() -> None:
    table = []
    with amserve.open() as db:
        for name, count, loop, batch in generate_cases(db):
            loop()  # triggers compilation
            looped, batched = (1e9 * seconds / count for seconds in time_best(loop, batch))
            table.append((name, looped, batched, looped / batched))
    print_table("ns per row", ("Call", "`@njit` loop", "Batched", "Ratio"), table)


if __name__ == "__main__":
    main()
