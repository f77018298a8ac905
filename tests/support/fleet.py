"""Many nodes with no kubelets. The API server, scheduler and controllers are real; we play status and logs."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from rankup.backends import kube
from support.cluster import until
from support.testbed import SCRIPT

MARK = "rankup.test/fleet"
PLACEMENT = {"node_selector": {MARK: "true"}, "tolerations": [{"key": MARK, "operator": "Exists"}]}
LEASES = kube.Resource("coordination.k8s.io/v1", "Lease", "leases")


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def each(work, items):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(work, items))


class Fleet:
    """Only pods with PLACEMENT land here."""

    def __init__(self, cluster, size):
        self.cluster, self.names = cluster, [f"fleet-{n}" for n in range(size)]
        self.client = kube.connect(cluster.kubeconfig)
        self._stack, self._closing = contextlib.ExitStack(), threading.Event()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.client)
            self.folder = self.cluster.claim("fleet")
            source = Path(__file__).with_name("kubelet.py").read_text()
            command = [SCRIPT, "on", "hub", "python3", "-c", source, self.folder, *self.cluster.testbed.ca]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            kubelet = stack.enter_context(subprocess.Popen(command, env=self.cluster.env, **pipes))
            self._port = int(kubelet.stdout.readline())
            stack.callback(self.client.delete_collection, kube.NODES, labels=MARK)
            each(self._add, self.names)
            heart = threading.Thread(target=self._beat)
            heart.start()
            stack.callback(heart.join)
            stack.callback(self._closing.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def placed(self):
        """The namespace's pods, once each node has one."""

        def pods():
            bound = self.client.list(kube.PODS, fields="spec.nodeName!=")
            return len(bound) == len(self.names) and bound

        return until(pods, "a pod on every node", timeout=400, every=1 + len(self.names) / 300)

    def log_of(self, pod):
        return self.folder / f"{pod['metadata']['name']}.log"

    def write(self, pod, *lines):
        with self.log_of(pod).open("a") as log:
            log.writelines(f"{now()[:-1]}000Z {line}\n" for line in lines)

    def start(self, pod):
        self.write(pod)
        self._report(pod, "Running", {"running": {"startedAt": now()}})

    def end(self, pod, code=0, message=""):
        self.log_of(pod).with_suffix(".end").touch()
        state = {"exitCode": code, "message": message, "finishedAt": now()}
        state["reason"] = "Error" if code else "Completed"
        self._report(pod, "Failed" if code else "Succeeded", {"terminated": state})

    def _report(self, pod, phase, state):
        container = pod["spec"]["containers"][0]
        mine = {"name": container["name"], "image": container["image"], "imageID": "", "state": state}
        status = {"phase": phase, "containerStatuses": [mine | {"ready": "running" in state, "restartCount": 0}]}
        self.client.patch(kube.PODS, pod["metadata"]["name"], {"status": status}, subresource="status")

    def _add(self, name):
        room = {"cpu": "96", "memory": "1Ti", "pods": "10", "nvidia.com/gpu": "8"}
        status = {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now()}],
            "addresses": [{"type": "InternalIP", "address": "10.77.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._port}},
        }
        metadata = {"name": name, "labels": {MARK: "true", "kubernetes.io/hostname": name}}
        spec = {"taints": [{"key": MARK, "effect": "NoSchedule"}]}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}
        owner = {"apiVersion": "v1", "kind": "Node", "name": name}
        owner["uid"] = self.client.create(node).object["metadata"]["uid"]
        self.client.delete(LEASES, name, namespace="kube-node-lease")
        metadata = {"name": name, "namespace": "kube-node-lease", "ownerReferences": [owner]}
        lease = {"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": metadata}
        self.client.create(lease | {"spec": {"renewTime": now()}})

    def _beat(self):
        """A node that is silent for 50 s is tainted, and its pods are evicted."""

        def renew(name):
            self.client.patch(LEASES, name, {"spec": {"renewTime": now()}}, namespace="kube-node-lease")

        while not self._closing.wait(20):
            each(renew, self.names)
