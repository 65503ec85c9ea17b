"""The commands for metadata, scopes, labels, thresholds, aliases and backups."""

import hashlib
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.support.server import Server

ROWS = """id,x,y,scope,model,year,zip
a,1,0,acme,m1,2019,007
b,0,1,acme,m2,2024,
c,1,0,1234,m2,2025,10115
"""


@pytest.fixture
def cache(cli):
    Path("rows.csv").write_text(ROWS)
    cli("create cache --kind sparse --key-dim 2")
    cli("store cache rows.csv --key x,y --metadata model,year,zip")
    return cli


def test_filters_select_entries(cache):
    recent = """--where '{"year": {"$gte": 2020}}'"""
    (result,) = cache.run_json(f"recall cache --cue 1,0 --scope acme --min-score -1 {recent}")
    assert (result["id"], result["metadata"]) == ("b", {"model": "m2", "year": 2024})
    assert cache.run_json("get cache a --scope acme")[0]["metadata"]["zip"] == "007"
    assert [row["id"] for row in cache.run_json(f"scan cache {recent}")] == ["b", "c"]
    assert cache(f"count cache {recent}").stdout == "2\n"
    assert "empty" in cache("delete cache --where {}", 2).output
    assert cache.run_json(f"delete cache {recent} --all-scopes")[0]["deleted"] == 2


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_export_keeps_metadata(cache, suffix):
    cache(f"scan cache --output export.{suffix}")
    cache("create copy --kind sparse --key-dim 2")
    cache(f"store copy export.{suffix}")
    assert cache.run_json("scan copy") == cache.run_json("scan cache")


