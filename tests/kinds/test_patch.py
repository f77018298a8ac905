import json

import pytest

from rankup.base.errors import SpecError
from rankup.kinds import patch
from support import rendering
from support.testbed import run

MAIN = {
    "name": "main",
    "image": "a",
    "command": ["sh", "x"],
    "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
    "resources": {"limits": {"cpu": "1", "memory": "1Gi"}},
    "volumeMounts": [{"name": "v", "mountPath": "/v"}],
}
BASE = {
    "metadata": {"name": "p", "labels": {"a": "1"}},
    "spec": {"containers": [MAIN], "tolerations": [{"key": "a"}], "volumes": [{"name": "v", "emptyDir": {}}]},
}


def main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


AS_KUBECTL = {
    "a field is added": {"spec": {"hostIPC": True}},
    "null deletes": {"metadata": {"labels": {"a": None, "b": "2"}}},
    "variables merge by name": main(env=[{"name": "B", "value": "3"}, {"name": "C", "value": "4"}]),
    "an item is deleted": main(env=[{"name": "A", "$patch": "delete"}]),
    "a list is replaced": main(env=[{"$patch": "replace"}, {"name": "C", "value": "4"}]),
    "a mapping is replaced": main(resources={"$patch": "replace", "requests": {"cpu": "2"}}),
    "mounts merge by path": main(volumeMounts=[{"mountPath": "/v", "readOnly": True}]),
    "a command is replaced whole": main(command=["true"]),
    "tolerations are replaced whole": {"spec": {"tolerations": [{"key": "b"}]}},
    "a volume is amended": {"spec": {"volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}]}},
    "a container is added": {"spec": {"containers": [{"name": "side", "image": "b"}]}},
}


def by_name(value):
    if isinstance(value, list):
        return sorted(map(by_name, value), key=lambda item: item.get("name", "") if isinstance(item, dict) else "")
    return {key: by_name(item) for key, item in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("change", AS_KUBECTL.values(), ids=AS_KUBECTL)
def test_it_merges_as_kubectl_does(testbed, change):
    pod = {"apiVersion": "v1", "kind": "Pod"} | BASE
    command = ["kubectl", "patch", "--local", "-f-", "-ojson", "-p", json.dumps(change)]
    theirs = json.loads(run(command, env=testbed.env, input=json.dumps(pod)).stdout)
    assert by_name(patch.merge(pod, change)) == by_name(theirs)


def test_another_source_replaces_the_old_one():
    volume, variable = {"name": "v", "hostPath": {"path": "/h"}}, {"name": "A", "valueFrom": {"fieldRef": {}}}
    spec = patch.merge(BASE, {"spec": {"volumes": [volume], **main(env=[variable])["spec"]}})["spec"]
    assert (spec["volumes"], spec["containers"][0]["env"][0]) == ([volume], variable)


MISTAKES = {
    "no name": ({"containers": [{"image": "a"}]}, "has no name"),
    "a mapping for a list": ({"initContainers": {"name": "a"}}, "must be a list"),
    "a mapping of variables": (main(env={"A": "1"})["spec"], "must be a list"),
    "the wrong container": ({"containers": [{"name": "train", "tty": True}]}, "named `main`"),
    "main removed": (main(**{"$patch": "delete"})["spec"], "removes the container"),
    "all removed": ({"$patch": "delete"}, "removes the container"),
    "restarting alone": ({"restartPolicy": "OnFailure"}, "retries"),
    "an unknown directive": ({"$patch": "add"}, "replace or delete"),
    "a bad affinity": ({"affinity": {"nodeAffinity": "gpu"}}, "wrong shape"),
}


@pytest.mark.parametrize(("spec", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_bad_patch_is_refused_at_its_field(spec, words):
    with pytest.raises(SpecError, match=words) as caught:
        rendering.render(pod={"spec": spec}, exclude_nodes=["a"])
    assert caught.value.problems[0].path[:2] == ("pod", "spec")


@pytest.mark.parametrize("kind", ["job", "pods", "mpijob", "pytorchjob", "trainjob"])
@pytest.mark.parametrize("odd", [None, "x", 1, [], ["x"], {}, {"a": None}])
def test_no_shape_of_patch_ends_in_a_traceback(kind, odd):
    patches = [{"metadata": {key: odd}} for key in ("labels", "annotations")]
    patches += [{"spec": {key: odd}} for key in ("affinity", "containers", "initContainers", "volumes")]
    patches += [main(**{key: odd}) for key in ("env", "ports", "resources", "command", "image")]
    for change in patches:
        try:
            objects = rendering.render(kind=kind, launcher="mpirun", pod=change, topology="a", queue="q")
        except SpecError as error:
            assert error.hint
        else:
            assert rendering.templates(objects)[-1]["metadata"]["labels"]["rankup.dev/run"] == "sum"
