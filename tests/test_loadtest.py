"""`amserve loadtest` against a real server, and its components with fault injection."""

import asyncio
import json
import pickle
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import amserve
from amserve.cli import main
from amserve.cli.load_generator import driver
from amserve.cli.load_generator.driver import Driver
from amserve.cli.load_generator.metrics import OK, RunMetrics
from amserve.cli.load_generator.plan import Plan
from amserve.cli.load_generator.plot import draw_report
from amserve.cli.load_generator.report import PassCriteria, build_report
from amserve.cli.load_generator.workload import (
    Workload,
    generate_static_entries,
    get_store_keywords,
)
from amserve.cli.plots import write_figure
from tests.support.server import AMSERVE

DEFAULT_CRITERIA = PassCriteria(max_latency_ms={}, min_throughput=0, max_error_rate=0)
FULL_MIX = {"recall": 3, "get": 1, "store": 1, "delete": 1, "train": 1}
WRITES_METRIC = "amserve_synced_writes_total"
BASE_FLAGS = ["--warmup=0", "--key-dim=64", "--entries=8", "--concurrency=2"]


def create_plan(**overrides):
    timing = {"duration": 0.1, "warmup": 0, "timeout": 5, "rate": None, "processes": 1}
    channel = {"kind": "sparse", "entries": 50, "key_dim": 32, "value_dim": 4}
    load = {"concurrency": 2, "mix": {"recall": 1}, "batch": 1}
    return Plan(**timing | channel | load | overrides)


def start_loadtest(server, *flags):
    command = [*AMSERVE, "loadtest", f"--address={server.address}", *BASE_FLAGS, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_measurement(process):
    assert any("measuring" in line for line in process.stderr)


class InterceptedChannel:
    """Async embedded channel that routes each call through `intercept(operation, call)`."""

    def __init__(self, channel, intercept):
        self._channel, self._intercept = channel, intercept

    def __getattr__(self, operation):
        async def call(*arguments, **keywords):
            await asyncio.sleep(0)
            method = getattr(self._channel, operation)
            return await self._intercept(operation, lambda: method(*arguments, **keywords))

        return call


def run_in_process(plan, intercept, criteria=DEFAULT_CRITERIA):
    with amserve.open() as db:
        dimensions = {"key_dim": plan.key_dim, "value_dim": plan.value_dim}
        channel = db.create("c", plan.kind, **dimensions, **plan.options)
        for batch in generate_static_entries(plan):
            channel.store(**get_store_keywords(plan, batch))
        load_driver = Driver(plan, Workload(plan, InterceptedChannel(channel, intercept), 0), 0)
        return build_report(plan, asyncio.run(load_driver.run_load(time.monotonic())), criteria)


async def forward_call(operation, call):
    return call()


def test_two_workers_run_all_operations_and_drop_channel(server, remote, tmp_path):
    existing = remote.create("existing", "total", key_dim=8)
    position, writes_before = existing.info()["position"], server.read_metric(WRITES_METRIC)
    mix = ",".join(f"{operation}={weight}" for operation, weight in FULL_MIX.items())
    flags = ["--kind=total", f"--mix={mix}", "--batch=3", "--option=seed=5", "--json"]
    flags += ["--processes=2", "--rate=300", "--duration=0.5", "--plot", tmp_path / "p.png"]
    process = start_loadtest(server, *flags)
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["faults"], report["total"]["calls"]) == (0, {}, 150)
    assert all(report["calls"][operation]["calls"] > 5 for operation in FULL_MIX)
    assert report["plan"]["options"] == {"seed": 5}
    train_count = report["calls"]["train"]["calls"]
    assert server.read_metric(WRITES_METRIC) - writes_before > train_count
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert (remote.channels(), existing.info()["position"]) == (["existing"], position)


def test_server_stall_affects_tail_latency_and_exit_code(server, remote):
    process = start_loadtest(server, "--rate=200", "--duration=1", "--max-p99=200")
    wait_for_measurement(process)
    time.sleep(0.2)
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(0.4)
    server.process.send_signal(signal.SIGCONT)
    table, stderr = process.communicate()
    assert process.returncode == 9
    assert "above 200 ms" in stderr
    assert table.splitlines()[-1].split()[:2] == ["all", "200"]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_terminates_workers(server, remote, signal_number):
    process = start_loadtest(server, "--rate=50", "--duration=100")
    wait_for_measurement(process)
    children = psutil.Process(process.pid).children()
    process.send_signal(signal_number)
    process.communicate(timeout=30)  # returns only once the workers have closed the pipes
    assert children and process.returncode != 0
    assert len(remote.channels()) == (signal_number == signal.SIGKILL)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--duration inf", "--duration must be from"),
        ("--rate nan", "--rate must be from"),
        ("--rate 0", "--rate must be from"),
        ("--max-p99 nan", "expected a non-negative number"),
        ("--mix recal=1", "no operation 'recal'"),
        ("--mix recall=0", "a weight above 0"),
        ("--processes 3 --concurrency 2", "at least --processes"),
        ("--option key_dim=3", "key_dim"),
        ("--option colour=3", "colour"),
        ("--kind total --entries 5000", "requires a capacity of 5,016 entries"),
        ("--kind total --option capacity=4", "capacity=4"),
        ("--kind switchnet", "stores no entries"),
        ("--mix train", "train"),
        ("--plot nowhere/p.png", "nowhere"),
    ],
)
def test_invalid_plan_is_rejected(server, remote, flags, message):
    result = CliRunner().invoke(main, ["loadtest", "--address", server.address, *flags.split()])
    assert (result.exit_code, remote.channels()) == (2, [])
    assert message in result.output


