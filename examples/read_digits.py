"""Classify MNIST or Fashion-MNIST in one pass: patch encoder, random features, linear readout.

    python examples/read_digits.py DIRECTORY

DIRECTORY holds the four gzipped IDX files of either data set.
"""

import argparse
import time

import numpy as np
from sample_data import load_idx_images

import amserve

BATCH_SIZE = 10_000
VALIDATION_SIZE = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="directory of the four gzipped IDX files")
    parser.add_argument("--width", type=int, default=8192, help="number of random features")
    parser.add_argument("--pixels", action="store_true", help="use raw pixels, without the encoder")
    parser.add_argument("--validate", action="store_true", help="test on held-out training images")
    args = parser.parse_args()

    try:
        images, labels = load_idx_images("train", args.directory)
        if args.validate:
            images, cues = np.split(images, [-VALIDATION_SIZE])
            labels, expected = np.split(labels, [-VALIDATION_SIZE])
        else:
            cues, expected = load_idx_images("t10k", args.directory)
    except OSError as error:
        parser.error(str(error))

    with amserve.open() as db:
        encoder = None if args.pixels else {"image": [28, 28]}
        channel = db.create("digits", kind="elm", key_dim=784, width=args.width, encoder=encoder)
        start_time = time.perf_counter()
        for start in range(0, len(images), BATCH_SIZE):
            end = min(start + BATCH_SIZE, len(images))
            channel.train(images[start:end], labels=labels[start:end])
            print(f"{end:>7,} images, {time.perf_counter() - start_time:.1f} s")
        channel.recall(cues[0])  # the first recall solves for the readout
        print(f"Trained in {time.perf_counter() - start_time:.1f} s")
        start_time = time.perf_counter()
        predictions = channel.recall(cues, min_score=-1).labels
        print(f"Classified {len(cues):,} images in {time.perf_counter() - start_time:.2f} s")
    print(f"Accuracy: {np.mean(expected == predictions):.2%}")


if __name__ == "__main__":
    main()