def test_a_bad_metadata_row_stores_nothing(cli):
    rows = [{"key": [1, 0], "metadata": {"a": 1}}, {"key": [0, 1], "metadata": {"a": {"b": 1}}}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("create cache --kind sparse --key-dim 2")
    assert "line 2" in cli("store cache rows.jsonl --batch-rows 1", 2).output
    assert cli("count cache").stdout == "0\n"


def test_a_numeric_metadata_column_gets_no_number_as_text(cli):
    cli("create cache --kind sparse --key-dim 2")
    Path("rows.csv").write_text(
        'id,x,y,price,country\na,1,0,5,NA\nb,0,1,NA,DE\nc,1,1,"1,200.5",DE\n'
    )
    command = "store cache rows.csv --key x,y --metadata price,country"
    assert "line 4, column 'price'" in cli(command, 2).output
    cli(f"{command} --skip-bad-rows")
    metadata = [row["metadata"] for row in cli.run_json("get cache a b")]
    assert metadata == [{"price": 5, "country": "NA"}, {"country": "DE"}]


def test_metadata_cells_are_typed_and_fields_are_spelt_as_named(local):
    values = {"−3": -3, ".5": 0.5, "1e-05": 1e-5, "+4930": "+4930", "12e3": "12e3", "TRUE": True}
    lines = [f"1,{row},{text}" for row, text in enumerate(values)]
    Path("rows.csv").write_text("\n".join(["x,y,Size", *lines]))
    local("create c --kind sparse --key-dim 2")
    assert "column 'Size': '+4930' is text" in local("store c rows.csv --metadata size").stderr
    metadata = [row["metadata"] for row in local.run_json("scan c")]
    assert metadata == [{"size": value} for value in values.values()]


def test_similar_categories_print_a_note(local):
    Path("rows.csv").write_text("age,sex,alone,label\n1,male,true,a\n2,Male,TRUE,b\n")
    local("create c --kind elm --like rows.csv --key age,sex,alone -o width=64")
    (note,) = local("train c rows.csv").stderr.splitlines()
    assert "column 'sex': 'male' and 'Male' look alike" in note


def test_entries_scopes_labels_and_options_are_edited(cache):
    cache("""update cache a b --scope acme --label faq --metadata '{"stale": true}'""")
    Path("labels.csv").write_text("id,scope,label\nc,1234,other\n")
    cache("update cache --from labels.csv")
    cache("rename-label cache faq help")
    rows = cache.run_json("scan cache")
    assert [row["label"] for row in rows] == ["help", "help", "other"]
    assert rows[0]["metadata"] == {"stale": True}
    cache("configure cache min_score=0.25")
    assert cache.run_json("info cache")[0]["min_score"] == 0.25
    assert cache.run_json("drop-scope cache 1234")[0]["deleted"] == 1
    assert cache.run_json("scopes cache") == [[{"scope": "acme", "entries": 2}]]
    assert cache.run_json("drop-label cache help")[0]["deleted"] == 2


def test_calibrate_sets_the_threshold(cli):
    cli("create cache --kind sparse --key-dim 2")
    Path("rows.csv").write_text("x,y,label\n1,0,right\n")
    cli("store cache rows.csv")
    angles = np.linspace(0, 1, 400)
    lines = [f"{np.cos(angle)},{np.sin(angle)},{'right' * int(angle < 0.5)}" for angle in angles]
    Path("cues.csv").write_text("\n".join(["x,y,label", *lines]))
    min_score = cli.run_json("calibrate cache cues.csv --max-error 0.05")[0]["min_score"]
    assert np.cos(0.53) < min_score < np.cos(0.45)
    assert cli.run_json("info cache")[0]["min_score"] == pytest.approx(min_score)


def test_aliases_and_backups(cache):
    cache("set-alias live cache")
    cache("backup saved")
    cache("drop-alias live")
    cache("restore-backup saved", 4)
    cache("restore-backup saved --replace")
    assert cache.run_json("aliases") == [[{"alias": "live", "channel": "cache"}]]
    assert cache("count live").stdout == "3\n"


def test_create_like_takes_text_columns_and_gaps(cli):
    rng = np.random.default_rng(0)
    lines = ["name,age,city,label"]
    for row, city in enumerate(rng.choice(["Oslo", "Lima"], 200)):
        lines.append(f"person {row},{'NA' if row % 9 == 8 else rng.random()},{city},{city[0]}")
    Path("people.csv").write_text("\n".join(lines))
    options = cli.run_json("create c --kind elm --like people.csv")[0]["options"]
    assert (options["key_names"], options["categorical"]) == (["age", "city"], ["city"])
    assert cli.run_json("train c people.csv")[0]["rows"] == 200
    (result,) = cli.run_json("recall c --cue ,Lima --min-score -1")
    assert result["label"] == "L" and 0.5 < result["probability"] <= 1
    Path("distinct.csv").write_text("\n".join(lines[:15]))  # one gap, since equal keys conflict
    cli("store c distinct.csv --id name --key age,city")
    cli("scan c --output export.csv")
    cli("create copy --kind elm --like people.csv")
    cli("store copy export.csv")
    assert cli.run_json("scan copy") == cli.run_json("scan c")


@pytest.mark.parametrize("kind", ["sparse", "elm"])
def test_update_reads_an_edited_export(local, kind):
    Path("rows.csv").write_text("id,x,y,label\na,1,0,old\nb,0,1,other\n")
    local(f"create c --kind {kind} --key-dim 2")
    local("store c rows.csv" + " --ttl 500" * (kind == "sparse"))
    before = local.run_json("get c a")[0]
    Path("edited.csv").write_text(local("scan c --csv").stdout.replace("old", "new"))
    assert local.run_json("update c --from edited.csv")[0]["updated"] == 2
    expected = before | {"label": "new", "expires_at": pytest.approx(before["expires_at"], abs=5)}
    assert local.run_json("get c a") == [expected]


def test_update_options_name_the_columns_of_a_file(cache):
    Path("new.csv").write_text("id,intent,year\na,refund,2030\nb,,2031\n")
    cache("update cache --from new.csv --scope acme --label intent --metadata year")
    rows = cache.run_json("get cache a b --scope acme")
    assert [(row["label"], row["metadata"]) for row in rows] == [
        ("refund", {"year": 2030}),
        (None, {"year": 2031}),
    ]


def test_update_does_not_clear_a_field_that_json_omits(cache):
    Path("new.jsonl").write_text('{"id":"a","metadata":{"year":1}}\n{"id":"b","label":"x"}\n')
    message = cache("update cache --from new.jsonl --scope acme", 2).stderr
    assert "line 1, column 'label': the field is absent" in message
    assert cache.run_json("get cache b --scope acme")[0]["metadata"]["year"] == 2024


def test_a_forgotten_scope_prints_a_note(cache):
    for command in (
        "recall cache --cue 1,0",
        "delete cache a",
        """delete cache --where '{"a": 1}'""",
    ):
        assert "name one with --scope" in cache(command).stderr
        assert not cache(f"{command} --scope acme").stderr


def test_interleaved_scopes_take_one_request_each_and_resume(local):
    lines = [
        f"{row},{row + 1},1,{'ab'[row % 2] if row < 30 else 'bc'[row % 2]}" for row in range(40)
    ]
    Path("rows.csv").write_text("\n".join(["id,x,y,scope", *lines]))
    local("create c --kind sparse --key-dim 2")
    local("configure c max_entries=1 --scope c")
    start_position = local.run_json("info c")[0]["position"]
    message = local("store c rows.csv", 5).stderr
    assert "35 rows were stored, including all up to line 32" in message
    assert "--resume-after 31" in message
    assert local.run_json("info c")[0]["position"] == start_position + 2
    local("configure c max_entries=null --scope c")
    local("store c rows.csv --resume-after 31")
    assert sorted(row["id"] for row in local.run_json("scan c")) == list(range(40))
    assert [row["id"] for row in local.run_json("get c --from rows.csv")] == list(range(40))
    results = local.run_json("recall c rows.csv -k 2 --min-score -1")
    assert [(row["cue_id"], row["rank"]) for row in results] == [*product(range(40), (1, 2))]
    assert [row["id"] for row in results[::2]] == list(range(40))


def test_a_key_that_is_limited_to_an_integer_scope_can_store(default_cli):
    digest = hashlib.sha256(b"tenant-key").hexdigest()
    key = f'[[keys]]\nname = "t"\nsha256 = "{digest}"\nrole = "write"\nscopes = [7]'
    Path("keys.toml").write_text(key)
    Path("rows.csv").write_text("1,0\n")
    with Server(None, "--keys-file", "keys.toml", "--api-key", "admin-key") as server:
        flags = f"--address {server.address} --api-key"
        default_cli(f"create c --kind sparse --key-dim 2 {flags} admin-key")
        assert (
            default_cli.run_json(f"store c rows.csv --scope 7 {flags} tenant-key")[0]["rows"] == 1
        )
