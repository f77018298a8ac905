import base64
import os
import re
import sys

import pytest

from rankup import kinds
from rankup.base.errors import SpecError
from rankup.base.formats import yamlio
from rankup.plan import build
from rankup.runs.cluster import Workload
from support import rendering
from support.rendering import pod, render, templates, variables
from support.testbed import run

RICH = {
    "machine": "a3-highgpu-8g",
    "launcher": "mpirun",
    "retries": 1,
    "env": {"LR": "1e-4"},
    "mounts": {"/data": "pvc:data"},
    "labels": {"team": "a"},
    "exclude_nodes": ["bad"],
    "queue": {"volcano": "q"},
    "pod": {"spec": {"hostIPC": True, "containers": [{"name": "main", "env": [{"name": "P", "value": "1"}]}]}},
}


def text(explain=False, **fields):
    plan = build(rendering.job(**fields))
    return kinds.to_yaml(plan, kinds.manifests(plan), explain)


def test_a_plain_job_on_p5_fits_in_120_lines():
    assert text(name="n" * 38, machine="p5.48xlarge").count("\n") <= 120


@pytest.mark.parametrize("kind", sorted(kinds.KINDS.keys() - {"pods"}))
def test_512_nodes_take_no_more_lines_than_2(kind):
    assert len({text(kind=kind, nodes=nodes, **RICH).count("\n") for nodes in (2, 512)}) == 1


