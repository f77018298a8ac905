"""A local run's history, read back by the commands."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest

import rankup
from rankup.agent.history import folder as folders
from rankup.agent.history import writer as writers
from rankup.backends.local import store
from rankup.backends.saved import layout, writing
from rankup.runs import LogLine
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


@pytest.mark.parametrize("harm", ["deleted", "emptied", "halved", "folder deleted"])
def test_a_log_that_is_not_whole_is_a_gap_everywhere(saved, harm):
    log = next(saved.glob("*/node-1-*/log-*"))
    if harm == "folder deleted":
        shutil.rmtree(log.parent)
    elif harm == "deleted":
        log.unlink()
    else:
        os.truncate(log, 0 if harm == "emptied" else log.stat().st_size // 2)
    assert "node 1" in rankup.attach(saved).status().gaps[0]
    assert any(line.is_gap for line in rankup.attach(saved).logs(rank=1))
    assert "node 1" in " ".join(rankup.why(saved).notes)
    assert "figures may be missing" in str(rankup.collect(saved).warnings)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_files_that_an_editor_has_converted_read_like_clean_ones(saved, encoding, newline):
    def read():
        run = rankup.attach(saved)
        return run.status(), list(run.logs()), rankup.why(run)

    clean = read()
    for path in [path for path in saved.rglob("*") if path.is_file()]:
        path.write_text(path.read_text(), encoding=encoding, newline=newline)
    assert read() == clean


def test_with_no_verdict_the_logs_decide(saved):
    for path in [*saved.glob("*/status.json"), *saved.glob("*/*/journal-*")]:
        path.unlink()
    assert rankup.why(saved).cause == "missing-module"


def test_why_and_the_report_of_a_live_handle_hold_no_secret():
    source = "raise RuntimeError('CUDA out of memory, said ' + os.environ['API_TOKEN'])"
    run = start(python(source), nodes=1, env={"API_TOKEN": "hunter2hunter2"})
    run.wait(60)
    shown = str(rankup.why(run)) + rankup.html_report(run)
    assert ("hunter2" in shown, "said ***" in shown) == (False, True)


def test_the_python_functions_take_a_folder_or_a_local_name(failed, saved):
    assert rankup.collect(saved).id == rankup.collect("twice", local=True).id == failed.id
    assert failed.id in rankup.html_report(saved)
    assert rankup.attach(saved).remove() == [f"its history stays in {saved}"]
    assert rankup.attach(saved).status().state == "failed"


def test_a_long_quiet_setup_is_not_taken_for_the_end(saved, monkeypatch):
    for path in [*saved.glob("*/status.json"), *saved.glob("*/*/journal-*"), *saved.glob("*/*/closed")]:
        path.unlink()
    later = time.time() + 1000
    monkeypatch.setattr(time, "time", lambda: later)
    assert rankup.attach(saved).status().state == "stopped"
    next(saved.glob("*/node-0-*")).joinpath("alive").write_text(f"{later - 60:.0f}")
    assert rankup.attach(saved).status().state == "pending"


def test_a_pods_log_adds_to_what_was_stored_and_replaces_none_of_it(saved):
    writer = layout.instances(saved)[0].writers[0]
    (writer.path / "closed").unlink()
    stored = [line for line in rankup.attach(saved).logs() if line.node == writer.about.seat.node and not line.is_gap]
    late = "2099-01-01T00:00:00.000000Z"
    writing.complete_writer(writer, [], has_ended=True)
    assert not writer.is_closed
    writing.complete_writer(writer, [replace(stored[-1], time=late), LogLine("ms_per_token=12.5", time=late)], True)
    now = [line.text for line in rankup.attach(saved).logs() if line.node == writer.about.seat.node]
    assert now == [*(line.text for line in stored), "ms_per_token=12.5"]


def test_a_later_format_is_refused_by_name(saved):
    about = next(saved.glob("*/node-0-*/about.json"))
    about.write_text(about.read_text().replace('"version":1', '"version":2'))
    refused = command("status", saved, check=False)
    assert (refused.returncode, str(about) in refused.stderr, "upgrade rankup" in refused.stderr) == (2, True, True)


def test_a_history_with_no_readable_writer_names_a_damaged_file(saved):
    for about in saved.glob("*/node-*/about.json"):
        about.write_text("")
    refused = command("status", saved, check=False)
    assert (refused.returncode, "about.json" in refused.stderr, "damaged" in refused.stderr) == (2, True, True)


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


def test_removing_a_history_spares_an_earlier_run_with_the_same_id(fresh_store):
    job = rankup.Job(gpus=0, launcher="none", command="echo $WHO")
    for who in ("first", "second"):
        run = rankup.run(job.replace(env={"WHO": who}), local=True, id="same")
        run.wait(60)
    run.remove(history=True)
    assert output(rankup.attach("same", local=True)) == ["first"]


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

    append = skip = note_alive = store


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
