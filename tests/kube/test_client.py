"""The verbs against a real API server, and what they do when it misbehaves."""

import gc
import json
import os
import pty
import random
import termios
import threading
import time

import pytest

from rankup.backends import kube
from rankup.backends.kube import watch
from rankup.base.errors import ClusterError
from support.cluster import until
from support.pods import pod, wait_for_phase


@pytest.fixture
def cluster(module_cluster):
    return module_cluster


@pytest.fixture
def client(cluster, proxy):
    with kube.connect(cluster.write_kubeconfig(server=proxy.url)) as made:
        yield made


@pytest.fixture
def direct(cluster):
    with kube.connect(cluster.kubeconfig) as made:
        yield made


@pytest.fixture(scope="module")
def shell(module_cluster):
    module_cluster.apply(pod("shell", "sh", "-c", "echo one; echo two; exec sleep 900"))
    return wait_for_phase(module_cluster, "shell", "Running")["metadata"]["name"]


def configmap(name, group="none", **data):
    metadata = {"name": name, "labels": {"group": group}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def names(objects):
    return sorted(item["metadata"]["name"] for item in objects)


def test_an_objects_life(client, cluster):
    client.create(configmap("life"), dry_run=True)
    assert client.find(kube.CONFIGMAPS, "life") is None
    client.create(configmap("life", a="1"))
    with pytest.raises(kube.Conflict, match="already exists"):
        client.create(configmap("life"))
    client.patch(kube.CONFIGMAPS, "life", {"data": {"b": "ü"}})
    assert cluster.get("configmap", "life")["data"] == {"a": "1", "b": "ü"}
    with pytest.raises(kube.Conflict):
        client.delete(kube.CONFIGMAPS, "life", uid="someone-elses")
    assert [client.delete(kube.CONFIGMAPS, "life") for _ in range(2)] == [True, False]


def test_unknown_fields_are_refused_and_warnings_returned(client):
    with pytest.raises(kube.Invalid, match=r'unknown field "spec\.restartPolicey"'):
        client.create(pod("typo", "true", restartPolicey="Never"), dry_run=True)
    twice = pod("twice", "true", nodeSelector={"beta.kubernetes.io/os": "linux"})
    twice["spec"]["containers"][0]["env"] = [{"name": "A", "value": "1"}] * 2
    first, second = sorted(client.create(twice, dry_run=True).warnings)
    assert 'hides previous definition of "A"' in first
    assert "deprecated" in second


@pytest.mark.parametrize("name", ["", ".", "..", "a/b"])
def test_no_name_can_address_the_whole_collection(client, proxy, name):
    assert client.delete(kube.CONFIGMAPS, name) is False
    assert proxy.requests == []


def test_lists_come_in_pages_and_start_over_when_those_expire(client, direct, proxy, monkeypatch):
    monkeypatch.setattr(watch, "PAGE_SIZE", 2)
    expected = [direct.create(configmap(f"page-{n}", "paged")).object["metadata"]["name"] for n in range(5)]
    direct.create(configmap("other"))
    proxy.inject("continue=", status=410)
    assert names(client.list(kube.CONFIGMAPS, labels="group=paged")) == expected
    assert proxy.count("limit=2") == 2 + 3
    client.delete_collection(kube.CONFIGMAPS, labels="group=paged")
    assert set(names(client.list(kube.CONFIGMAPS))) & {"other", *expected} == {"other"}


def test_a_client_that_is_dropped_leaves_no_thread(cluster):
    before = set(threading.enumerate())
    assert kube.connect(cluster.kubeconfig).version()["major"] == "1"
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before, "the client's thread to end")


def test_discovery(client):
    assert client.resource("apps/v1", "StatefulSet").plural == "statefulsets"
    assert not client.resource("storage.k8s.io/v1", "StorageClass").namespaced
    assert not client.serves("example.com/v1", "Thing")
    assert {"v1", "batch/v1"} <= client.api_versions()


def test_rights_under_the_shipped_role(cluster, shell):
    with kube.connect(cluster.limited.kubeconfig) as client:
        assert client.can("create", kube.JOBS) and client.can("get", kube.PODS, subresource="log")
        assert not client.can("list", kube.NODES)
        assert client.exec(shell, ["true"]).code == 0
        with pytest.raises(kube.Forbidden, match='cannot list resource "nodes"') as caught:
            client.list(kube.NODES)
        assert caught.value.lacks_rights


def test_retry_after_is_obeyed_even_by_a_create(client, proxy):
    proxy.inject(status=429, headers={"Retry-After": "1"})
    began = time.monotonic()
    client.create(configmap("throttled"))
    assert time.monotonic() - began >= 1
    assert proxy.count("POST") == 2


