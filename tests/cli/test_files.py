"""Export, import and bad rows, through the commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

SUFFIXES = ["csv", "csv.gz", "jsonl", "jsonl.zst", "parquet", "arrow"]
TEXTS = [
    "7",
    "007",
    "7.0",
    "",
    " a ",
    "=1",
    "'=1",
    "-b",
    "a\r\nb",
    '"c,1,2\nd',
    "1,5",
    "é\0",
    "sum",
]
IDENTIFIERS = [7, -1, 2**63, 2**255, *TEXTS]


def get_entries(channel, scope):
    def to_list(vector):
        return None if vector is None else vector.tolist()

    entries = list(channel.scan(scope=scope))
    fields = [(e.id, to_list(e.value), e.label, e.payload) for e in entries]
    return fields, np.array([[entry.expires_at or 0, *entry.key] for entry in entries])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_export_and_import_keep_every_field(local, suffix):
    rng, scopes = np.random.default_rng(0), [None, 7, "7", "acme"]
    payloads = [None, b"\xff", b"{}", b" ", *map(str.encode, TEXTS)]
    labels = [None, *IDENTIFIERS[:0:-1]]
    with local.database() as db:
        source, _ = (db.create(name, "sparse", key_dim=8, value_dim=2) for name in "ab")
        for scope in scopes:
            for row, fields in enumerate(zip(labels, payloads, IDENTIFIERS, strict=True)):
                value = rng.standard_normal((1, 2)) if row % 3 else None
                columns, ttl = ([field] for field in fields), 1000 if row % 2 else None
                source.store(rng.standard_normal((1, 8)), value, *columns, ttl, scope=scope)
    local(f"scan a --output all.{suffix}")
    local(f"store b all.{suffix}")
    with local.database() as db:
        for scope in scopes:
            expected, expected_numbers = get_entries(db["a"], scope)
            actual, numbers = get_entries(db["b"], scope)
            assert len(expected) == len(IDENTIFIERS)
            assert actual == expected
            # `store` takes a relative ttl, so expiry shifts by the request's latency.
            np.testing.assert_allclose(numbers[:, 0], expected_numbers[:, 0], rtol=0, atol=5)
            np.testing.assert_array_equal(numbers[:, 1:], expected_numbers[:, 1:])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_export_keeps_integer_and_text_scopes_apart(local, suffix):
    rows = (f'{{"id":1,"key":[1,{n}],"scope":{s}}}' for n, s in enumerate(["7", '"7"', "null"]))
    Path("in.jsonl").write_text("\n".join(rows))
    for name in "ab":
        local(f"create {name} --kind sparse --key-dim 2")
    local("store a in.jsonl")
    local(f"get a --from in.jsonl --output out.{suffix}")
    assert "conflicts with --scope" in local(f"store b out.{suffix} --scope other", 2).stderr
    local(f"store b out.{suffix}")
    with local.database() as db:
        keys = [db["b"].get(1, scope=scope).key[1] for scope in (7, "7", None)]
    assert keys == pytest.approx([0, 1, 2], abs=1e-5)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_export_imports_no_rows(local, suffix):
    local("create c --kind sparse --key-dim 2")
    local(f"scan c --output out.{suffix}")
    if suffix.startswith("jsonl"):
        assert "empty" in local(f"store c out.{suffix}", 2).stderr
    else:
        assert local.run_json(f"store c out.{suffix}")[0]["rows"] == 0


def test_parquet_output_has_native_types(local):
    with local.database() as db:
        db.create("c", "sparse", key_dim=2).store(np.eye(2), labels=["a", None], ids=[4, 5])
    local("scan c --output out.parquet")
    frame = pd.read_parquet("out.parquet")
    assert (frame["id"].tolist(), frame["label"][0]) == ([4, 5], "a")
    assert np.stack(frame["key"]).dtype == np.float32
    local("recall c out.parquet --output results.feather")
    frame = pd.read_feather("results.feather")
    assert frame[["row", "cue_id", "id", "found"]].values.tolist() == [[0, 4, 4, 1], [1, 5, 5, 1]]


def test_create_like_and_train_agree_on_headerless_text_column(local):
    Path("a.csv").write_text("M,0.45,0.31,12\nF,0.5,0.2,9\n")
    assert local.run_json("create c --kind elm --like a.csv --value -1")[0]["key_dim"] == 2
    result = local("train c a.csv --value -1")
    assert "2 rows" in result.stdout
    assert "not using column 1" in result.stderr


def test_skip_bad_rows_reports_count_and_keeps_row_numbers(local):
    Path("a.csv").write_text("id,x1,x2\na,1,0\nb,,1\nc,1\nd,0,1\n")
    Path("bad.csv").write_text("id,x1,x2\na,1,nan\n")
    local("create c --kind sparse --key-dim 2")
    message = local("store c a.csv", 2).stderr
    assert "line 3, column 'x1': the number is missing. Nothing was stored." in message
    assert "--skip-bad-rows" in message
    assert "Skipped 2 bad rows" in local("store c a.csv --skip-bad-rows --quiet").stderr
    (summary,) = local.run_json("store c a.csv --skip-bad-rows --resume-after 3")
    assert (summary["rows"], summary["skipped"], summary["entries"]) == (1, 2, 2)
    results = local.run_json("recall c a.csv a.csv --skip-bad-rows")
    assert [(row["row"], row["id"]) for row in results] == [(0, "a"), (3, "d"), (4, "a"), (7, "d")]
    assert "every row is bad" in local("store c bad.csv --skip-bad-rows", 2).stderr


def test_text_and_integer_scopes_and_ids_are_not_confused(cli):
    Path("in.jsonl").write_text('{"id":"5","key":[1,2],"scope":"1234"}')
    cli("create c --kind sparse --key-dim 2")
    cli("store c in.jsonl")
    for command in ("delete c q", "get c q", "scan c", "recall c --cue 1,2", "store c in.jsonl"):
        assert "--scope-type text" in cli(f"{command} --scope 1234", 2).stderr
    assert cli.run_json("scan c --scope 1234 --scope-type integer") == []
    assert "--id-type text" in cli("delete c 5 --scope 1234 --scope-type text", 2).stderr
    Path("ids.csv").write_text("id,scope\n5,1234\n")
    assert "--scope-type text" in cli("delete c --from ids.csv", 2).stderr
    (summary,) = cli.run_json("delete c --from ids.csv --scope-type text --id-type text")
    assert summary["deleted"] == 1


def test_store_rejects_rows_that_float32_would_merge(cli):
    Path("in.csv").write_text("a,b,label\n1800000000.5,1,x\n1800000001.5,1,y\n")
    cli("create c --kind sparse --like in.csv")
    assert "line 2 and line 3 differ" in cli("store c in.csv", 2).stderr
    assert cli.run_json("scan c") == []
