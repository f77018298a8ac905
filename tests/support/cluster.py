"""One test's namespace on the testbed, driven by kubectl so that rankup's own client is not its own judge."""

import contextlib
import copy
import functools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

from support.testbed import ROOT, run

RANKUP = Path(sys.executable).with_name("rankup")
IMAGE = "example.com/train:1"  # any name gives the testbed's one image, unless it holds "missing"


def until(condition, what="the condition", timeout=120, every=0.3):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(every)
    return value


class Cluster:
    """`kubeconfig` and `env` lead to a fresh namespace with an administrator's rights."""

    def __init__(self, testbed, folder):
        self.testbed, self.folder = testbed, Path(folder)
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.on = testbed.on
        self.admin_token = yaml.safe_load(testbed.kubeconfig.read_text())["users"][0]["user"]["token"]
        self.kubeconfig = self.write_kubeconfig()
        self._volumes = []

    def __enter__(self):
        # Pods are refused until the default account exists, so do not wait for its controller.
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}}
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        made = self.kubectl("create", "--validate=false", "-f-", input=_stream(namespace, account), check=False)
        assert made.returncode == 0 or "AlreadyExists" in made.stderr, made.stderr
        return self

    def __exit__(self, *_):
        self.kubectl("delete", "namespace", self.namespace, "--wait=false", "--ignore-not-found")
        # The namespace's controller starts late and grants a grace period; the next test needs the GPUs.
        pods = f"/api/v1/namespaces/{self.namespace}/pods?gracePeriodSeconds=0"
        self.kubectl("delete", "--raw", pods, check=False)
        for name, folder in self._volumes:
            self.kubectl("delete", "persistentvolume", name, "--wait=false", "--ignore-not-found")
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def env(self):
        return self.testbed.env | {"KUBECONFIG": str(self.kubeconfig)}

    def write_kubeconfig(self, user=None, **cluster):
        """A kubeconfig for this namespace. `server="..."` and the like amend its cluster; None removes."""
        fields = {"server": self.testbed.server, "certificate-authority": str(self.testbed.ca[0])}
        fields |= {key.replace("_", "-"): value for key, value in cluster.items()}
        context = {"cluster": "testbed", "user": "tester", "namespace": self.namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "testbed", "cluster": {k: v for k, v in fields.items() if v is not None}}],
            "users": [{"name": "tester", "user": {"token": self.admin_token} if user is None else user}],
            "contexts": [{"name": "test", "context": context}],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(yaml.safe_dump(config))
        path.chmod(0o600)
        return path

    def using(self, kubeconfig):
        """This namespace, with every helper going through another kubeconfig."""
        view = copy.copy(self)
        view.kubeconfig = kubeconfig
        return view

    @functools.cached_property
    def limited(self):
        """This namespace, as a user who has only the Role that rankup ships."""
        return self.using(self.write_kubeconfig({"token": self.account("limited")}))

    def account(self, name, role_file=ROOT / "deploy" / "role.yaml"):
        """Make a service account that is bound to the Role in that file, and return a token of it."""
        documents = yaml.safe_load_all(role_file.read_text())
        role = next(document for document in documents if document and document["kind"] == "Role")
        role["metadata"] = {"name": name}
        binding = {
            "apiVersion": role["apiVersion"],
            "kind": "RoleBinding",
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}],
        }
        self.apply(role, binding, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
        return self.kubectl("create", "token", name).stdout.strip()

    def kubectl(self, *arguments, **options):
        """A CompletedProcess with text. Fails the test on a bad exit, unless `check=False`."""
        return run(["kubectl", *arguments], env=self.env, **options)

    def apply(self, *objects):
        """Apply dicts, or one YAML text."""
        text = objects[0] if isinstance(objects[0], str) else _stream(*objects)
        return self.kubectl("apply", "--validate=strict", "-f-", input=text)

    def get(self, kind, *arguments):
        """One named object, or a list of them: `get("job", "x")`, `get("pods", "-l", "a=b")`."""
        found = json.loads(self.kubectl("get", kind, *arguments, "-o", "json").stdout)
        return found["items"] if found["kind"] == "List" else found

    def rankup(self, *arguments, env=None, check=False, **options):
        """Run the command line to its end. Takes `cwd`, `input` and `timeout`; `env` is added to ours."""
        return run([RANKUP, *arguments], env=self.env | (env or {}), check=check, **options)

    @contextlib.contextmanager
    def start_rankup(self, *arguments, env=None, **options):
        """The command line as a Popen with text pipes, killed at the end if it still runs."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [RANKUP, *map(str, arguments)]
        with subprocess.Popen(command, env=self.env | (env or {}), text=True, **pipes | options) as process:
            try:
                yield process
            finally:
                process.kill()

    def claim(self, name="data"):
        """Make a bound claim that every node can mount, and return its folder on this machine."""
        volume, volumes = f"{self.namespace}-{name}", self.testbed.state / "volumes"
        folder = volumes / volume
        folder.mkdir()
        folder.chmod(0o777)
        os.chown(folder, volumes.stat().st_uid, volumes.stat().st_gid)
        self._volumes.append((volume, folder))
        size, common = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        offer = common | {"capacity": size, "hostPath": {"path": str(folder)}}
        offer["claimRef"] = {"namespace": self.namespace, "name": name}
        request = common | {"resources": {"requests": size}, "volumeName": volume}
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": offer},
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": name},
                "spec": request,
            },
        )

        def is_bound():
            # A change makes the controller look again now, not at its next round in 15 s.
            poke = ["annotate", "--overwrite", "pvc", name, f"poked={time.time()}"]
            return self.kubectl(*poke, "-o", "jsonpath={.status.phase}").stdout == "Bound"

        until(is_bound, f"claim {name} to bind")
        return folder


class WholeCluster(Cluster):
    """May also change nodes. Labels, taints, cordons and devices are put back, and added nodes removed."""

    def __enter__(self):
        self._nodes = {node["metadata"]["name"]: node for node in self.get("nodes")}
        return super().__enter__()

    def __exit__(self, *_):
        try:
            super().__exit__()
        finally:
            now = {node["metadata"]["name"]: node for node in self.get("nodes")}
            if added := now.keys() - self._nodes.keys():
                self.kubectl("delete", "nodes", "--wait=false", *added)
            for name, before in self._nodes.items():
                self._restore(name, before, now[name])

    def patch_node(self, name, *, labels=None, taints=None, resources=None):
        """Play another machine. A label or a resource set to None is removed."""
        if labels or taints is not None:
            spec = {} if taints is None else {"taints": taints}
            self._patch(name, {"metadata": {"labels": labels or {}}, "spec": spec})
        if resources:
            self._patch(name, {"status": {"capacity": resources, "allocatable": resources}})

    def _patch(self, name, patch):
        subresource = ["--subresource=status"] if "status" in patch else []
        self.kubectl("patch", "node", name, *subresource, "--type=merge", "-p", json.dumps(patch))

    def _restore(self, name, before, now):
        if labels := _undo(before["metadata"]["labels"], now["metadata"]["labels"]):
            self._patch(name, {"metadata": {"labels": labels}})
        if spec := _undo(before["spec"], now["spec"]):
            self._patch(name, {"spec": spec})
        status = {key: _undo(before["status"][key], now["status"][key]) for key in ("capacity", "allocatable")}
        if any(status.values()):
            self._patch(name, {"status": status})


def _undo(before, now):
    return {key: before.get(key) for key in before | now if before.get(key) != now.get(key)}


def _stream(*objects):
    """Not a List, for which kubectl downloads the whole OpenAPI document and validates by itself."""
    return "\n".join(map(json.dumps, objects))
