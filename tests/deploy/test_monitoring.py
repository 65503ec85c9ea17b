"""The dashboard, the alerts and their documentation, against a real server and Prometheus."""

import json
import re
import time
from contextlib import suppress

import grpc
import pytest

import amserve
from amserve.v1 import amserve_pb2 as pb
from amserve.v1.amserve_pb2_grpc import DataStub
from tests.deploy.monitoring import ALERTS, QUERIES, RULES, run_prometheus
from tests.deploy.support import ROOT, run_program
from tests.support.server import Server, fetch_url
from tests.support.vectors import generate_unit_rows

# Alert name -> (series that must trigger it, series that must not), with one sample per minute.
BUCKETS = '{0}_bucket{{{1}le="0.001"}} 0+{2}x30; {0}_bucket{{{1}le="1"}} 0+100x30; '
BUCKETS += '{0}_bucket{{{1}le="+Inf"}} 0+100x30'
CALLS = "amserve_call_seconds_count 0+1000x30; "
ALERT_CASES = {
    "AmserveDown": ('up{job="amserve"} 1 0x30', 'up{job="amserve"} 1x30; up{job="other"} 0x30'),
    "AmserveDamagedChannel": ("amserve_damaged_channels 1x30", "amserve_damaged_channels 0x30"),
    "AmserveCallsFailing": (
        CALLS + 'amserve_errors_total{reason="UNAVAILABLE"} 0+20x30',
        CALLS + 'amserve_errors_total{reason="NOT_FOUND"} 0+900x30',
    ),
    "AmserveShedding": (
        'amserve_errors_total{reason="OVERLOADED"} 0+5x30',
        'amserve_errors_total{reason="OVERLOADED"} 0x17 500x12',
    ),
    "AmserveSlowRecalls": [
        BUCKETS.format("amserve_call_seconds", 'call="recall",', fast_count)
        for fast_count in (90, 100)
    ],
    "AmserveSlowLog": [
        BUCKETS.format("amserve_sync_seconds", "", fast_count) for fast_count in (90, 100)
    ],
    "AmserveMemoryNearlyFull": [
        f"amserve_memory_reserved_bytes {used}x30; amserve_memory_limit_bytes 100x30"
        for used in (95, 85)
    ],
    "AmserveChannelNearlyFull": [
        f'amserve_channel_entries{{channel="{name}"}} 95x30; '
        f'amserve_channel_capacity{{channel="{name}"}} 100x30'
        for name in ("faq", "loadtest-0123456789abcdef")
    ],
    "AmserveKeysRefused": [
        f'amserve_errors_total{{reason="PERMISSION_DENIED"}} 0+{step}x30' for step in (600, 6)
    ],
    "AmserveKeysFileInvalid": [f"amserve_keys_file_invalid {value}x30" for value in (1, 0)],
    "AmserveLearnerDegraded": (
        "amserve_channel_rolling_error 0.01x8 0.1 0.2 0.4 0.8 2 4 8 16 32 64 128 256",
        "amserve_channel_rolling_error 0.1x30",
    ),
    "AmserveReplicaCutOff": [f"amserve_replica_staleness_seconds {age}x30" for age in (60, 2)],
    "AmserveCheckpointsBehind": [
        f"amserve_channel_log_bytes 500000000x30; amserve_channel_bytes {size}x30"
        for size in (1000, 400000000)
    ],
}


def test_each_alert_fires_only_on_its_condition(tmp_path):
    def build_case(alert, series, fires):
        pairs = (item.split(" ", 1) for item in series.split("; "))
        count = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        samples = [{"labels": "{}", "value": fires}]
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in pairs],
            "promql_expr_test": [{"expr": count, "eval_time": "20m", "exp_samples": samples}],
        }

    tests = [
        build_case(alert, ALERT_CASES[alert][1 - fires], fires)
        for alert in RULES
        for fires in (1, 0)
    ]
    cut_off_series = CALLS + 'amserve_errors_total{reason="CUT_OFF"} 0+20x30'
    tests.append(build_case("AmserveCallsFailing", cut_off_series, 1))
    tests.append(build_case("AmserveDown", 'up{job="other"} 1x30', 1))
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    assert "SUCCESS" in run_program("promtool", "test", "rules", tmp_path / "tests.yml")


@pytest.fixture(scope="module")
def server_and_load(tmp_path_factory):
    """A server, and a function that generates a sample for every metric in `QUERIES`."""
    keys = generate_unit_rows(4, 64)
    with (
        Server(tmp_path_factory.mktemp("data"), "--max-streams", 2) as server,
        amserve.connect(server.address) as db,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        fixed = db.create("fixed", "total", key_dim=64, capacity=4)
        cache = db.create("cache", "sparse", key_dim=64)
        db.create("router", "elm", key_dim=64).train(keys, labels=range(4), errors=True)
        stream = DataStub(channel).Stream
        expired = pb.Call(timeout=1e-9, checkpoint=pb.CheckpointRequest(channel="fixed"))

        def generate_load():
            fixed.store(keys)
            fixed.recall(keys)
            fixed.checkpoint()
            cache.store(keys[0], ttl=0.001)
            with suppress(grpc.RpcError):
                list(stream(iter([pb.StreamRequest(calls=[expired])])))
            with suppress(amserve.Overloaded), amserve.connect(server.address, retry_for=0):
                amserve.connect(server.address, retry_for=0)
            time.sleep(0.1)

        yield server, generate_load


def get_documented_names(table_header):
    """Return the code spans in the first column of a table in docs/operations.md."""
    table = (ROOT / "docs/operations.md").read_text().partition(table_header)[2].split("\n\n")[0]
    first_column = re.findall(r"^\|([^|]*)", table, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", "".join(first_column)))


def test_docs_list_every_metric_and_alert(server_and_load):
    exposition = fetch_url(f"http://{server_and_load[0].metrics_address}/metrics")
    single_server_metrics = get_documented_names("| Metric") - {"replica_staleness_seconds"}
    assert set(re.findall(r"# TYPE amserve_(\w+)", exposition)) == single_server_metrics
    assert {f"Amserve{name}" for name in get_documented_names("| Alert")} == set(RULES)


def test_every_query_finds_data_in_prometheus(server_and_load, tmp_path):
    server, generate_load = server_and_load
    with run_prometheus([server], tmp_path, generate_load) as run_query:
        # This server is no replica and refuses no key.
        queries = [query for query in QUERIES if not re.search("replica|UNAUTHENTICATED", query)]
        assert [query for query in queries if not run_query(query)] == []
        assert run_query('ALERTS{alertname="AmserveChannelNearlyFull", channel="fixed"}') == [1]
