"""The metrics of scores, thresholds and the rolling error."""

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import amserve
from tests.support.server import fetch_url


def read_samples(server, name, channel):
    exposition = fetch_url(f"http://{server.metrics_address}/metrics")
    return {
        sample.labels.get("le"): sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == f"amserve_{name}" and sample.labels["channel"] == channel
    }


def test_histogram_has_the_best_score_of_each_cue_on_both_transports(server, remote):
    channel = remote.create("scored", "sparse", key_dim=64)
    channel.store(np.eye(64)[:3])
    cues = np.zeros((3, 64))
    cues[:, 0] = cosines = np.array([0.35, 0.72, 1])
    cues[:, 9] = np.sqrt(1 - cosines**2)
    channel.recall(cues, k=2)
    with amserve.connect(server.http_address) as db:
        db["scored"].recall(cues[1])
    buckets = read_samples(server, "best_score_bucket", "scored")
    assert [buckets[bound] for bound in ("0.3", "0.4", "0.75", "0.999", "+Inf")] == [0, 1, 3, 3, 4]
    assert read_samples(server, "best_score_sum", "scored")[None] == pytest.approx(2.79)
    channel.configure(min_score=0.5)
    assert read_samples(server, "channel_min_score", "scored") == {None: 0.5}


def test_rolling_error_is_exported_once_it_is_known(server, remote):
    channel = remote.create("learner", "elm", key_dim=4)
    assert read_samples(server, "channel_rolling_error", "learner") == {}
    channel.train(np.eye(4), labels=range(4), errors=True)
    assert read_samples(server, "channel_rolling_error", "learner") == {None: 1}


def test_a_dropped_alias_frees_its_label(server, remote):
    remote.create("target", "sparse", key_dim=2)
    remote.set_alias("temporary", "target")
    assert read_samples(server, "call_seconds_count", "temporary")
    remote.drop_alias("temporary")
    assert not read_samples(server, "call_seconds_count", "temporary")
