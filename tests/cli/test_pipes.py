"""Tests that need a subprocess: pipes, signals and imports."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pyarrow as pa
import pytest

from tests.support.server import AMSERVE

CREATE_TOTAL = "create c --kind total --key-dim 3"


def start_process(cli, line):
    command = [*AMSERVE, *line.split(), *cli.flags]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0)


def test_live_pipe_applies_each_row_and_sigint_reports_count(local):
    local(CREATE_TOTAL)
    with start_process(local, "store c --print-ids --json") as process:
        process.stdin.write(b"id,x1,x2,x3\n")
        for n in range(3):
            process.stdin.write(f"e{n},{n},1,{n * n}\n".encode())
            assert json.loads(process.stdout.readline()) == {"row": n, "id": f"e{n}"}
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert b"3 rows were stored, up to line 4 of standard input" in process.stderr.read()
    assert len(local.run_json("scan c")) == 3


def test_sigterm_during_writes_reports_exact_count(served):
    served(CREATE_TOTAL)
    np.save("a.npy", np.random.default_rng(0).standard_normal((50_000, 3)))
    start_position = served.run_json("info c")[0]["position"]
    with start_process(served, "train c a.npy --predict --json") as process:
        process.stdout.readline()
        process.terminate()
        message = process.communicate()[1].decode()
    applied_count = served.run_json("info c")[0]["position"] - start_position
    assert process.returncode == 130
    assert re.search(f"--resume-after {applied_count}\\.", message)


def test_closed_stdout_exits_141_silently(local):
    local(CREATE_TOTAL)
    np.save("a.npy", np.ones((20_000, 3)))
    with start_process(local, "recall c a.npy --csv") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_output_to_fifo_does_not_replace_it(local):
    local(CREATE_TOTAL)
    os.mkfifo("out.jsonl")
    with os.fdopen(os.open("out.jsonl", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        local("recall c --cue 1,2,3 --output out.jsonl")
        assert json.loads(pipe.read())["found"] is False


def test_reads_process_substitution_path(local):
    local(CREATE_TOTAL)
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"1,2,3\n4,5,7\n")
    os.close(write_fd)
    assert local.run_json(f"store c /dev/fd/{read_fd}")[0]["entries"] == 2
    os.close(read_fd)


def test_reads_npz_from_pipe(local):
    local(CREATE_TOTAL)
    file = io.BytesIO()
    np.savez(file, keys=np.asfortranarray(np.tri(3)), ids=[4, 5, 6])
    start_process(local, "store c").communicate(file.getvalue())
    assert local.run_json("get c 5")[0]["key"] == [1, 1, 0]


def test_arrow_stream_is_applied_batch_by_batch(local):
    local(CREATE_TOTAL)
    batches = [pa.record_batch({"id": [n], "key": [[n, 1.0, n * n]]}) for n in range(3)]
    with start_process(local, "store c --print-ids --json") as process:
        with pa.ipc.new_stream(process.stdin, batches[0].schema) as writer:
            for n, batch in enumerate(batches):
                writer.write_batch(batch)
                assert json.loads(process.stdout.readline()) == {"row": n, "id": n}
        assert process.wait() == 0


def test_complete_rows_are_applied_while_a_partial_row_is_pending(local):
    local(CREATE_TOTAL)
    with start_process(local, "store c --print-ids --json") as process:
        process.stdin.write(b'{"id":1,"key":[1,2,3]}\n{"id":2,"ke')
        assert json.loads(process.stdout.readline())["id"] == 1
        assert json.loads(process.communicate(b'y":[3,0,1]}')[0])["id"] == 2


@pytest.mark.parametrize("arguments", [["list"], ["store", "c", "a.csv"]])
def test_light_command_does_not_import_heavy_modules(local, arguments):
    local(CREATE_TOTAL)
    Path("a.csv").write_text("1,2,3\n")
    command = [sys.executable, "-X", "importtime", *AMSERVE[1:], *arguments, *local.flags]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.split()[-1] for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"grpc", "numba", "matplotlib", "structlog", "rich.console", "pyarrow"}
