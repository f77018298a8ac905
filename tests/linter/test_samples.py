"""Published manifests: known faults are found, known look-alikes are not, and fixes break nothing."""

import itertools
import json
import re
import shutil

import pytest
import yaml

import rankup
from rankup.api.lint import report
from rankup.base.formats import files
from rankup.inputs.linter.check import check
from support import testbed as testbeds
from support.cluster import IMAGE, Cluster, until
from support.manifests import JOB, edited
from support.rendering import templates

CONDITIONS = "-ojsonpath={.status.conditions}"

# For each rule, the text of every line that it must name.
REFERENCES = {
    "megatron-ddp-efa.mpijob-v1alpha2.yaml": {
        "retired-api-version": "v1alpha2",
        "misplaced-field": "imagePullPolicy",
        "unexpanded-variable": r"\$[A-Z]",
        "unresolvable-master": "worker-0",
        "missing-shm": "nvidia.com/gpu",
    },
    "bert-horovod-efa.mpijob-v2beta1.yaml": {
        "misspelt-variable": "RDMAV_FORM_SAFE",
        "harmful-setting": "FI_EFA_USE_DEVICE_RDMA=0",
        "pinned-tuning": "NCCL_PROTO|NCCL_ALGO",
        "unforwarded-variable": "name: XLA_FLAGS",
        "fixed-sleep": "sleep 5",
    },
    "amd-torchrun.madengine.json": {"unread-variable": "NCCL_TIMEOUT", "rdma-disabled": "NCCL_IB_DISABLE"},
    "amd-torchrun.madengine-pasted.txt": {"unread-variable": "NCCL_TIMEOUT", "rdma-disabled": "NCCL_IB_DISABLE"},
}

KINDS = {
    "A1": "misplaced-field removed-field", "A2": "duplicate-key", "A3": "invalid-name invalid-resources",
    "A4": "invalid-restart-policy", "A5": "retired-api-version", "A6": "unfilled-placeholder",
    "B1": "unexpanded-variable", "B2": "misspelt-variable unread-variable", "B3": "unforwarded-variable",
    "B4": "invalid-variable-value", "B5": "harmful-setting pinned-tuning outdated-variable",
    "B6": "repeated-variable role-drift", "B7": "costly-debugging", "B8": "wrong-type", "B9": "blanked-by-envsubst",
    "C1": "too-many-ranks", "C2": "too-few-gpus idle-gpus", "C3": "node-count-mismatch", "C4": "no-rendezvous",
    "D1": "unresolvable-master", "D2": "ambiguous-master", "D3": "invalid-rank", "D4": "host-network-dns",
    "D5": "ignored-node-rank", "D6": "fixed-sleep launcher-does-not-wait unbounded-wait",
    "D7": "fixed-namespace overridden-by-operator", "D8": "host-port-clash", "E1": "missing-shm",
    "E2": "too-little-memory", "E3": "efa-without-hugepages", "E4": "missing-fabric-device",
    "E6": "unrequested-device", "E7": "rdma-disabled", "E8": "hca-prefix-match", "F1": "gpus-held",
    "F2": "endless-restarts", "F3": "lone-retry", "F4": "masked-failure", "F5": "never-completes",
    "F6": "broken-gang", "F7": "wrong-selector deprecated-node-label", "F8": "overridden-by-operator",
    "F9": "ephemeral-checkpoints", "F10": "install-at-start",
}  # fmt: skip  # E5, a wrong NIC count, occurs in no sample

