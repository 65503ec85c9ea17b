import csv
import io
import json
import time
from pathlib import Path

import numpy as np
import pytest
import trustme

import amserve
from amserve.cli.datafiles import batches, source
from tests.support.server import Server

CREATE_ELM = "create c --kind elm --key-dim 3 -o width=64"
CSV_TEXT = "id,x1,x2,x3,label,payload\n007,1,0,0,cat,hi\n7,0,1,0,3,\nb,0,0,1,dog,there\n"


def write_file(name, text):
    Path(name).write_text(text, "utf-8")


def test_channel_lifecycle(cli):
    write_file("a.csv", CSV_TEXT)
    cli(CREATE_ELM)
    cli(CREATE_ELM, 4)
    cli(f"{CREATE_ELM} --exist-ok")
    assert cli.run_json("store c a.csv")[0]["entries"] == 3
    results = cli.run_json("recall c a.csv")
    assert [(row["cue_id"], row["id"], row["label"], row["payload"]) for row in results] == [
        ("007", "007", "cat", "hi"),
        (7, 7, 3, None),
        ("b", "b", "dog", "there"),
    ]
    cli("snapshot c c.safetensors")
    assert cli.run_json("delete c 7 unknown")[0]["deleted"] == 1
    assert [row["id"] for row in cli.run_json("get c 007 7", 3)] == ["007"]
    cli("checkpoint c")
    cli("restore c c.safetensors", 4)
    cli("restore copy c.safetensors")
    assert [(info["name"], info["entries"]) for info in cli.run_json("list")[0]] == [
        ("c", 2),
        ("copy", 3),
    ]
    assert cli.run_json("info copy")[0]["options"]["width"] == 64
    assert cli.run_json("delete copy --from a.csv")[0]["deleted"] == 3
    cli("drop c")
    cli("info c", 3)
    write_file("bad.safetensors", "not a snapshot")
    cli("restore bad bad.safetensors", 6)


def test_id_types_match_across_formats_and_sdk(cli):
    cli(CREATE_ELM)
    write_file("a.csv", CSV_TEXT)
    write_file("a.jsonl", '{"id":7,"key":[0,2,1],"label":"3"}\n{"id":"7","key":[1,5,5],"label":3}')
    cli("store c a.csv a.jsonl")
    with cli.database() as db:
        assert {e.id: e.label for e in db["c"].scan()} == {"007": "cat", 7: "3", "7": 3, "b": "dog"}
    assert cli.run_json("get c 7 --id-type text")[0]["label"] == 3


def test_store_reads_scan_output(local):
    keys = np.random.default_rng(0).standard_normal((3, 8)).astype(np.float32)
    with local.database() as db:
        first, second = (db.create(name, "total", key_dim=8, value_dim=2) for name in "ab")
        first.store(keys, keys[:, :2], ["=1", 2, None], [b"\xff", b"a", None], ["7", 2**70, " x"])
    local("scan a --output a.jsonl")
    local("scan a --output a.npy")
    local("store b a.jsonl")
    assert local.run_json("scan b") == local.run_json("scan a")
    assert np.array_equal(np.load("a.npy"), keys)
    with local.database() as db:
        assert db[second.name].get("7").payload == b"\xff"


def test_recall_forwards_kind_options_and_writes_npy(cli, monkeypatch):
    monkeypatch.setattr("amserve.cli.commands.recall.BATCH_BYTES", 3000)
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((8, 64)).astype(np.float32)
    cues = keys + rng.standard_normal(keys.shape) / 2
    np.save("keys.npy", keys)
    np.save("cues.npy", cues)
    cli("create c --kind total --like keys.npy -o capacity=8")
    ids = [row["id"] for row in cli.run_json("store c keys.npy --print-ids")]
    cli("recall c cues.npy -o passes=3 --output out.npy")
    with cli.database() as db:
        expected = db["c"].recall(cues, passes=3)
    np.testing.assert_allclose(np.load("out.npy"), expected.values, atol=1e-5)
    assert expected.ids == ids
    assert "no option 'pases'" in cli("recall c cues.npy -o pases=3 --output out.npy", 2).stderr
    assert np.load("out.npy").shape == (8, 64)


