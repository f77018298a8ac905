"""`fail_on_nan` and `notify`. The webhook is a server on loopback that the test starts."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rankup
from rankup import Job, SpecError
from rankup.backends.local import store
from rankup.backends.local.nodes import free_ports
from rankup.spec import jobfile
from support.local import events, output, start

LOSS = {"loss": r"loss ([0-9.]+)"}


def test_nan_ends_the_run_whatever_retries_are_left():
    command = 'echo loss 1.5; [ $NODE_RANK = 0 ] || echo "loss nan"; sleep 600'
    run = start(command, retries=3, metrics=LOSS, fail_on_nan="loss")
    status = run.wait(60)
    assert (status.state, status.attempt, status.fault["reason"], status.fault["rank"]) == ("failed", 0, "nan", 1)
    assert (rankup.why(run).cause, rankup.why(run).first_rank) == ("nan-loss", 1)


def test_nan_in_the_very_last_line_is_no_success():
    assert start("echo loss inf", nodes=1, metrics=LOSS, fail_on_nan=["loss"]).wait(60).state == "failed"


def test_a_name_that_is_no_metric_is_refused_at_its_line():
    job = jobfile.loads("image: x\ncommand: x\nmetrics: {loss: x}\nfail_on_nan: [los]\n", "job.yaml")
    with pytest.raises(SpecError, match=r"(?s)job.yaml:4.*did you mean loss"):
        rankup.render(job)


@contextlib.contextmanager
def webhook(answer=200):
    """`answer` is a status, or None for a server that never answers."""
    posts, leave = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if answer is None:
                leave.wait()
                return
            self.send_response(answer)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hooks/s3cr3tpath", posts
        finally:
            leave.set()
            server.shutdown()


STALLS_THEN_FAILS = "env; [ $RANKUP_ATTEMPT = 0 ] && sleep 600; exit $((NODE_RANK * 3))"


def test_each_event_is_posted_once_and_the_url_stays_secret():
    with webhook() as (url, posts):
        run = start(STALLS_THEN_FAILS, retries=1, stall_timeout="2s", notify=url)
        run.wait(60)
    assert [(post["event"], post["attempt"]) for post in posts] == [("stalled", 0), ("restarted", 1), ("failed", 1)]
    assert (posts[-1]["id"], posts[-1]["fault"]["code"]) == (run.id, 3)
    assert posts[-1]["text"] == f"{run.id} failed: rank 1 exited with code 3 on node 1"
    stored = b"".join(path.read_bytes() for path in (store.root() / run.id).rglob("*") if path.is_file())
    assert ("s3cr3t" in "".join(output(run)), b"s3cr3t" in stored) == (False, False)


def test_on_picks_the_events_and_the_url_may_name_a_variable(monkeypatch):
    with webhook() as (url, posts):
        monkeypatch.setenv("HOOK", url)
        text = "launcher: none\ngpus: 0\ncommand: 'true'\nnotify:\n  url: ${{ env.HOOK }}\n  on: [Started, succeeded]\n"
        rankup.run(jobfile.loads(text, "job.yaml"), local=True).wait(60)
    assert [(post["event"], post["fault"]) for post in posts] == [("started", None), ("succeeded", None)]


@pytest.mark.parametrize(("answer", "said"), [(None, ""), (404, "status 404"), ("down", "cannot be reached")])
def test_a_bad_webhook_never_holds_the_run_up(answer, said):
    with webhook(answer) as (url, posts):
        if answer == "down":
            url = f"http://127.0.0.1:{free_ports('unused')['unused']}/s3cr3tpath"
        run = start("sleep 1; [ $RANKUP_ATTEMPT = 1 ]", retries=1, notify={"url": url, "on": ["started", "restarted"]})
        assert run.wait(60).state == "succeeded"
        if answer is None:  # its first post is still unanswered, long before that request's own timeout
            assert len(posts) == 1
    notices = " ".join(event["message"] for event in events(run, "notice"))
    assert (said in notices, "s3cr3t" in notices) == (True, False)


def test_a_secret_may_stand_for_the_url():
    reference = {"secret": "slack", "key": "url"}
    assert Job(notify=reference).notify == Job(notify={"url": reference}).notify


def test_the_url_is_never_rendered_or_shown():
    job = Job(image="x", command="x", gpus=0, notify="https://example.com/s3cr3tpath")
    assert "s3cr3t" not in rankup.render(job, explain=True) + repr(job) + str(job)
    with pytest.raises(SpecError) as refused:
        Job(notify="example.com/s3cr3tpath")
    assert ("no http or https" in str(refused.value), "s3cr3t" in str(refused.value)) == (True, False)
