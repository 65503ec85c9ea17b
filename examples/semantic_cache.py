"""A semantic cache in front of a slow support bot, over gRPC.

    amserve serve &
    python examples/semantic_cache.py DIRECTORY

DIRECTORY holds Banking77's train.csv and test.csv. The training questions warm the cache, and the
test questions then arrive one at a time. The data set's labels stand in for the bot's answers, so
a hit is correct if it has the question's label. The embedding model needs
`pip install huggingface-hub onnxruntime tokenizers`.
"""

import argparse
import time

import numpy as np
from sample_data import EMBEDDING_DIM, load_banking77

import amserve

TTL_SECONDS = 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="directory of Banking77's train.csv and test.csv")
    parser.add_argument("--address", default="localhost:50051")
    parser.add_argument("--min-score", type=float, help="overrides the automatic threshold")
    args = parser.parse_args()
    train, test = load_banking77(args.directory, "train"), load_banking77(args.directory, "test")

    with amserve.connect(args.address) as db:
        cache = db.create(
            "semantic-cache", "sparse", key_dim=EMBEDDING_DIM, max_entries=50_000, exist_ok=True
        )
        # A new scope isolates this run from the entries of earlier runs.
        scope = f"tenant-{time.time_ns()}"
        answers = [label.encode() for label in train.labels]
        cache.store(train.vectors, payloads=answers, ids=train.texts, ttl=TTL_SECONDS, scope=scope)

        hit_count, correct_count, latencies = 0, 0, []
        for row in np.random.default_rng(0).permutation(len(test.texts)):
            question, vector, answer = test.texts[row], test.vectors[row], test.labels[row].encode()
            start_time = time.perf_counter()
            result = cache.recall(vector, scope=scope, min_score=args.min_score)
            latencies.append(time.perf_counter() - start_time)
            if result.found:
                hit_count += 1
                correct_count += result.payloads == answer
                if hit_count <= 3:
                    print(f"{question!r} matched {result.ids!r} (score {result.scores:.3f})")
            else:
                cache.store(vector, payloads=answer, ids=question, ttl=TTL_SECONDS, scope=scope)

        print(f"{len(latencies):,} questions, {hit_count:,} hits, {correct_count:,} correct hits")
        print(f"Median recall latency: {np.median(latencies) * 1e6:.0f} µs")
        print(f"Automatic min_score: {cache.info(scope=scope)['min_score']:.3f}")


if __name__ == "__main__":
    main()
