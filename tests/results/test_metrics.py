import csv
import io
import json
import math

import pytest

from rankup.runs import LogLine, Record, Status, parse_line
from rankup.tools.results import series
from rankup.tools.results.report import Results

DONE = Status("job-x", "job", "succeeded")


def read(metrics, *texts):
    return Results.read(Record(metrics=metrics), DONE, [parse_line(text, 0) for text in texts])


@pytest.mark.parametrize(
    ("pattern", "text", "values"),
    [
        (r"loss (\S+)", "loss 1.5e-3, val_loss 9", [0.0015]),
        (r"loss (\S+)", "loss \x1b[32m2.5\x1b[0m", [2.5]),
        (r"loss (\S+)", "loss 3\rloss 2\rloss -1.", [3, 2, -1]),
        (r"(\S+) tok/s", "12,345.5 tok/s", [12345.5]),
        (r"(train|val) loss (?P<value>\S+)", "val loss 4", [4]),
        (r"[0-9.]+(?=%)", "top-1 71.5%", [71.5]),
        (r"loss (\S+)", "loss 0,125", []),
    ],
)
def test_values(pattern, text, values):
    found = series([LogLine(text, 0, 0)], {"m": pattern})
    assert [point.value for one in found for point in one.points] == values


def test_points_know_their_rank_step_and_attempt():
    restart = '[rankup] {"event": "started", "message": "step 0 loss 99", "attempt": 1}'
    texts = "[rank1]: step 10 loss 4", "[rank0]: step 10 loss 3", restart, "[rank0]: step 10 loss 2"
    found = read({"loss": r"step (?P<step>\d+) loss (\S+)"}, *texts).series
    assert [(one.rank, [(p.step, p.value, p.attempt) for p in one.points]) for one in found] == [
        (0, [(10, 3, 0), (10, 2, 1)]),
        (1, [(10, 4, 0)]),
    ]


def test_a_diverged_loss_shows_and_the_json_stays_valid():
    results = read({"loss": r"loss (\S+)"}, "loss 4", "loss 2", "loss nan")
    assert math.isnan(results.series[0].summary()["last"])
    (metric,) = json.loads(json.dumps(results.to_json(), allow_nan=False))["metrics"]
    assert [metric[key] for key in ("count", "first", "last", "min", "max", "mean")] == [3, 4, None, 2, 4, 3]


def test_a_pattern_that_finds_nothing_or_no_number_is_reported():
    results = read({"a": "absent (.*)", "b": r"loss (\S+)"}, "loss high")
    assert [warning.message[:20] for warning in results.warnings] == [
        "metric a: no line of",
        "metric b: 1 of its m",
    ]


def test_csv_holds_no_formula_and_keeps_negative_numbers():
    rows = list(csv.DictReader(io.StringIO(read({'=cmd|"x,y"': r"v (\S+)"}, "v -1e-07").to_csv())))
    assert [(row["metric"], row["step"], row["value"]) for row in rows] == [('\'=cmd|"x,y"', "1", "-1e-07")]