@pytest.mark.parametrize(
    "overrides",
    [
        {"kind": "sparse", "mix": FULL_MIX | {"train": 0}, "batch": 70},
        {"kind": "elm", "mix": FULL_MIX, "options": {"width": 256}},
        {
            "kind": "sparse",
            "scopes": 7,
            "batch": 3,
            "mix": dict.fromkeys(("filter", "store", "update", "delete"), 1),
        },
        {"kind": "chain", "mix": FULL_MIX, "options": {"capacity": 64}},
    ],
    ids=lambda overrides: overrides["kind"],
)
def test_correct_channel_passes(overrides):
    report = run_in_process(create_plan(rate=400, warmup=0.02, **overrides), forward_call)
    assert (report["passed"], report["faults"]) == (True, {})


def corrupt_field(response, field, transform):
    setattr(response, field, transform(getattr(response, field)))
    return response


FAULTS = {
    "wrong id": ("recall", lambda call: corrupt_field(call(), "ids", lambda ids: [-1])),
    "miss": ("recall", lambda call: corrupt_field(call(), "ids", lambda ids: [None])),
    "2% value error": ("recall", lambda call: corrupt_field(call(), "values", lambda v: v * 1.02)),
    "NaN": ("recall", lambda call: corrupt_field(call(), "values", lambda v: v * np.nan)),
    "lost entry": ("get", lambda call: [None]),
    "lost store": ("store", lambda call: None),
    "lost delete": ("delete", lambda call: 1),
}


@pytest.mark.parametrize(("faulty_operation", "fault"), FAULTS.values(), ids=FAULTS)
def test_wrong_responses_are_counted_separately_from_errors(faulty_operation, fault):
    async def inject_fault(operation, call):
        return fault(call) if operation == faulty_operation else call()

    report = run_in_process(create_plan(mix={faulty_operation: 1}, rate=200), inject_fault)
    assert (report["passed"], report["total"]["errors"]) == (False, 0)
    assert report["total"]["wrong"] == report["faults"]["WRONG"]["count"] > 0


def test_lost_write_reply_counts_as_error_only():
    async def drop_store_reply(operation, call):
        response = call()
        if operation == "store":
            raise amserve.Unavailable("the reply was lost")
        return response

    plan = create_plan(mix={"recall": 5, "store": 1, "delete": 1}, rate=2000)
    report = run_in_process(plan, drop_store_reply)
    expected_fault = {"count": report["calls"]["store"]["calls"], "example": "the reply was lost"}
    assert (report["passed"], report["faults"]) == (False, {"UNAVAILABLE": expected_fault})
    assert run_in_process(plan, drop_store_reply, replace(DEFAULT_CRITERIA, max_error_rate=0.5))[
        "passed"
    ]


def test_timed_out_and_unsent_calls_are_counted(monkeypatch):
    async def await_forever(operation, call):
        await asyncio.Future()

    monkeypatch.setattr(driver, "_MAX_PENDING_CALLS", 10)
    report = run_in_process(create_plan(rate=1e7, duration=0.2, timeout=0.3), await_forever)
    counts = {outcome: fault["count"] for outcome, fault in report["faults"].items()}
    assert counts == {"DEADLINE_EXCEEDED": 10, "UNSENT": 2_000_000 - 10}
    assert report["total"]["latency_ms"]["p50"] >= 399
    assert (report["passed"], report["total"]["calls_per_second"]) == (False, 0)


def test_generator_lag_is_reported_and_included_in_latency():
    async def block_event_loop(operation, call):
        time.sleep(0.01)
        return call()

    report = run_in_process(create_plan(rate=500, duration=0.1), block_event_loop)
    assert not report["generator"]["kept_up"]
    # The last of 50 calls is scheduled at 0.1 s, and cannot end before 0.5 s.
    assert report["total"]["latency_ms"]["max"] >= 400


@pytest.mark.parametrize("call_count", [0, 1])
def test_report_and_plot_support_zero_or_one_call(call_count, tmp_path):
    plan = create_plan(mix=FULL_MIX)
    metrics = RunMetrics(plan)
    if call_count:
        metrics.record_calls("get", OK, 0, 0.001)
    report = build_report(plan, metrics, DEFAULT_CRITERIA)
    assert report["passed"] == bool(call_count)
    with write_figure(tmp_path / "plot.svg", 1, 3) as figure:
        draw_report(report, figure)


def test_closed_loop_corrects_coordinated_omission():
    plan = create_plan(duration=10)
    metrics = RunMetrics(plan)
    metrics.record_calls("recall", OK, 0, 0.001, count=8000)
    metrics.record_calls("recall", OK, 8, 10)
    total = build_report(plan, metrics, DEFAULT_CRITERIA)["total"]
    # Of 10,000 calls, one per millisecond, the 100th slowest would have waited 1.9 s.
    assert total["latency_ms"]["p99"] == pytest.approx(1900, rel=0.01)
    assert (total["calls"], total["latency_ms"]["p50"]) == (8001, 1)


@given(st.integers(0, 99), st.integers(1, 4))
def test_merged_percentiles_match_pooled_latencies(seed, processes):
    plan, seconds = create_plan(rate=1e4), np.random.default_rng(seed).lognormal(-5, 1.5, 1000)
    merged = RunMetrics(plan)
    for worker_latencies in np.split(np.sort(seconds), [10, 500, 995][: processes - 1]):
        metrics = RunMetrics(plan)
        for latency_seconds in worker_latencies:
            metrics.record_calls("recall", OK, 0, latency_seconds)
        merged.merge_from(pickle.loads(pickle.dumps(metrics)))
    latency = merged.by_operation["recall"].latency
    for percentile, rank in {50: 500, 99: 990, 99.9: 999}.items():
        expected = np.sort(seconds)[rank - 1] * 1e6
        assert latency.get_value_at_percentile(percentile) == pytest.approx(expected, rel=2e-3)
