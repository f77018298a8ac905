"""The agent's settings, its archive and the history's place are all decided before anything is submitted."""

import io
import json
import re
import subprocess
import sys
import zipfile

import pytest

import rankup
from rankup import Job, SpecError
from rankup.plan import agentzip, build


def plan(**fields):
    return build(Job(**{"name": "t", "image": "x", "gpus": 0, "command": "train.py"} | fields))


def settings(**fields):
    return json.loads(re.search("RANKUP_CONFIG='(.*)'", plan(**fields).files["node.sh"])[1])


def period(seconds):
    return {"spec": {"terminationGracePeriodSeconds": seconds}}


GRACES = {
    "the default": ({}, (100, 3, 120)),
    "one time for both": ({"grace": "10m"}, (600, 600, 620)),
    "each its own": ({"grace": {"stop": "5m", "fault": "30s"}}, (300, 30, 320)),
    "only for a fault": ({"grace": {"fault": 0}}, (100, 0, 120)),
    "within a short period": ({"pod": period(30)}, (24, 3, 30)),
    "within a long period": ({"pod": period(900), "grace": {"stop": "10m"}}, (600, 3, 900)),
}


@pytest.mark.parametrize(("fields", "expected"), GRACES.values(), ids=GRACES)
def test_grace(fields, expected):
    chosen = settings(**fields)
    assert (chosen.get("stop_grace", 100), chosen.get("fault_grace", 3), plan(**fields).grace_seconds) == expected


def in_patch(name, value):
    return {"pod": {"spec": {"containers": [{"name": "main", "env": [{"name": name, "value": value}]}]}}}


MISTAKES = {
    "no duration": ({"env": {"RANKUP_FROZEN_AFTER": "soon"}}, "is not a duration"),
    "too short": ({"env": {"RANKUP_FROZEN_AFTER": "0"}}, "healthy nodes"),
    "in the patch": (in_patch("RANKUP_FROZEN_AFTER", "-1"), "is not a duration"),
    "the agent's own variable": ({"env": {"RANKUP_DIR": "/tmp"}}, "rankup sets RANKUP_DIR itself"),
    "grace with no unit": ({"grace": 30}, "not a duration with a unit"),
    "grace past the pod's": ({"grace": "5m", "pod": period(60)}, "longer than the pod's"),
    "history that is only true": ({"history": True}, "must name a volume"),
    "history on one machine": ({"history": "host:/data"}, "only a claim or a bucket"),
    "history that cannot be written": ({"history": {"pvc": "a", "read_only": True}}, "must write there"),
    "history with a misspelt key": ({"history": {"pvc": "a", "subpath": "x"}}, "did you mean `sub_path`"),
}


@pytest.mark.parametrize(("fields", "said"), MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_setting_is_refused_once(fields, said):
    with pytest.raises(SpecError) as raised:
        plan(**fields)
    assert [said in str(problem) for problem in raised.value.problems] == [True]


OUT = {"mounts": {"/out": "pvc:a"}}
PLACES = {
    "none by default": (OUT, (None, None)),
    "beside the results": (OUT | {"results": "/out/x"}, ("/out", "pvc:a")),
    "switched off": (OUT | {"results": "/out/x", "history": False}, (None, None)),
    "a mount that is there": (OUT | {"history": "pvc:a"}, ("/out", "pvc:a")),
    "another claim": (OUT | {"history": {"pvc": "b", "sub_path": "team"}}, ("/rankup-history", "pvc:b/team")),
    "a bucket": ({"history": "gs://bucket/runs"}, ("/rankup-history", "gcs:bucket/runs")),
    "not on read-only results": (
        {"mounts": {"/out": {"pvc": "a", "read_only": True}}, "results": "/out"},
        (None, None),
    ),
}


@pytest.mark.parametrize(("fields", "expected"), PLACES.values(), ids=PLACES)
def test_where_the_history_goes(fields, expected):
    record = plan(**fields).record
    assert (record.history and record.history.removesuffix("/.rankup/history"), record.history_volume) == expected


def test_a_claim_mounted_twice_is_one_volume():
    planned = plan(mounts={"/data": {"pvc": "a", "read_only": True}}, history="pvc:a")
    data, history = (mount for mount in planned.mounts if mount.path != "/dev/shm")
    assert (history.name, history.read_only) == (data.name, False)


def test_the_agent_is_plain_source_and_the_same_bytes_in_every_process():
    code = "import sys; from rankup.plan import agentzip; sys.stdout.buffer.write(agentzip.archive())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == agentzip.archive()
    entries = zipfile.ZipFile(io.BytesIO(agentzip.archive())).infolist()
    assert {(entry.filename[-3:], entry.date_time[0]) for entry in entries} == {(".py", 1980)}


def test_a_p5_job_renders_short():
    job = Job(name="llm", image="x", machine="p5.48xlarge", nodes=16, retries=3, command="train.py", history="pvc:a")
    assert len(rankup.render(job).splitlines()) <= 150
