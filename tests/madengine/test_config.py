"""What each key of a config becomes."""

import copy
import json
import shlex

import pytest

import rankup
from rankup import InputError, plan
from rankup.inputs import madengine


def read(config):
    return madengine.read("c.json", text=json.dumps(config, indent=1), command=["train.py"])


def said(config):
    return "\n".join(note.message for note in read(config).notes)


PROFILES = {
    "single GPU": ({"k8s": {}}, (1, 1, "16Gi", "32Gi", "none")),
    "no GPU": ({"k8s": {"gpu_count": 0}}, (1, 0, "128Gi", "256Gi", "none")),
    "several GPUs": ({"k8s": {"gpu_count": 8}}, (1, 8, "64Gi", "128Gi", "torchrun")),
    "several nodes": ({"k8s": {}, "distributed": {"nnodes": "4"}}, (4, 1, "64Gi", "128Gi", "torchrun")),
    "top level wins": ({"n_gpus": "4", "k8s": {"gpu_count": 2}}, (1, 4, "64Gi", "128Gi", "torchrun")),
    "alias": ({"kubernetes": {"gpu_count": 2}}, (1, 2, "64Gi", "128Gi", "torchrun")),
    "request over the preset limit": ({"k8s": {"memory": "48Gi"}}, (1, 1, "48Gi", "48Gi", "none")),
    "limit under the preset request": ({"k8s": {"memory_limit": "8Gi"}}, (1, 1, "8Gi", "8Gi", "none")),
    "launcher block wins": (
        {"k8s": {}, "launcher": {"type": "DeepSpeed", "nnodes": 3}, "distributed": {"nnodes": 2}},
        (3, 1, "64Gi", "128Gi", "deepspeed"),
    ),
}


@pytest.mark.parametrize(("config", "expected"), PROFILES.values(), ids=PROFILES)
def test_profiles(config, expected):
    job = rankup.Job(**read(config).fields)
    assert (job.nodes, job.gpus, job.memory.request, job.memory.limit, job.launcher.type) == expected


def test_ranks_default_to_one_per_gpu():
    assert read({"k8s": {"gpu_count": 8}}).fields["procs"] == 8


def test_variables_are_layered_and_stay_as_typed():
    text = """{"gpu_vendor": "nvidia", "k8s": {}, "context": {"env_vars": {"A": "low", "B": "context"}},
      "env_vars": {"A": 1e-4, "C": 0.10, "D": true, "E": "a$b \\"q\\"", "NCCL_DEBUG": null, "_why": "x"}}"""
    fields = madengine.read("c.json", text=text, command=["train.py"]).fields
    env = fields["env"]
    assert [env[name] for name in "ABCDE"] == ["1e-4", "context", "0.10", "true", 'a$$b "q"']
    assert (env["OMP_NUM_THREADS"], fields["machine"]) == ("12", {"gpu_resource": "nvidia.com/gpu"})
    assert not {"NCCL_DEBUG", "_why", "HSA_NO_SCRATCH_RECLAIM"} & env.keys()


def test_keys_that_madengine_drops_act_here():
    k8s = {"host_ipc": False, "results_pvc": "out", "data_pvc": "in", "backoff_limit": 5}
    job = rankup.Job(**read({"k8s": k8s, "distributed": {"nnodes": 2, "master_port": 6002}}).fields)
    assert (job.launcher.port, job.retries, job.pod, job.results) == (6002, 5, {}, "/results")
    assert {path: mount.pvc for path, mount in job.mounts.items()} == {"/results": "out", "/data": "in"}


def test_the_preset_that_turns_rdma_off_is_warned_of():
    assert "NCCL_IB_DISABLE=1, a madengine preset" in said({"k8s": {}, "distributed": {"nnodes": 2}})
    assert "NCCL_IB_DISABLE" not in said({"k8s": {"gpu_count": 2}})


def test_that_warnings_hint_works_as_written(tmp_path):
    (tmp_path / "c.json").write_text('{"k8s": {}, "distributed": {"nnodes": 2}}')
    (hint,) = (note.hint for note in rankup.load(tmp_path / "c.json", command=["x"]).notes if note.hint)
    job = rankup.load(tmp_path / "c.json", command=["x"], sets=shlex.split(hint)[4::2])
    planned = plan.build(job)
    assert (planned.fabric, planned.warnings) == ("roce", ())
    assert "NCCL_IB_DISABLE" not in str(job.notes)


def test_presets_draw_no_warning_from_the_planner():
    job = rankup.Job(**read({"k8s": {}, "distributed": {"nnodes": 2}}).fields)
    assert plan.build(job).warnings == ()
    assert "${NCCL_TIMEOUT-600}" in job.setup