# The rules that would be wrong on each row of look-alikes, in the order of the table.
COUNTS, NAMES = "too-many-ranks too-few-gpus idle-gpus node-count-mismatch", "misspelt-variable"
VALUES, FIELDS = "invalid-variable-value harmful-setting", "unknown-field misplaced-field wrong-type"
DEVICES = "missing-fabric-device partial-fabric unrequested-device"
TRAPS = [
    COUNTS, COUNTS, COUNTS, "hca-prefix-match invalid-variable-value", "hca-prefix-match invalid-variable-value",
    VALUES, "invalid-variable-value", f"{NAMES} unread-variable", NAMES, "unexpanded-variable blanked-by-envsubst",
    "unexpanded-variable wrong-type too-few-gpus unfilled-placeholder", "unexpanded-variable blanked-by-envsubst",
    "unresolvable-master", "unresolvable-master ambiguous-master", f"no-rendezvous {COUNTS}",
    "refused-by-operator no-rendezvous", "node-count-mismatch", "invalid-restart-policy invalid-rank",
    "undeclared-volume", "missing-fabric-device too-few-gpus invalid-image never-completes", FIELDS,
    "host-network-dns", f"{DEVICES} {COUNTS}", DEVICES, DEVICES, "invalid-resources invalid-field-value",
    "missing-shm", f"{DEVICES} {VALUES} rdma-disabled", "endless-sidecar never-completes", DEVICES,
    f"{FIELDS} invalid-name invalid-yaml", f"{FIELDS} refused-by-operator", f"{FIELDS} invalid-image missing-shm",
]  # fmt: skip


@pytest.fixture(scope="module")
def found(shared):
    """The rules that each sample draws, and those that it draws without `--severity info`."""
    outcome = report([shared / "corpus"], severity="info")
    assert (outcome.problems, len(outcome.checked)) == ([], 145)
    return [(each.file.rpartition("/")[2].removesuffix(".yaml"), each) for each in outcome.findings]


@pytest.fixture(scope="module")
def labels(shared):
    return (shared / "facts" / "manifest-defects.md").read_text().split("## Looks wrong, but is fine")


@pytest.mark.parametrize("name", REFERENCES)
def test_references(shared, name):
    path = shared / "reference" / name
    findings, lines = rankup.lint(path), files.read(path).text.split("\n")
    for rule, pattern in REFERENCES[name].items():
        expected = [number for number, line in enumerate(lines, 1) if re.search(pattern, line)]
        assert [each.line for each in findings if each.rule == rule] == expected != [], rule


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_fault_is_found_in_a_sample_that_has_it(found, labels, kind):
    section = re.search(rf"\*\*{kind}\. .*?(?=\n\*\*[A-F]\d+\. |\Z)", labels[0], re.DOTALL)[0]
    for rule in KINDS[kind].split():
        drawn = {name for name, each in found if each.rule == rule}
        assert drawn, rule
        assert any(f"`{name}`" in section for name in drawn) or kind == "A5", rule


def test_no_look_alike_is_reported(found, labels):
    rows = [line for line in labels[1].splitlines() if line.startswith("| ")][1:]
    assert len(rows) == len(TRAPS) == 33
    wrong = [
        (name, each.line, each.rule)
        for row, rules in zip(rows, TRAPS, strict=True)
        for name, each in found
        if f"`{name}`" in row and each.rule in rules.split() and each.severity != "info"
    ]
    assert wrong == []


@pytest.mark.parametrize("unsafe", [False, True])
def test_fixes_touch_only_named_lines_and_settle(shared, tmp_path, unsafe):
    folder = shutil.copytree(shared / "corpus", tmp_path / "corpus", copy_function=shutil.copyfile)
    outcome = report([folder], fix=True, unsafe_fixes=unsafe, severity="info")
    assert len(outcome.fixed) > 20
    assert report([folder], diff=True, unsafe_fixes=unsafe, severity="info").diffs == []
    for name in {each.file for each in outcome.fixed}:
        original = shared / "corpus" / name.removeprefix(f"{folder}/")
        named = {line for each in check(files.read(original).text) for line in each.fix_lines}
        with open(name, "rb") as kept:
            lines = enumerate(original.read_bytes().splitlines(True), 1)
            assert all(line in kept for number, line in lines if number not in named), name


