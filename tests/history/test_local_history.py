"""A local run's history, read back by the commands."""

import json
import os
import time

import pytest

import rankup
from rankup.agent.history import folder as folders
from rankup.agent.history import writer as writers
from rankup.backends.local import store
from rankup.backends.saved import layout
from support.cluster import RANKUP, until
from support.local import events, output, python, start
from support.testbed import run as execute

FAILS_TWICE = """
attempt = int(os.environ["RANKUP_ATTEMPT"])
print("loss", 3 - attempt, os.environ["API_TOKEN"])
time.sleep(1 if os.environ["NODE_RANK"] == "1" else 600)
if attempt == 0:
    os.kill(os.getpid(), 9)
import no_such_module
"""


def command(*arguments, check=True):
    return execute([RANKUP, *arguments], check=check, env=os.environ | {"KUBECONFIG": "/nonexistent"})


def answer(*arguments):
    return json.loads(command(*arguments, "--format", "json").stdout)


@pytest.fixture(scope="module")
def failed():
    fields = {"metrics": {"loss": r"loss (\S+)"}, "env": {"API_TOKEN": "hunter2hunter2"}}
    run = start(python(FAILS_TWICE), name="twice", retries=1, **fields)
    assert run.wait(120).state == "failed"
    return run


@pytest.fixture
def saved(failed, tmp_path):
    command("save", "--local", "twice", "-o", tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("way", ["--local", "folder", "folder from a volume"])
def test_every_command_reads_a_finished_run(failed, saved, tmp_path, way):
    target = ["--local", "twice"] if way == "--local" else [saved]
    if way == "folder from a volume":
        next(saved.glob("*/status.json")).unlink()
    status = answer("status", *target)
    assert (status["id"], status["state"], status["exit_code"], status["gaps"]) == (failed.id, "failed", 1, [])
    assert [attempt["fault"]["code"] for attempt in status["attempts"]] == [137, 1]
    assert command("logs", *target, "--rank", "0").stdout == "[rank0]: loss 3 ***\n[rank0]: loss 2 ***\n"
    diagnosis = answer("why", *target)
    assert (diagnosis["cause"], diagnosis["first_rank"], diagnosis["pod"]) == ("missing-module", 1, None)
    points = answer("results", *target)["metrics"][0]["points"]
    assert [(point["attempt"], point["value"]) for point in points] == [(0, 3), (1, 2)]
    command("report", *target, "-o", tmp_path / "page.html")
    assert "killed by SIGKILL" in (tmp_path / "page.html").read_text()


def test_no_file_holds_a_secret(saved):
    assert not [path for path in saved.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_saving_never_writes_over_files(failed, saved):
    refused = command("save", "--local", "twice", "-o", saved, check=False)
    assert (refused.returncode, "name a new or empty folder" in refused.stderr) == (2, True)


def test_damage_is_a_gap_and_the_rest_is_read(saved):
    node = next(saved.glob("*/node-0-*"))
    (node / "closed").unlink()
    log = next(node.glob("log-*"))
    log.rename(log.with_name("log-000000000100.txt"))
    for journal in node.glob("journal-*"):
        journal.write_text('{"instance": "cut sh')
    status = rankup.attach(saved).status()
    assert (status.state, len(status.attempts)) == ("failed", 2)
    assert status.gaps == (
        "lines are missing from the log of node 0",
        "the last lines may be missing from the log of node 0",
    )
    assert sum(line.is_gap for line in rankup.attach(saved).logs()) == 2
    assert "figures may be missing" in str(rankup.collect(rankup.attach(saved)).warnings)


def test_a_later_format_is_refused_by_name(saved):
    about = next(saved.glob("*/node-0-*/about.json"))
    about.write_text(about.read_text().replace('"version":1', '"version":2'))
    refused = command("status", saved, check=False)
    assert (refused.returncode, str(about) in refused.stderr, "upgrade rankup" in refused.stderr) == (2, True, True)


def test_a_folder_of_other_things_is_named_as_such(tmp_path):
    assert "holds no readable history" in command("status", tmp_path, check=False).stderr


@pytest.fixture
def fresh_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return store.root()


def test_ls_and_rm(fresh_store):
    kept, gone, unkept = start("true"), start("true"), start("true", history=False)
    assert [run.wait(60).state for run in (kept, gone, unkept)] == ["succeeded"] * 3
    command("rm", "--local", gone.id)
    assert [(found["id"], found["state"]) for found in answer("ls", "--local")] == [(kept.id, "succeeded")]


def test_the_oldest_runs_make_room_but_a_live_one_stays(fresh_store, monkeypatch):
    monkeypatch.setattr(store, "MOST_RUNS", 2)
    live = start("sleep 600", nodes=1, grace=0)
    until(lambda: [status.state for status in rankup.ls(local=True)] == ["running"])
    ended = [start("true", nodes=1).wait(60).id for _ in range(3)]
    assert [status.id for status in rankup.ls(local=True)] == [live.id, *ended[1:]]
    live.remove()


def test_a_long_log_loses_its_middle_and_says_so(fresh_store, monkeypatch):
    monkeypatch.setattr(store, "RUN_BYTES", 2 << 20)
    run = start("for i in $(seq 12); do seq ${i}000000 ${i}050000; sleep 0.3; done", nodes=1)
    run.wait(120)
    kept = rankup.attach(run.id, local=True)
    assert (output(kept)[0], output(kept)[-1]) == ("1000000", "12050000")
    assert len(output(kept)) < len(output(run)) / 2
    assert kept.status().gaps == ("lines are missing from the log of node 0",)


def test_a_volume_that_refuses_writes_is_a_gap_and_training_goes_on(fresh_store):
    fresh_store.parent.mkdir(parents=True)
    fresh_store.write_text("a file, where a folder should be")
    run = start("sleep 3; echo trained")
    status = run.wait(60)
    assert (status.state, output(run)) == ("succeeded", ["trained"] * 2)
    assert any("refused writes" in gap for gap in status.gaps)
    assert events(run, "history")


class StuckFolder:
    instance = "stuck"

    def store(self, journal):
        time.sleep(600)

    append = skip = store


def test_a_volume_that_hangs_costs_lines_and_bounded_memory(monkeypatch):
    monkeypatch.setattr(writers, "BUFFER", 1000)
    writer = writers.Writer(0, lambda instance: StuckFolder(), [])
    writer.use_instance("stuck")
    for _ in range(10_000):
        writer.add(b"x" * 99 + b"\n")
    until(writer.trouble, "the gap")
    assert "too slow" in writer.trouble()
    assert writer._buffered <= 1000


def test_a_full_volume_loses_nothing_once_it_has_room(saved, tmp_path, monkeypatch):
    about = layout.instances(saved)[0].writers[0].about
    folder = folders.Folder(str(tmp_path / "volume"), "instance", about, "token", None)
    folder.append(b"2026-01-01T00:00:00.000000Z one\n")
    write = folder._write

    def write_half(name, data, mode):
        write(name, data[:10], mode)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(folder, "_write", write_half)
        folder.append(b"2026-01-01T00:00:01.000000Z two\n")
    folder.append(b"2026-01-01T00:00:01.000000Z two\n")
    folder.close()
    assert [line.text for line in rankup.attach(tmp_path / "volume" / about.run).logs()] == ["one", "two"]
