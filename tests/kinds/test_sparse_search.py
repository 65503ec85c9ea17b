"""The stages of a `sparse` search: the hit counts, the sketch bounds and the fallback to a scan."""

import numpy as np
import pytest

from tests.kinds.test_sparse import add_noise, compute_cosines, create_channel
from tests.support.vectors import generate_unit_rows, normalise_rows


def compute_agreement(channel, cues, keys, k, **options):
    expected = np.argsort(-compute_cosines(cues, keys), axis=1)[:, :k, None]
    actual = np.reshape(channel.recall(cues, k=k, min_score=-1, **options).ids, (len(cues), 1, k))
    return (expected == actual).any(axis=2).mean()


def test_top_10_agreement_rises_with_every_doubling_of_effort():
    rows = normalise_rows(generate_unit_rows(30_100, 40) @ generate_unit_rows(40, 160, 1))
    keys, cues = np.split(rows, [30_000])
    channel = create_channel(keys, batch_size=len(keys))
    efforts = 2.0 ** np.arange(-4, 4)
    agreements = np.array([compute_agreement(channel, cues, keys, 10, effort=e) for e in efforts])
    assert agreements[0] < 0.8
    assert ((np.diff(agreements) > 0) | (agreements[1:] > 0.98)).all()
    assert agreements[-1] > 0.98


@pytest.mark.parametrize("dim", [65, 448, 513, 1500])
@pytest.mark.parametrize("distribution", ["isotropic", "offset", "few_nonzeros", "paired"])
def test_sketches_keep_the_nearest_entries(dim, distribution):
    rows = generate_unit_rows(1300, dim)
    if distribution == "offset":
        rows += 20 * generate_unit_rows(1, dim, 1)
    elif distribution == "few_nonzeros":
        rows *= np.abs(rows) >= np.sort(np.abs(rows), axis=1)[:, -12:-11]
    elif distribution == "paired":
        rows = add_noise(rows[np.arange(1300) % 600], 0.2)
    keys, cues = np.split(rows, [1200])  # enough keys for sketches, and few enough for a scan
    channel = create_channel(keys, batch_size=len(keys))
    exhaustive_ids = channel.recall(cues, min_score=-1, effort=100).ids
    assert np.mean(np.equal(channel.recall(cues, min_score=-1).ids, exhaustive_ids)) >= 0.95


def test_result_of_a_cue_is_independent_of_the_cues_before_it():
    keys = generate_unit_rows(20_000, 96)
    channel = create_channel(keys, batch_size=len(keys))
    cues = np.vstack([keys[:20], add_noise(keys[:20], 0.2), add_noise(keys[:20], 3)])
    for k, effort in (1, 0.02), (1, 1), (5, 1), (5, 10):
        forward = channel.recall(cues, k=k, min_score=-1, effort=effort).ids
        assert channel.recall(cues[::-1], k=k, min_score=-1, effort=effort).ids == forward[::-1]