def test_every_process_writes_the_same_bytes(tmp_path):
    script = f"""
from rankup import kinds, plan
from rankup.kinds import helm
from rankup.spec.model import Job
job = Job(image="a", command="b", nodes=2, **{RICH!r})
for kind in kinds.KINDS:
    made = plan.build(job.replace(kind=kind))
    print(kinds.to_yaml(made, kinds.manifests(made, b"code"), True))
print(helm.chart(job, b"code"))
"""
    runs = [run([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0].stdout == runs[1].stdout


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_everything_is_labelled_and_the_workload_is_last(kind):
    objects = render(b"code", kind=kind, **RICH | {"labels": {"team": "a", "rankup.dev/run": "other"}})
    for each in objects + templates(objects):
        assert each["metadata"]["labels"]["rankup.dev/run"] == "sum"
        assert each["metadata"]["labels"]["rankup.dev/format"] == "1"
    assert all(each["metadata"]["labels"]["team"] == "a" for each in [objects[-1], *templates(objects)])
    row = kinds.find(kind)
    assert (objects[-1]["apiVersion"], objects[-1]["kind"]) == (row.resource.api_version, row.resource.kind)
    assert {each["spec"]["containers"][0]["name"] for each in templates(objects)} == {row.container}


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_explain_adds_only_comments_and_covers_every_variable(kind):
    explained = text(True, kind=kind, **RICH)
    assert yamlio.load_all(explained) == yamlio.load_all(text(kind=kind, **RICH))
    comments = {line.strip(): above.strip() for above, line in re.findall(r"(?=\n(.*)\n(.*))", explained)}
    for line, above in comments.items():
        if re.match(r"- \{name: (?!LD_LIBRARY_PATH)[A-Z_]+,", line):
            assert re.match(r"# (job|\w+[^:]*: \w)", above), line
    assert comments['- {name: LR, value: "1e-4"}'] == "# job `env`"
    assert comments['- {name: P, value: "1"}'] == comments["hostIPC: true"] == "# job `pod`"
    assert comments["- {name: NCCL_NET, value: GPUDirectTCPX_v7}"].startswith("# fabric tcpx: NCCL fails")
    assert comments["nvidia.com/gpu: 8"].startswith("# machine a3-highgpu-8g")
    assert comments["matchFields:"] == "# job `exclude_nodes`"


def test_secrets_are_described_and_never_rendered():
    rendered = text(launcher="mpirun", namespace="team", env={"HF_TOKEN": "hf_0123456789abcdef"})
    assert "hf_0123456789abcdef" not in rendered
    assert "# kubectl -n team create secret generic sum-ssh" in rendered
    assert 'sum-env --from-literal=HF_TOKEN="$HF_TOKEN"' in rendered
    assert "ssh-keygen" not in text(launcher="mpirun", kind="mpijob")


def test_large_code_is_cut_into_config_maps_of_one_volume():
    archive = bytes(range(256)) * 9000
    objects = render(archive)
    parts = {each["metadata"]["name"]: each["binaryData"] for each in objects if "binaryData" in each}
    (volume,) = (each for each in templates(objects)[0]["spec"]["volumes"] if each["name"] == "rankup-code")
    files = {}
    for source in volume["projected"]["sources"]:
        files |= parts[source["configMap"]["name"]]
    assert b"".join(base64.b64decode(files[name]) for name in sorted(files)) == archive


def test_a_job_lets_its_controller_delete_logs_only_when_the_agent_asks():
    spec = render(retries=3, timeout="1h")[-1]["spec"]
    assert not {"backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"} & spec.keys()
    assert spec["backoffLimitPerIndex"] == 3
    assert [rule["action"] for rule in spec["podFailurePolicy"]["rules"]] == [
        "FailJob",
        "Ignore",
        "Ignore",
        "FailIndex",
    ]
    assert spec["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"] == [111]


@pytest.mark.parametrize("kind", ["jobset", "trainjob"])
def test_jobset_restarts_the_gang_only_where_no_agent_does(kind):
    assert "maxRestarts" not in text(kind=kind, retries=2)
    objects = render(kind=kind, retries=2, supervise=False)
    spec = objects[-1]["spec"] if kind == "jobset" else objects[-2]["spec"]["template"]["spec"]
    assert spec["failurePolicy"]["maxRestarts"] == 2
    assert spec["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] == 0
    assert "RANKUP_FIRST_ATTEMPT" in variables(templates(objects)[0])


def test_a_launcher_pod_takes_no_devices_and_no_sidecars():
    extra = {"containers": [{"name": "main", "resources": {"limits": {"a.io/b": 1}}}, {"name": "s", "image": "s"}]}
    launcher, worker = (e["spec"] for e in templates(render(kind="mpijob", **RICH | {"pod": {"spec": extra}})))
    assert [each["resources"] for each in launcher["containers"]] == [{"requests": {"cpu": "500m", "memory": "512Mi"}}]
    assert not {"initContainers", "hostNetwork"} & launcher.keys()
    assert list(launcher["affinity"]) == ["nodeAffinity"]
    assert worker["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 8, "a.io/b": 1}


@pytest.mark.parametrize("kind", sorted(kinds.KINDS.keys() - {"mpijob-v1", "pods"}))
def test_kueue_gets_the_top_level_object_and_the_pods_topology(kind):
    objects = render(kind=kind, launcher="mpirun", queue="team", topology="rack")
    assert objects[-1]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert not kinds.find(kind).suspended(Workload(objects[-1]))
    metadata = templates(objects)[-1]["metadata"]
    assert "kueue.x-k8s.io/queue-name" not in metadata["labels"]
    assert metadata["annotations"]["kueue.x-k8s.io/podset-required-topology"] == "rack"


def test_kueue_admits_plain_pods_as_one_group():
    for index, each in enumerate(templates(render(kind="pods", queue="team", nodes=3))):
        assert each["metadata"]["labels"].items() >= {
            ("kueue.x-k8s.io/queue-name", "team"),
            ("kueue.x-k8s.io/pod-group-name", "sum"),
            ("kueue.x-k8s.io/pod-group-pod-index", str(index)),
        }
        assert each["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "3"


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_volcano_gangs_every_pod(kind):
    objects = render(kind=kind, launcher="mpirun", nodes=4, queue={"volcano": "team"})
    (group,) = (each for each in objects if each["kind"] == "PodGroup")
    assert group["spec"] == {"minMember": 4 + kind.startswith("mpijob"), "queue": "team"}
    for each in templates(objects):
        assert each["spec"]["schedulerName"] == "volcano"
        assert each["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == group["metadata"]["name"]


def test_a_patched_host_network_keeps_dns_and_declares_its_ports():
    template = pod(pod={"spec": {"hostNetwork": True}})
    assert template["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    ports = [each["containerPort"] for each in template["spec"]["containers"][0]["ports"]]
    assert int(variables(template)["MASTER_PORT"]) in ports


def test_the_longest_id_fits_every_derived_name():
    objects = kinds.manifests(build(rendering.job(kind="jobset", nodes=10_000), "n" * 44))
    assert (
        len(f"{objects[-1]['metadata']['name']}-{objects[-1]['spec']['replicatedJobs'][0]['name']}-0-9999-abcde") <= 63
    )


REFUSALS = {
    "a typo": ({"kind": "jobsets"}, "did you mean jobset"),
    "a retired version": ({"kind": "mpijob-v1alpha2"}, "only read"),
    "torchrun in an MPIJob": ({"kind": "mpijob"}, r"launcher: mpirun\+torchrun"),
    "a label with a space": ({"labels": {"team": "a b"}}, "annotations"),
    "a bad label name": ({"node_selector": {"a/b/c": "1"}}, "not a valid key"),
    "two nodes in one name": ({"exclude_nodes": "a,b"}, "as a list"),
    "a label with its value": ({"topology": "zone=a"}, "not a valid key"),
    "a queue in capitals": ({"queue": "Team A"}, "lower-case"),
    "no image": ({"image": None}, "needs an image"),
    "rankup's folder": ({"mounts": {"/rankup/": "scratch"}}, "elsewhere"),
}


@pytest.mark.parametrize(("fields", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_the_way_out(fields, words):
    with pytest.raises(SpecError, match=words):
        render(**fields)


def test_a_kind_says_where_it_gives_less():
    def warned(**fields):
        return [problem.path for problem in kinds.warnings(build(rendering.job(**fields)))]

    assert warned(kind="pods", retries=1) == [("retries",)]
    assert warned(kind="pytorchjob", queue="q") == [("queue",)]
    assert warned(retries=1, queue="q") == []


ENDINGS = {"job": "Complete", "jobset": "Completed", "trainjob": "Complete", "mpijob": "Succeeded"}


@pytest.mark.parametrize(("kind", "success"), ENDINGS.items())
def test_a_row_reads_and_suspends_its_workload(kind, success):
    def outcome(name, status="True"):
        return row.outcome(Workload({"status": {"conditions": [{"type": name, "status": status, "reason": "R"}]}}))

    row = kinds.find(kind)
    assert (outcome(success), outcome("Failed")) == (("succeeded", "R"), ("failed", "R"))
    assert outcome("Failed", "False") is outcome("Created") is row.outcome(Workload({})) is None
    assert row.suspended(Workload(row.suspend_patch()))