def refusals(cluster, text, custom):
    """What a strict API server says against a file's workloads, and against each of their templates as a Pod."""
    text = re.sub(r"\$\{(\w+)\}|\$([A-Z_]*(?:NUM|PER)\w*)", lambda name: filled(name[1] or name[2]), text)
    objects = []
    for document in filter(None, yaml.safe_load_all(text)):
        if pods := templates(document):
            document["metadata"].pop("namespace", None)
            objects += [document] * (document["apiVersion"] in ("batch/v1", "apps/v1", *custom))
            objects += [
                {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": each["spec"]} for each in pods
            ]
    listed = "\n".join(map(json.dumps, objects))  # for a List, kubectl would validate by itself
    ended = cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", input=listed, check=False)
    return len(objects) - ended.stdout.count("created"), ended.stderr


def filled(name):
    return "2" if re.search("NUM|PER|COUNT|CPU|MEMORY|PAGES|WORKERS|NODES", name) else "a"


def test_the_api_server_accepts_a_repaired_job(cluster, tmp_path):
    path = tmp_path / "a.yaml"
    changes = ("Never", "never\nimagePullPolicy: Always", "INFO", "1", "completions: 2", 'completions: "2"')
    path.write_text(edited(JOB, *changes, "example.com/train:1", IMAGE, "mountPath: /dev/shm", "mountPath: /a"))
    assert refusals(cluster, path.read_text(), ())[0] == 2
    rankup.lint(path, fix=True, unsafe_fixes=True)
    assert refusals(cluster, path.read_text(), ()) == (0, "")


@pytest.mark.slow
def test_no_sample_is_newly_refused_after_fixes(shared, can_run_testbed, tmp_path):
    """On a cluster of its own, since the two MPIJob CRDs have one name."""
    before = {path.name: files.read(path).text for path in shared.glob("[cr]*/**/*.yaml") if "crds" not in path.parts}
    changed = []
    for unsafe, (name, text) in itertools.product((False, True), before.items()):
        (tmp_path / name).write_text(text)
        if report([tmp_path / name], fix=True, unsafe_fixes=unsafe, severity="info").fixed:
            changed.append((unsafe, name, text, (tmp_path / name).read_text()))
    custom = ("kubeflow.org/v1", "kubeflow.org/v2beta1", "jobset.x-k8s.io/v1alpha2")
    custom += ("trainer.kubeflow.org/v1alpha1", "batch.volcano.sh/v1alpha1")
    outcomes = []
    with testbeds.started(1) as testbed, Cluster(testbed, tmp_path) as cluster:

        def install(pattern):
            for path in (shared / "crds").glob(pattern):
                cluster.kubectl("delete", "-f", path, "--ignore-not-found")
                cluster.kubectl("create", "-f", path)
                until(lambda path=path: "Established" in cluster.kubectl("get", "-f", path, CONDITIONS).stdout)
            cluster.kubectl("api-resources")  # refreshes kubectl's cache

        for pattern in ("jobset*", "pytorchjob*", "*train*", "volcano-job*"):
            install(pattern)
        for version in ("v1", "v2beta1"):
            install(f"mpijob-{version}.yaml")
            for unsafe, name, *texts in changed:
                if name.startswith("mpijob-v1--") == (version == "v1"):
                    outcomes.append((unsafe, name, *(refusals(cluster, text, custom) for text in texts)))
    for unsafe in (False, True):
        rows = [(bool(old[0]), bool(new[0])) for mode, _, old, new in outcomes if mode == unsafe]
        print(f"unsafe={unsafe}: {len(rows)} changed, refused before and after:", *map(sum, zip(*rows, strict=True)))
    print(*sorted({f"{name}: {new[1][:200]}" for _, name, _, new in outcomes if new[0]}), sep="\n")
    assert len(outcomes) > 50
    assert [(name, new) for _, name, old, new in outcomes if new[0] > old[0]] == []
