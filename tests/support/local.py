"""Small local runs, and what their agents show."""

import sys
from pathlib import Path

import rankup
from rankup import Job
from support.cluster import until


def start(command, **fields):
    return rankup.run(Job(**{"nodes": 2, "gpus": 0, "launcher": "none", "command": command} | fields), local=True)


def python(source):
    return [sys.executable, "-c", "import os, signal, sys, time\n" + source]


def output(run, rank=None):
    return [line.text for line in run.logs(rank=rank) if line.rank is not None]


def events(run, kind):
    return [line.event for line in run.logs() if line.event and line.event["event"] == kind]


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def pids(run, count):
    return until(lambda: len(found := output(run)) >= count and [int(text) for text in found], "the ranks' pids")
