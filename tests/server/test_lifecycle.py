"""Server startup, shutdown, crash recovery and metrics."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import amserve
from examples.sample_data import FASHION_MNIST_DIRECTORY
from tests.support.server import AMSERVE, Server
from tests.support.vectors import compute_relative_errors, generate_unit_rows

KEYS = generate_unit_rows(16, 100)
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_entries_survive_sigkill_and_restore_on_another_server(tmp_path, remote):
    with Server(tmp_path / "data") as server, amserve.connect(server.address) as db:
        channel = db.create("c", kind="total", key_dim=100)
        for row, key in enumerate(KEYS):
            channel.store(key, ids=row)
        server.kill()
        server.start()
        recalled = channel.recall(KEYS)  # the client reconnects by itself
        channel.snapshot(tmp_path / "snapshot")
    assert compute_relative_errors(recalled.values, KEYS).max() < 1e-3
    restored = remote.restore("c", tmp_path / "snapshot").recall(KEYS)
    assert (restored.values == recalled.values).all()
    assert restored.ids == recalled.ids == list(range(16))


def test_graceful_shutdown_acknowledges_every_applied_write(tmp_path):
    acknowledged, first_write = [], threading.Event()

    def train_until_unavailable(channel):
        with pytest.raises(amserve.Unavailable):
            while True:
                channel.train(KEYS)
                acknowledged.append(channel.position)
                first_write.set()

    with Server(tmp_path) as server, amserve.connect(server.address, retry_for=0.2) as db:
        db.create("c", kind="total", key_dim=100)
        writers = [
            threading.Thread(target=train_until_unavailable, args=[db["c"]]) for _ in range(4)
        ]
        for writer in writers:
            writer.start()
        first_write.wait()
        assert server.stop() == 0
        for writer in writers:
            writer.join()
    assert not [line for line in server.log if "Traceback" in line]
    assert not list(tmp_path.glob("**/log-*"))
    with amserve.open(tmp_path) as db:
        assert sorted(acknowledged) == list(range(2, db["c"].info()["position"] + 1))


def test_port_in_use_is_reported(server):
    for flags in (
        ["--listen", server.address, "--metrics", "off"],
        ["--listen", "127.0.0.1:0", "--metrics", server.metrics_address],
    ):
        result = subprocess.run(
            [*AMSERVE, "serve", "--in-memory", *flags], capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 7
        assert "Address already in use" in result.stderr


def test_metrics_count_requests_and_channel_state(server, remote, tmp_path):
    name = 'metered "one"\\'
    sync_count = server.read_metric("amserve_sync_seconds_count")
    channel = remote.create(name, kind="total", key_dim=100, capacity=20)
    channel.store(KEYS[:10])
    channel.recall(KEYS)
    channel.snapshot(tmp_path / "snapshot")
    with pytest.raises(amserve.InvalidArgument):
        channel.recall([1.0])
    with pytest.raises(amserve.NotFound):
        remote["nonexistent"]

    def read_metric(metric_name, **labels):
        return server.read_metric(f"amserve_{metric_name}", channel=name, **labels)

    assert read_metric("call_seconds_count", call="recall", status="OK") == 1
    assert read_metric("call_seconds_count", call="recall", status="INVALID_ARGUMENT") == 1
    assert read_metric("call_seconds_bucket", call="recall", status="OK", le="50.0") == 1
    assert (read_metric("rows_total", call="store"), read_metric("rows_total", call="recall")) == (
        10,
        16,
    )
    assert (read_metric("hits_total"), read_metric("misses_total")) == (10, 6)
    assert (read_metric("channel_entries"), read_metric("channel_capacity")) == (10, 20)
    assert read_metric("channel_bytes") == channel.info()["bytes"]
    assert server.read_metric("amserve_sync_seconds_count") == sync_count + 1
    assert server.read_metric("amserve_snapshot_seconds_count", operation="snapshot") >= 1
    assert server.read_metric("amserve_errors_total", reason="NOT_FOUND") >= 1
    assert server.read_metric("amserve_call_seconds_count", channel="nonexistent") == 0
    assert server.read_metric("amserve_pending_calls") == 0
    assert server.read_metric("amserve_pending_bytes") == 0
    remote.drop(name)
    assert read_metric("call_seconds_count") == 0


def test_demo_recalls_every_image():
    output = subprocess.run([*AMSERVE, "demo"], capture_output=True, text=True, check=True).stdout
    assert "8 of 8 cues" in output


@pytest.mark.skipif(
    not FASHION_MNIST_DIRECTORY.is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
def test_image_example_survives_sigkill(tmp_path):
    with Server(tmp_path / "data") as server:
        for stored_count in (64, 0):
            command = [sys.executable, EXAMPLES / "recall_images.py", "--address", server.address]
            output = subprocess.check_output(command, cwd=tmp_path, text=True)
            assert f"Stored {stored_count} images" in output
            assert float(re.search(r"clean key: (.*)", output)[1]) < 1e-3
            cue_error, one_pass, many_passes = map(
                float, re.findall(r"Mean relative error.*: (.*)", output)
            )
            assert many_passes < one_pass < cue_error
            server.kill()
            server.start()
    assert (tmp_path / "recall.png").stat().st_size
