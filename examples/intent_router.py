"""Classify banking questions over gRPC, adding an intent and a correction while serving.

    amserve serve --data router-data &
    python examples/intent_router.py DIRECTORY

DIRECTORY holds Banking77's train.csv and test.csv. The embedding model needs
`pip install huggingface-hub onnxruntime tokenizers`.
"""

import argparse
import math
import time

import numpy as np
from sample_data import EMBEDDING_DIM, LabelledTexts, embed_texts, load_banking77

import amserve

CHANNEL_NAME = "intent-router-example"
BATCH_SIZE = 256
NEW_INTENT = "exchange_rate"


def train_rows(router: amserve.Channel, train: LabelledTexts, rows: np.ndarray) -> None:
    for batch in np.array_split(rows, math.ceil(len(rows) / BATCH_SIZE)):
        router.train(train.vectors[batch], labels=[train.labels[row] for row in batch])


def print_route(router: amserve.Channel, question: str) -> None:
    result = router.recall(embed_texts([question])[0])
    print(f"  {question!r} -> {result.labels or 'human agent'} (score {result.scores:.2f})")


def run_demo(router: amserve.Channel, train: LabelledTexts, test: LabelledTexts) -> None:
    is_new = np.array(train.labels) == NEW_INTENT
    start_time = time.perf_counter()
    train_rows(router, train, np.flatnonzero(~is_new))
    router.recall(test.vectors[0])  # the first recall solves for the readout
    print(f"Trained on {(~is_new).sum():,} questions in {time.perf_counter() - start_time:.2f} s")
    print_route(router, "Someone stole my card")
    print_route(router, "Which planet has the most moons?")

    print(f"Before and after training the intent {NEW_INTENT}:")
    print_route(router, "What are your exchange rates today?")
    train_rows(router, train, np.flatnonzero(is_new))
    print_route(router, "What are your exchange rates today?")

    correct = np.array(router.recall(test.vectors, min_score=-1).labels) == test.labels
    print(f"Test accuracy: {correct.mean():.2%}")

    row = int(correct.argmin())
    print(f"Before and after a correction to {test.labels[row]}, and after deleting it:")
    print_route(router, test.texts[row])
    correction_id = router.store(test.vectors[row], labels=test.labels[row])
    print_route(router, test.texts[row])
    router.delete(correction_id)
    print_route(router, test.texts[row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="directory of Banking77's train.csv and test.csv")
    parser.add_argument("--address", default="localhost:50051")
    args = parser.parse_args()
    try:
        train, test = (
            load_banking77(args.directory, "train"),
            load_banking77(args.directory, "test"),
        )
        with amserve.connect(args.address) as db:
            router = db.create(CHANNEL_NAME, kind="elm", key_dim=EMBEDDING_DIM)
            try:
                run_demo(router, train, test)
            finally:
                db.drop(CHANNEL_NAME)
    except (OSError, amserve.AmserveError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
