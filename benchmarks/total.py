"""Benchmarks of the `total` kind, embedded and in memory.

    AMSERVE_THREADS=1 OMP_NUM_THREADS=1 python -m benchmarks.total

No library implements AMTotal, so its baseline is the same algorithm on NumPy and fht-cpu. The
baseline for stored images is an exact faiss index.
"""

import faiss
import numpy as np
from fht_cpu import fht

import amserve
from amserve.arrays import Floats
from amserve.kernels.transform import generate_sign_table
from benchmarks.timing import print_table, time_best
from examples.sample_data import load_idx_images

ROW_COUNT = 256
RATE = 1.3
SHAPES = (256, 10), (1024, 16), (4096, 16)  # (width, density)


class NumpyTotal:
    """Sean O'Connor's AMTotal on NumPy and fht-cpu, for autoassociative training."""

    def __init__(self, width: int, density: int) -> None:
        self.signs = generate_sign_table(density + 1, width, seed=0)
        self.weights = np.zeros((density, 2, width), np.float32)

    def _forward(self, x: Floats) -> tuple[Floats, list[tuple[Floats, Floats]]]:
        z, y, features = fht(x * self.signs[0], num_threads=1), np.zeros_like(x), []
        for k, weights in enumerate(self.weights):
            z *= self.signs[k + 1]
            positive = np.maximum(fht(z, num_threads=1), 0)
            negative = z - positive
            y += positive * weights[0]
            y += negative * weights[1]
            fht(y, num_threads=1)
            y *= self.signs[k]
            if x.ndim == 1:
                features.append((positive, negative))
        return y, features

    def recall(self, cues: Floats) -> Floats:
        cache_blocks = np.array_split(cues, max(cues.size >> 15, 1))
        return np.concatenate([self._forward(block)[0] for block in cache_blocks])

    def train(self, keys: Floats) -> None:
        for key in keys:
            y, features = self._forward(key)
            error = (key - y) * np.float32(RATE / len(features))
            for k in reversed(range(len(features))):
                error *= self.signs[k]
                fht(error)
                for weights, feature in zip(self.weights[k], features[k], strict=True):
                    weights += feature * error


def benchmark_preset(db: amserve.Database, width: int, density: int) -> list[object]:
    """Return one table row of times per key, in microseconds."""
    channel = db.create(f"w{width}", preset="AMTotal", key_dim=width, density=density, rate=RATE)
    baseline = NumpyTotal(width, density)
    keys = np.random.default_rng(0).random((ROW_COUNT, width), np.float32) - np.float32(0.5)
    channel.train(keys)
    baseline.train(keys)
    np.testing.assert_allclose(channel.recall(keys).values, baseline.recall(keys), atol=1e-4)
    single_rows = list(keys)
    calls = (
        lambda: channel.recall(keys),
        lambda: baseline.recall(keys),
        lambda: channel.train(keys),
        lambda: baseline.train(keys),
        lambda: [channel.recall(cue) for cue in single_rows],
        lambda: [channel.train(key) for key in single_rows],
    )
    # Each call repeats on warm caches, as in a timing loop around the Java listing.
    times = [time_best(call, seconds=0.25)[0] for call in calls]
    return [f"{width} × {density}", *(seconds / ROW_COUNT * 1e6 for seconds in times)]


def benchmark_images(db: amserve.Database) -> None:
    """Print the store time, recall time and accuracy for 64 images."""
    pixels, _ = load_idx_images("t10k")
    keys, unstored_keys = pixels[:64], pixels[64:1064]
    expected = np.tile(keys, (16, 1))
    noise = np.random.default_rng(0).standard_normal(expected.shape, np.float32)
    norms = np.linalg.norm(expected, axis=1)
    cues = expected + 0.8 * noise * (norms / np.linalg.norm(noise, axis=1))[:, None]

    def recreate_channel() -> None:
        db.drop("images")
        db.create("images", kind="total", key_dim=784)

    db.create("images", kind="total", key_dim=784)
    batch_seconds, single_seconds = time_best(
        lambda: db["images"].store(keys),
        lambda: [db["images"].store(key) for key in keys],
        setup=recreate_channel,
    )
    channel, index = db["images"], faiss.IndexFlatL2(784)
    index.add(keys)
    amtotal_seconds, faiss_seconds = time_best(
        lambda: channel.recall(cues), lambda: keys[index.search(cues, 1)[1][:, 0]]
    )

    def compute_error(values: Floats) -> float:
        return float(np.mean(np.linalg.norm(values - expected, axis=1) / norms))

    rows = [
        ("Store all in one call, ms", batch_seconds * 1e3),
        ("Store one at a time, mean ms", single_seconds / len(keys) * 1e3),
        ("Recall, µs per cue", amtotal_seconds / len(cues) * 1e6),
        ("faiss IndexFlatL2, µs per cue", faiss_seconds / len(cues) * 1e6),
        ("faiss IndexFlatL2, error", compute_error(keys[index.search(cues, 1)[1][:, 0]])),
        *(
            (f"Error, passes={count}", compute_error(channel.recall(cues, passes=count).values))
            for count in (1, 4)
        ),
        ("Noisy cues found, %", 100 * float(np.mean(channel.recall(cues).found))),
        ("Other images found, %", 100 * float(np.mean(channel.recall(unstored_keys).found))),
    ]
    print_table("64 Fashion-MNIST images; cues have a relative error of 0.8", ["", ""], rows)


def main() -> None:
    with amserve.open() as db:
        print_table(
            "AMTotal, µs per row",
            ["width × density", "recall", "NumPy", "train", "NumPy", "recall one", "train one"],
            [benchmark_preset(db, *shape) for shape in SHAPES],
        )
        benchmark_images(db)


if __name__ == "__main__":
    main()
