import csv

import pytest

from rankup import InputError
from rankup.runs import Record, Status, parse_line
from rankup.tools.results.report import Results


def read(*nodes, state="succeeded", run_id="job-x"):
    lines = [parse_line(text, node) for node, log in enumerate(nodes) for text in log.split("\n")]
    return Results.read(Record("job", nodes=len(nodes), gpus=2), Status(run_id, "job", state), lines)


@pytest.mark.parametrize(
    "text",
    [
        "1.4e4 samples_per_second",
        "14000/s, samples_per_second",
        "14000, /s samples_per_second",
        "+14000., samples_per_second, x",
    ],
)
def test_the_forms_of_the_line(text):
    found = read(f"[rank0]: INFO performance: {text}\nperformance: 1 later").performance
    assert (found.value, found.metric) == (14000, "samples_per_second")


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("Tokens_per_second", 4),
        ("frames_per_second", 4),
        ("latency_ms", 2),
        ("loss", 2),
        ("peak_GB", 3),
        ("x", 4),
    ],
)
def test_the_name_says_how_nodes_combine(metric, value):
    results = read(f"performance: 1 {metric}", f"performance: 3 {metric}")
    assert results.performance.value == value
    assert bool(results.warnings) == (metric == "x")


def test_only_the_last_attempt_counts_and_a_silent_node_is_reported():
    again = 'performance: 1 qps\n[rankup] {"event": "started", "message": "", "attempt": 1}\n'
    results = read(again + "performance: 5 qps", again)
    assert results.performance.value == 5
    assert "only 1 of 2 nodes" in results.warnings[0].message


@pytest.mark.parametrize(("log", "state"), [("performance: 1 qps", "failed"), ("no figure", "succeeded")])
def test_success_needs_both_a_figure_and_a_good_end(log, state):
    assert [row["status"] for row in read(log, state=state).perf_rows] == ["FAILURE"]


def test_the_nodes_tables_are_merged_by_model():
    def table(*rows):
        return "\n".join(f"multiple_results: {row}" for row in ("model,performance,metric,duration,note", *rows))

    rows = read(table("a,1,qps,5,x", "b,,qps,1,x"), table("b,,qps,1,y", "a,2,qps,7,y")).perf_rows
    assert [[row[key] for key in ("model", "performance", "duration", "note", "status")] for row in rows] == [
        ["job_a", 3, 7, "x", "SUCCESS"],
        ["job_b", "", 1, "x", "FAILURE"],
    ]


def test_perf_csv_has_madengines_columns_and_one_row_per_run(tmp_path):
    for run_id in ("one", "two", "one"):
        read("performance: 2 =evil()\ntest_duration: 12.3s", run_id=run_id).add_to_perf_csv(tmp_path / "perf.csv")
    rows = list(csv.DictReader((tmp_path / "perf.csv").read_text().splitlines()))
    assert [row["machine_name"] for row in rows] == ["two", "one"]
    assert (len(rows[0]), next(iter(rows[0])), rows[0]["n_gpus"]) == (29, "model", "2")
    assert (rows[0]["metric"], rows[0]["test_duration"]) == ("'=evil()", "12.30s")


def test_a_sheet_saved_by_a_spreadsheet_keeps_its_form_and_rows(tmp_path):
    path = tmp_path / "perf.csv"
    path.write_bytes("Performance;Model;mine\r\n7;old;=A2*2\r\n".encode("utf-8-sig"))
    read("performance: 2 qps").add_to_perf_csv(path)
    header, old, new, _ = path.read_bytes().split(b"\r\n")
    assert header.startswith(b"\xef\xbb\xbfPerformance;Model;mine;n_gpus;")
    assert old.startswith(b"7;old;=A2*2;")
    assert new.startswith(b"2.0;job;;2;")


def test_another_kind_of_file_is_left_alone(tmp_path):
    (tmp_path / "notes.csv").write_text("my notes\n")
    with pytest.raises(InputError, match="not the header"):
        read("performance: 2 qps").add_to_perf_csv(tmp_path / "notes.csv")
    assert (tmp_path / "notes.csv").read_text() == "my notes\n"
