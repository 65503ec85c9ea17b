"""Real data for the examples and benchmarks. Embeddings are cached in ~/.cache/amserve.

Needs `huggingface-hub`, `onnxruntime` and `tokenizers>=1`, and `sentence-transformers` for any
model but the default. The data sets are not part of amserve:

- Banking77, by PolyAI (CC BY 4.0): a directory with its train.csv and test.csv.
- WordNet 3.0, by Princeton University: Debian's `wordnet-base`.
- Fashion-MNIST, by Zalando Research: Debian's `dataset-fashion-mnist`.
- MNIST, by LeCun, Cortes and Burges: a directory with its four .gz files.
"""

import csv
import gzip
import hashlib
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from amserve.arrays import Floats, Indices

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
EMBEDDING_DIM = 384
E5_MODEL_NAME = "intfloat/e5-small-v2"  # 384 dimensions; unrelated texts have a cosine near 0.8
MPNET_MODEL_NAME = "sentence-transformers/all-mpnet-base-v2"  # 768 dimensions
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "amserve"
WORDNET_DIRECTORY = Path("/usr/share/wordnet")
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


@cache
def _load_model() -> tuple[Any, Any]:
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
    return tokenizer, InferenceSession(hf_hub_download(MODEL_NAME, "onnx/model.onnx"))


def embed_texts(texts: Sequence[str]) -> Floats:
    """Return mean-pooled, unit-length embeddings of `texts`, shape (len(texts), 384)."""
    tokenizer, session = _load_model()
    tokens = [encoding.ids for encoding in tokenizer.encode_batch(list(texts), padding=None)]
    lengths = np.array([len(ids) for ids in tokens])
    vectors = np.empty((len(texts), EMBEDDING_DIM), np.float32)
    # Batching texts of equal token count avoids padding.
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for batch in np.array_split(rows, 1 + len(rows) * length // 1024):
            ids = np.array([tokens[row] for row in batch], np.int64)
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            vectors[batch] = session.run(None, inputs)[0].mean(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def _embed_with_model(texts: Sequence[str], model_name: str) -> Floats:
    if model_name == MODEL_NAME:
        return embed_texts(texts)
    from sentence_transformers import SentenceTransformer

    prompt = "query: " if model_name == E5_MODEL_NAME else None  # as its model card requires
    model = SentenceTransformer(model_name, device="cpu")
    return model.encode(list(texts), prompt=prompt, batch_size=64, normalize_embeddings=True)


def embed_cached(texts: Sequence[str], model_name: str = MODEL_NAME) -> Floats:
    """Return unit-length embeddings of `texts`, cached on disk under a digest of the arguments."""
    digest = hashlib.sha256("\0".join([model_name, *texts]).encode()).hexdigest()
    path = CACHE_DIRECTORY / f"embeddings-{digest[:16]}.npy"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}.npy")
        np.save(temporary_path, _embed_with_model(texts, model_name))
        temporary_path.replace(path)
    return np.load(path)


@dataclass
class LabelledTexts:
    """Texts with their labels and embeddings, in the same order."""

    texts: list[str]
    labels: list[str]
    vectors: Floats


def load_banking77(
    directory: str | Path, split: str, model_name: str = MODEL_NAME
) -> LabelledTexts:
    """Load `split` ("train" or "test") from `directory`. The rows are sorted by intent."""
    with (Path(directory) / f"{split}.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    texts = [row["text"] for row in rows]
    return LabelledTexts(texts, [row["category"] for row in rows], embed_cached(texts, model_name))


@dataclass
class Cues:
    vectors: Floats
    targets: Indices  # row index of each cue's source key


@dataclass
class WordNet:
    glosses: list[str]  # in random order
    keys: Floats
    topics: Indices  # index of each gloss's lexicographer file, 0 to 44
    test: Cues
    tuning: Cues
    unseen: Floats  # glosses that are not among the keys
    unseen_tuning: Floats


def add_typos(text: str, rng: random.Random) -> str:
    """Return `text` with one word deleted and two adjacent letters transposed in another."""
    words = text.split()
    del words[rng.randrange(len(words))]
    candidates = [index for index, word in enumerate(words) if len(word) > 1]
    index = rng.choice(candidates)
    word = words[index]
    offset = rng.randrange(len(word) - 1)
    words[index] = word[:offset] + word[offset + 1] + word[offset] + word[offset + 2 :]
    return " ".join(words)


def load_wordnet(
    directory: str | Path = WORDNET_DIRECTORY,
    model_name: str = MODEL_NAME,
    key_count: int = 100_000,
    cue_count: int = 2000,
) -> WordNet:
    """Load `key_count` distinct glosses of at least four words; by default, WordNet-100k.

    Glosses include their example sentences. Each set of cues or unseen glosses has `cue_count`
    rows. The first call computes the embeddings, which takes minutes.
    """
    topics: dict[str, int] = {}
    for part_of_speech in ("noun", "verb", "adj", "adv"):
        for line in (Path(directory) / f"data.{part_of_speech}").read_text().splitlines():
            fields, _, gloss = line.partition(" | ")
            gloss = gloss.strip()
            if len(gloss.split()) >= 4:
                topics.setdefault(gloss, int(fields.split()[1]))
    rng = random.Random(0)
    shuffled = rng.sample(sorted(topics), key_count + 2 * cue_count)
    glosses = shuffled[:key_count]
    targets = np.array(rng.sample(range(key_count), 2 * cue_count))
    noisy_glosses = [add_typos(glosses[row], rng) for row in targets]
    cues = np.split(embed_cached(noisy_glosses, model_name), 2)
    unseen = np.split(embed_cached(shuffled[key_count:], model_name), 2)
    return WordNet(
        glosses,
        embed_cached(glosses, model_name),
        np.array([topics[gloss] for gloss in glosses]),
        Cues(cues[0], targets[:cue_count]),
        Cues(cues[1], targets[cue_count:]),
        unseen[0],
        unseen[1],
    )


def load_idx_images(
    split: str, directory: str | Path = FASHION_MNIST_DIRECTORY
) -> tuple[Floats, Indices]:
    """Load `split` ("train" or "t10k"): pixels in [0, 1] of shape (n, 784), and n labels."""

    def read_idx(name: str, header_size: int) -> Any:
        with gzip.open(Path(directory) / f"{split}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header_size)

    labels = read_idx("labels-idx1", 8).astype(np.int64)
    return read_idx("images-idx3", 16).reshape(len(labels), -1) / np.float32(255), labels
