"""Stream a run's `results:` folder out of the cluster, as tar.

A node that still runs does the reading. Once all have ended, a small pod with no GPUs mounts the same volume,
with the run's image, identity and tolerations, so that it may read whatever the run could write.
"""

import contextlib
import posixpath
import secrets
from collections.abc import Callable

from rankup.backends.kube import CONFIGMAPS, Client, Object
from rankup.backends.kubernetes import errand, objects, observe
from rankup.base.errors import ClusterError, InputError
from rankup.runs.cluster import Pod, View
from rankup.runs.cluster.labels import MANAGED_BY

_NO_FOLDER = 66
_PACK = f"""
[ -d "$1" ] || exit {_NO_FOLDER}
cd "$1" || exit 2
command -v tar >/dev/null && exec tar cf - .
exec "$(command -v python3 || echo python)" -c '
import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive: archive.add(".")'
"""


def download(client: Client, run_id: str, folder: str, sink: Callable[[bytes], object]) -> str | None:
    """Pass `folder` to `sink`. Returns tar's complaints, if any, or None if there is no such folder."""
    nodes = [pod for pod in observe.pods_of(client, run_id) if pod.in_gang]
    nodes.sort(key=lambda pod: (pod.index < 0, pod.index))
    if not nodes:
        message = f"the pods of {run_id} are gone, and with them the record of which volume holds {folder}"
        raise ClusterError(message, "copy the files from the claim or bucket itself")
    mount = _mount_holding(nodes[0], folder)
    with contextlib.ExitStack() as stack:
        if nodes[0].is_running:
            name, container = nodes[0].name, nodes[0].main_name
        else:
            name, container = stack.enter_context(_reader(client, run_id, nodes[0], mount)), errand.CONTAINER
        said = bytearray()
        command = ["sh", "-c", _PACK, "sh", folder]
        code = client.exec_stream(name, command, container=container, stdout=sink, stderr=said.extend)
    complaints = said.decode(errors="replace").strip()[-1000:]
    if code == _NO_FOLDER:
        return None
    if code and not (code == 1 and "changed as we read it" in complaints):
        message = f"could not read all of {folder} (exit code {code}): {complaints}"
        raise ClusterError(message, "the image needs tar or Python; if the run just ended, try again")
    return complaints


def _mount_holding(pod: Pod, folder: str) -> Object:
    path = posixpath.normpath(folder) + "/"
    holding = [m for m in pod.spec.main["volumeMounts"] if path.startswith(m["mountPath"].rstrip("/") + "/")]
    mount: Object | None = max(holding, key=lambda m: len(m["mountPath"]), default=None)
    if mount is None or {"emptyDir", "ephemeral"} & _volume(pod, mount).keys():
        message = f"`results: {folder}` is not on a claim or bucket, so its files end with their pods"
        raise InputError(message, "mount one there, as in `mounts: {/out: pvc:NAME}` and `results: /out`")
    return mount


def _volume(pod: Pod, mount: Object) -> Object:
    return next(volume for volume in pod.spec.volumes if volume["name"] == mount["name"])


def _reader(client: Client, run_id: str, node: Pod, mount: Object) -> contextlib.AbstractContextManager[str]:
    """It lacks the run's own label, so that nothing takes it for a node."""
    volume = _volume(node, mount)
    spec = errand.spec(node, volume, mount | {"readOnly": True})
    if host := node.host:
        # That node has the image already; for a folder of the node's own, no other will do.
        there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
        spec["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}}
            if "hostPath" in volume
            else {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": there}]}
        }
    metadata: Object = {
        "name": f"{run_id}-files-{secrets.token_hex(3)}",
        "labels": {MANAGED_BY: "rankup", "rankup.dev/files-of": run_id},
        "annotations": {key: value for key, value in node.annotations.items() if key.startswith("gke-gcsfuse/")},
    }
    if anchor := client.find(CONFIGMAPS, run_id):
        metadata["ownerReferences"] = [objects.owner(View(anchor))]
    return errand.running(client, metadata, spec, "reads the files")
