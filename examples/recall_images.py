"""Store 64 Fashion-MNIST images on a server, one per call, and recall them from noisy cues.

    amserve serve &
    python examples/recall_images.py

Only missing images are stored. To see durability, kill and restart the server and run this again.
Needs matplotlib and Debian's dataset-fashion-mnist.
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from sample_data import FASHION_MNIST_DIRECTORY, load_idx_images

import amserve
from amserve.arrays import Floats

IMAGE_COUNT, PLOT_COLUMNS, PASSES = 64, 10, 6


def compute_relative_errors(recalled: Floats, images: Floats) -> Floats:
    return np.linalg.norm(recalled - images, axis=1) / np.linalg.norm(images, axis=1)


def plot_images(rows: dict[str, Floats], path: str) -> None:
    figure = Figure(figsize=(PLOT_COLUMNS + 1.2, len(rows)), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(np.hstack(images[:PLOT_COLUMNS].reshape(-1, 28, 28)), "gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(title, rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="localhost:50051")
    parser.add_argument(
        "--images", default=FASHION_MNIST_DIRECTORY, help="directory of the IDX files"
    )
    parser.add_argument("--noise", type=float, default=0.4, help="standard deviation per pixel")
    parser.add_argument("--picture", default="recall.png", help="path of the output image")
    args = parser.parse_args()
    images, ids = load_idx_images("t10k", args.images)[0][:IMAGE_COUNT], range(IMAGE_COUNT)

    with amserve.connect(args.address) as db:
        channel = db.create("fashion", kind="total", key_dim=784, capacity=len(ids), exist_ok=True)
        missing = [row for row, entry in enumerate(channel.get(ids)) if entry is None]
        start_time = time.perf_counter()
        for row in missing:
            channel.store(images[row], ids=row)
        print(f"Stored {len(missing)} images in {time.perf_counter() - start_time:.2f} s")
        max_error = compute_relative_errors(channel.recall(images).values, images).max()
        print(f"Maximum relative error from a clean key: {max_error:.1e}")

        cues = images + args.noise * np.random.default_rng(0).standard_normal(images.shape)
        one_pass, iterated = channel.recall(cues), channel.recall(cues, passes=PASSES)

    rows = {"cue": cues, "1 pass": one_pass.values, f"{PASSES} passes": iterated.values}
    for title, row in rows.items():
        print(f"Mean relative error, {title}: {compute_relative_errors(row, images).mean():.2f}")
    correct_count, miss_count = np.equal(one_pass.ids, ids).sum(), (~one_pass.found).sum()
    print(f"{correct_count} of {IMAGE_COUNT} cues recalled the correct id; {miss_count} missed")
    plot_images({"key": images, **rows}, args.picture)
    print(f"Wrote {args.picture}")


if __name__ == "__main__":
    main()