def test_recall_k_prints_one_row_per_result(local):
    write_file("a.csv", CSV_TEXT)
    local(CREATE_ELM)
    local("store c a.csv")
    rows = local.run_json("recall c --cue 1,0,0 --cue '[0, 0, 1]' -k 2 --min-score -1")
    assert [(row["row"], row["rank"]) for row in rows] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert (rows[0]["label"], rows[2]["label"]) == ("cat", "dog")


def test_create_like_matches_columns_by_name(local):
    write_file("a.csv", "wind,rain,sun,sky\n9,0,1,grey\n0,9,1,wet\n1,0,9,blue\n")
    write_file("b.csv", "sun,Wind,rain\n9,1,0\n1,9,0\n")
    local("create c --kind elm --like a.csv --label sky -o width=64")
    local("store c a.csv --label sky")
    assert [row["label"] for row in local.run_json("recall c b.csv")] == ["blue", "grey"]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 2)
    monkeypatch.setattr(source, "CHUNK_BYTES", 16)


def test_bad_row_in_last_file_applies_nothing(cli, small_batches):
    cli(CREATE_ELM)
    write_file("a.csv", CSV_TEXT)
    write_file("b.csv", CSV_TEXT + "z,1,,1,cat,\n")
    message = cli("store c a.csv b.csv", 2).stderr
    assert "b.csv, line 5, column 'x2': the number is missing. Nothing was stored." in message
    assert cli.run_json("scan c") == []


def test_rejected_request_reports_line_and_resume_offset(cli):
    cli(CREATE_ELM)
    write_file("a.csv", CSV_TEXT + "\nz,1,0,0,cat,\n")
    message = cli("store c a.csv --batch-rows 2", 4).stderr
    assert "a.csv: keys: line 6 is already stored under the id '007'" in message
    assert "2 rows were stored, up to line 3 of a.csv" in message
    assert "--resume-after 2" in message
    assert len(cli.run_json("scan c")) == 2
    write_file("a.csv", CSV_TEXT + "\nz,1,5,0,cat,\n")
    (summary,) = cli.run_json("store c a.csv --resume-after 2")
    assert (summary["rows"], summary["entries"]) == (2, 4)


def test_train_predict_recalls_before_training(local):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((40, 3)).astype(np.float32)
    labels = keys.argmax(axis=1).tolist()
    np.savez("a.npz", keys=keys, labels=labels)
    local(CREATE_ELM)
    rows = local.run_json("train c a.npz --predict")
    with amserve.open() as db:
        oracle, expected = db.create("c", "elm", key_dim=3, width=64), []
        for key, label in zip(keys, labels, strict=True):
            expected.append(oracle.recall(key, min_score=-1).labels)
            oracle.train(key, labels=label)
    assert expected[0] is None
    assert [row["label"] for row in rows] == expected
    running_accuracy = np.cumsum(np.array(expected) == labels) / np.arange(1, 41)
    assert [row["accuracy"] for row in rows] == pytest.approx(running_accuracy)


def test_train_predict_reports_rms_error(local):
    write_file("a.csv", "x1,x2,y\n1,2,3\n2,1,4\n1,2,3\n")
    local("create c --kind elm --key-dim 2 --value-dim 1 -o width=64")
    (summary,) = local.run_json("train c a.csv --value y --predict --output out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    errors = [float(row["value"] or 0) - float(row["actual"]) for row in rows]
    assert errors[0] == -3
    assert summary["rms_error"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))


def test_output_escapes_control_characters_and_formulas(local):
    labels = ["\x1b[2J[bold]a[/x]\x9b", "=HYPERLINK(1)", -4]
    with local.database() as db:
        db.create("[red]", "elm", key_dim=3, width=64).store(np.eye(3), labels=labels)
    assert "[red]" in local("list").stdout
    assert r"\x1b[2J[bold]a[/x]\x9b" in local("scan [red]").stdout
    rows = csv.DictReader(io.StringIO(local("scan [red] --csv").stdout))
    assert [row["label"] for row in rows] == [labels[0], "'=HYPERLINK(1)", "-4"]
    assert [row["label"] for row in local.run_json("scan [red]")] == labels
    assert "\x1b" not in local("store [red] '\x1b[2J.csv'", 3).stderr


def test_similar_labels_print_note(local):
    write_file("a.csv", CSV_TEXT.replace("dog", "Cat"))
    local(CREATE_ELM)
    assert "'cat' and 'Cat' look alike" in local("train c a.csv").stderr