def test_a_mistyped_key_gets_a_suggestion():
    (note,) = (note for note in read({"k8s": {}, "distributed": {"nnode": 4}}).notes if note.hint)
    assert (note.line, note.severity, note.hint) == (4, "warning", "did you mean `nnodes`?")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"k8s": {}, "distributed": {"launcher": "vllm"}}, "serving launcher"),
        ({"k8s": {}, "launcher": {"type": "sglang_disagg"}}, "serving launcher"),
        ({"k8s": {}, "distributed": {"launcher": "torchrn"}}, "did you mean `torchrun`"),
        ({"slurm": {"nodes": 2}}, "for Slurm"),
        ({"k8s": {}, "gpu_vendor": "intel"}, "AMD or NVIDIA"),
        ({"k8s": {"gpu_count": 1.5}}, "whole number"),
        ({"k8s": {"gpu_count": True}}, "whole number"),
        ({"k8s": {"tolerations": {"key": "a"}}}, "a list"),
        ({"k8s": []}, "an object"),
        ({"k8s": {}, "env_vars": {"A": ["x"]}}, "one value"),
    ],
)
def test_refusals(config, reason):
    with pytest.raises(InputError, match=reason) as caught:
        read(config)
    assert caught.value.problems[0].line > 1


EVERY_KEY = {
    "gpu_vendor": "NVIDIA",
    "guest_os": "CENTOS",
    "MAD_CONTAINER_IMAGE": "example.com/x:1",
    "env_vars": {"A": "1"},
    "context": {"env_vars": {"B": "1"}, "pre_scripts": ["a.sh"], "other": 1},
    "tools": [{"name": "rocprof_sys", "cmd": "x", "env_vars": {"C": "1"}}, {"name": "rpd", "other": 1}],
    "pre_scripts": [{"path": "before.sh", "args": "1"}],
    "post_scripts": [{"path": "after.sh", "args": "2"}],
    "launcher": {"master_port": 7000, "other": 1},
    "distributed": {"enabled": False, "launcher": "megatron-lm", "nnodes": 2, "nproc_per_node": 3}
    | {"master_port": 6000, "backend": "gloo", "primus": 1, "sglang_disagg": 1},
    "k8s": {
        "kubeconfig": "/x",
        "namespace": "n",
        "gpu_count": 4,
        "gpu_resource_name": "a/b",
        "host_ipc": False,
    }
    | {"memory": "1Gi", "memory_limit": "2Gi", "cpu": 1, "cpu_limit": 2, "image_pull_policy": "Never"}
    | {"backoff_limit": 0, "node_selector": {"a": True}, "results_pvc": "r", "data_pvc": "d", "other": 1}
    | {"tolerations": [{"key": "k", "operator": "Equal", "value": "v", "effect": "NoExecute", "other": 1}]}
    | {"secrets": {"strategy": "x", "image_pull_secret_names": ["p"], "runtime_secret_name": "s"}}
    | {"allow_privileged_profiling": False, "ttl_seconds_after_finished": 5, "output_dir": "o"}
    | {"storage_class": "s", "results_storage_size": "1Gi", "recreate_shared_data_pvc": True},
    **dict.fromkeys(("debug", "monitor", "live_output", "timeout", "docker_gpus", "rocenv_mode", "other"), 1),
}


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path
        return
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(child, (*path, key))


def test_removing_any_key_changes_the_job_or_what_is_said():
    def outcome(config):
        try:
            converted = read(config)
        except InputError as error:
            return str(error)
        return converted.fields, [note.message for note in converted.notes]

    whole = outcome(EVERY_KEY)
    assert isinstance(whole, tuple)
    for path in leaves(EVERY_KEY):
        holder = less = copy.deepcopy(EVERY_KEY)
        for key in path[:-1]:
            holder = holder[key]
        del holder[path[-1]]
        if path != ("context", "pre_scripts", 0):  # the list is reported as a whole
            assert outcome(less) != whole, path


def test_a_field_error_names_the_line_of_its_key(tmp_path):
    (tmp_path / "c.json").write_text('{"k8s": {\n\n"memory": "64GB"}}')
    with pytest.raises(InputError) as caught:
        rankup.load(tmp_path / "c.json", image="i", command=["train.py"])
    assert [(problem.line, "64Gi" in problem.hint) for problem in caught.value.problems] == [(3, True)]


def test_every_published_config_renders_or_is_refused_as_a_server(shared):
    paths = sorted((shared / "corpus" / "madengine").glob("*.json"))
    assert paths
    for path in paths:
        config = json.loads(path.read_text())
        if config.get("distributed", {}).get("launcher", "").startswith(("vllm", "sglang")):
            with pytest.raises(InputError, match="serving launcher"):
                rankup.load(path, image="i", command=["train.py"])
            continue
        for command in (["train.py"], ["run.sh"]):
            job = rankup.load(path, image="i", command=command)
            assert not [note for note in job.notes if "not a known" in note.message], path
            assert f"completions: {config.get('distributed', {}).get('nnodes', 1)}\n" in rankup.render(job)