def test_reads_outlast_server_errors_and_broken_answers(client, proxy):
    version = client.version()
    for fault in ({"status": 500}, {"status": 503}, {"cut": 300}):
        proxy.inject(**fault)
    assert client.version() == version
    proxy.inject(status=500, times=100, body="<html>oops</html>")
    with pytest.raises(kube.ApiError, match=r"answered HTTP 500$"):
        client.version()


def test_a_create_whose_answer_is_lost_is_not_repeated(client, proxy):
    client.version()
    proxy.inject("POST", cut=10)
    with pytest.raises(kube.Unreachable):
        client.create(configmap("maybe"))
    assert proxy.count("POST") == 1


def test_a_login_page_is_not_taken_for_a_cluster(client, proxy):
    proxy.inject(status=200, body="<html>Sign in</html>")
    with pytest.raises(ClusterError, match="does not answer like a Kubernetes API server"):
        client.list(kube.PODS)


def seen(watching, count):
    changes = []
    until(lambda: changes.extend(watching.changes(1)) or len(changes) >= count, "changes", every=0)
    return sorted((change.type, change.object["metadata"]["name"]) for change in changes)


EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}
INTERRUPTIONS = {
    "410 in the stream": ({"status": 200, "body": json.dumps(EXPIRED) + "\n"}, 2),
    "410 at once": ({"status": 410}, 2),
    "a login page": ({"status": 200, "body": "<html>\nSign in\n"}, 1),
    "503": ({"status": 503}, 1),
}


@pytest.mark.parametrize(("fault", "lists"), INTERRUPTIONS.values(), ids=INTERRUPTIONS)
def test_a_watch_misses_nothing_across_an_outage(client, direct, proxy, fault, lists):
    for name in ("kept", "changed", "replaced"):
        direct.create(configmap(name, "watched"))
    with client.watch(kube.CONFIGMAPS, labels="group=watched") as watching:
        assert seen(watching, 3) == [("ADDED", "changed"), ("ADDED", "kept"), ("ADDED", "replaced")]
        with proxy.outage():
            proxy.inject("watch=true", **fault)
            direct.patch(kube.CONFIGMAPS, "changed", {"data": {"a": "1"}})
            direct.delete(kube.CONFIGMAPS, "replaced")
            direct.create(configmap("replaced", "watched"))
        assert seen(watching, 3) == [("ADDED", "replaced"), ("DELETED", "replaced"), ("MODIFIED", "changed")]
        direct.delete_collection(kube.CONFIGMAPS, labels="group=watched")
        assert {kind for kind, _ in seen(watching, 3)} == {"DELETED"}
        assert watching.snapshot() == []
    assert proxy.count("limit=") == lists


def test_a_watch_says_when_contact_is_lost_and_gives_up_in_the_end(client, proxy):
    notices = []
    client.session.on_notice = notices.append
    with client.watch(kube.CONFIGMAPS, labels="group=absent") as watching, proxy.outage():
        until(lambda: notices, "a notice")
        client.session.patience = 0
        with pytest.raises(kube.Unreachable, match="connection refused"):
            watching.changes(60)
    assert len(notices) == 1 and "lost contact" in notices[0]


def test_exec_carries_bytes_both_ways_and_the_exit_code(client, shell):
    data = random.Random(1).randbytes(1 << 20)
    result = client.exec(shell, ["sh", "-c", 'cat; printf %s "$0" >&2; exit 7', "a b&ü\n"], stdin=data)
    assert result == kube.ExecResult(7, data, "a b&ü\n".encode())


def test_exec_never_passes_a_failure_for_success(client, proxy, shell):
    with pytest.raises(ClusterError, match=r"no-such-program.*not found"):
        client.exec(shell, ["no-such-program"])
    with pytest.raises(kube.NotFound):
        client.exec("absent", ["true"])
    with pytest.raises(kube.Unreachable, match=r"did not end within 0\.5 s"):
        client.exec(shell, ["sleep", "60"], timeout=0.5)
    with pytest.raises(kube.Unreachable, match="lost before the command ended"):
        command = ["sh", "-c", "echo begun; sleep 60"]
        client.exec_stream(shell, command, stdout=lambda _: proxy.drop(), stderr=print)


def test_exec_in_a_terminal(client, shell):
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (33, 111))
    before, screen, sized = termios.tcgetattr(terminal), bytearray(), threading.Event()

    def show(data):
        screen.extend(data)
        if b"33 111" in screen and not sized.is_set():
            sized.set()
            os.write(keyboard, b"\x03")

    command = ["sh", "-c", "trap 'exit 5' INT; while :; do stty size; sleep 0.2; done"]
    code = client.exec_stream(shell, command, stdin=terminal, tty=True, stdout=show, stderr=show, timeout=60)
    assert code == 5
    assert termios.tcgetattr(terminal) == before
    os.close(keyboard)
    os.close(terminal)


def test_a_log_as_it_stands(client, shell):
    assert b"".join(client.log(shell)) == b"one\ntwo\n"
    assert b"".join(client.log(shell, tail=1)) == b"two\n"