@pytest.mark.parametrize("line", ["list", "info c", "recall c --cue 1", "drop c", "restore c none"])
def test_missing_data_directory_is_not_created(local, line):
    local(line, 3)
    assert not Path("data").exists()


def test_flag_overrides_environment_variable(default_cli, served, server, monkeypatch):
    default_cli("create here --kind elm --key-dim 2 --data data")
    served("create there --kind elm --key-dim 2")
    monkeypatch.setenv("AMSERVE_DATA", "data")
    assert "here" in default_cli("list").stdout.split()
    monkeypatch.setenv("AMSERVE_ADDRESS", server.address)
    assert "there" in default_cli("list").stdout.split()
    assert "here" in default_cli("list --data data").stdout.split()
    served("list --data data", 2)


def test_api_key_tls_and_health(default_cli, monkeypatch):
    ca = trustme.CA()
    ca.cert_pem.write_to_path("ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("both.pem")
    flags = ["--tls-cert", "both.pem", "--tls-key", "both.pem", "--tls-client-ca", "ca.pem"]
    with Server(None, *flags, "--api-key", "a-long-secret") as server:
        monkeypatch.setenv("AMSERVE_ADDRESS", server.address)
        monkeypatch.setenv("AMSERVE_TLS_CA", "ca.pem")
        default_cli("health", 7)
        monkeypatch.setenv("AMSERVE_TLS_CLIENT_CERT", "both.pem")
        monkeypatch.setenv("AMSERVE_TLS_CLIENT_KEY", "both.pem")
        default_cli("health")
        default_cli("list", 8)
        monkeypatch.setenv("AMSERVE_API_KEY", "a-long-secret next")
        assert json.loads(default_cli("list --json").stdout) == []
    default_cli("health", 7)


def test_store_reads_per_row_scope_and_expiry(cli):
    write_file("a.csv", "id,x1,x2,Scope,ttl\nq,1,0,acme,500\nq,0,1,globex,\nq,1,1,,\n")
    cli("create c --kind sparse --like a.csv")
    assert "line 3, column 'Scope'" in cli("store c a.csv --scope acme", 2).stderr
    assert cli.run_json("info c")[0]["entries"] == 0
    assert cli.run_json("store c a.csv")[0]["entries"] == 3
    assert [row["score"] for row in cli.run_json("recall c a.csv")] == [1, 1, 1]
    acme, globex, _ = cli.run_json("get c --from a.csv")
    assert (acme["key"], globex["key"], globex["expires_at"]) == ([1, 0], [0, 1], None)
    assert 400 < acme["expires_at"] - time.time() <= 500
    assert [row["scope"] for row in cli.run_json("scan c")] == ["acme", "globex", None]

    cli("scan c --scope acme --output b.jsonl")
    cli("store c b.jsonl --scope copy")
    assert cli.run_json("get c q --scope copy")[0]["expires_at"] == pytest.approx(
        acme["expires_at"], abs=5
    )
    write_file("old.jsonl", '{"id":"old","key":[1,2],"expires_at":1000}')
    cli("store c old.jsonl")
    cli("get c old", 3)
    assert cli.run_json("delete c --from a.csv")[0]["deleted"] == 3


def test_store_rejects_scope_on_unscoped_kind(local):
    write_file("a.csv", 'id,key,scope,label\n1,"[1,0]",acme,a\n1,"[0,1]",globex,b\n')
    local("create c --kind elm --like a.csv")
    assert "cannot store column 'scope'" in local("store c a.csv", 2).stderr
    assert local.run_json("store c a.csv --ignore scope")[0]["entries"] == 1


def test_ttl_column_is_feature_on_kind_without_expiry(local):
    write_file("a.csv", "size,ttl,label\n1,64,a\n9,128,b\n")
    assert local.run_json("create c --kind elm --like a.csv")[0]["key_dim"] == 2


def test_create_like_records_value_names_and_excludes_them_from_key(local):
    write_file("a.csv", "wind,sun,power,flow\n1,2,30,40\n5,1,70,80\n")
    local("create c --kind elm --like a.csv --value power,flow")
    local("train c a.csv")
    local("store c a.csv --value flow,power")
    assert local.run_json("recall c --cue 1,2")[0]["value"] == [30, 40]
    local("create d --kind elm --like a.csv --value-dim 2")
    assert "learnt from itself" in local("train d a.csv --value power,flow", 2).stderr
