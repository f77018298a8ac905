"""Models from models.json and build_manifest.json, and the contract with their scripts."""

import json

import pytest

import rankup
from rankup import InputError
from rankup.inputs import madengine

CONFIG = {"k8s": {"gpu_count": 2, "memory": "1Gi"}, "distributed": {"launcher": "torchrun", "nnodes": 2}}
MODELS = [
    {"name": "pyt_gpt", "scripts": "scripts/gpt/run.sh", "tags": ["llm", "small"], "args": "--lr '1 e'"},
    {"name": "pyt_bert", "scripts": "scripts/bert/train.py", "tags": "llm,masked", "n_gpus": "-1"},
]
MANIFEST = {
    "built_images": {"ci-bert": {"docker_image": "ci-bert", "registry_image": "example.com/bert:7"}},
    "built_models": {"ci-bert": MODELS[1]},
    "context": {"gpu_vendor": "NVIDIA", "docker_env_vars": {}},
    "deployment_config": {"target": "k8s", "k8s": {"gpu_count": 4}, "distributed": {"nnodes": 5}},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for model in MODELS:
        (tmp_path / model["scripts"]).parent.mkdir(parents=True)
        (tmp_path / model["scripts"]).touch()
    write(tmp_path / "config.json", CONFIG)
    write(tmp_path / "models.json", MODELS)
    monkeypatch.chdir(tmp_path / "scripts")
    return tmp_path


def write(path, data):
    path.write_text(json.dumps(data, indent=1))


@pytest.mark.parametrize("choice", [{"model": "pyt_bert"}, {"model": "masked"}, {"name": "pyt-bert"}])
def test_a_model_is_chosen_by_name_or_tag(project, choice):
    fields = madengine.read(project / "config.json", **choice).fields
    assert (fields["name"], fields["command"], fields["procs"]) == ("pyt-bert", ["train.py"], 2)
    assert fields["code"] == str(project / "scripts" / "bert")


@pytest.mark.parametrize(
    ("model", "message"),
    [(None, "--model: pyt_gpt, pyt_bert"), ("llm", "2 models could"), ("pyt_gtp", "mean --model pyt_gpt")],
)
def test_no_model_is_guessed(project, model, message):
    with pytest.raises(InputError, match=message):
        madengine.read(project / "config.json", model=model)


def test_a_manifest_alone_gives_image_script_and_sizes(project):
    write(project / "build_manifest.json", MANIFEST)
    job = rankup.load(project / "build_manifest.json")
    assert (job.image, job.nodes, job.gpus) == ("example.com/bert:7", 5, 4)
    assert job.machine.gpu_resource == "nvidia.com/gpu"
    assert not [note for note in job.notes if "not a known" in note.message]


def test_a_config_replaces_the_manifests_blocks(project):
    write(project / "build_manifest.json", MANIFEST)
    job = rankup.load(project / "config.json")
    assert (job.name, job.image, job.nodes, job.gpus) == ("pyt-bert", "example.com/bert:7", 2, 2)
    assert madengine.read(project / "config.json", model="small").fields["name"] == "pyt-gpt"


def test_a_missing_script_is_named_at_its_line(project):
    (project / "scripts/gpt/run.sh").unlink()
    with pytest.raises(InputError, match=r"models\.json:4:3: error: the script scripts/gpt/run\.sh"):
        madengine.read(project / "config.json", model="pyt_gpt")


def test_credentials_are_not_shipped_with_a_script(project):
    (project / "scripts/gpt/credential.json").write_text("{}")
    with pytest.raises(InputError, match="would be shipped"):
        madengine.read(project / "config.json", model="pyt_gpt")


def run_locally(project, script, model=None, config=None):
    (project / "scripts/gpt/run.sh").write_text(script)
    write(project / "models.json", [MODELS[0] | (model or {})])
    write(project / "config.json", CONFIG | (config or {}))
    run = rankup.run(rankup.load(project / "config.json"), local=True)
    run.wait(120)
    return run, [(line.node, line.text) for line in run.logs() if not line.event]


def test_a_shell_script_runs_once_per_node_between_its_hooks(project):
    (project / "scripts/gpt/hook.sh").write_text('echo "hook $1"; exit 3')
    hooks = {f"{when}_scripts": [{"path": "scripts/gpt/hook.sh", "args": when}] for when in ("pre", "post")}
    script = """echo "$MAD_MODEL_NAME $MAD_RUNTIME_NGPUS $MAD_GPU_VENDOR $POD_INDEX [$2] $(ls run.sh)"
        echo $MAD_MULTI_NODE_RUNNER; echo "performance: 1${NODE_RANK}0 tokens_per_second"
    """
    run, lines = run_locally(project, script, config=hooks)
    assert run.status().state == "succeeded"
    own = [text for node, text in lines if node == 1]
    assert own.index("hook pre") < own.index("pyt_gpt 2 AMD 1 [1 e] run.sh") < own.index("hook post")
    assert any(text.startswith("torchrun --nnodes=2 --nproc_per_node=2 --node_rank=1 ") for text in own)
    (row,) = rankup.collect(run).perf_rows
    expected = {"model": "pyt_gpt", "performance": 210, "status": "SUCCESS", "tags": "llm,small"}
    assert row.items() >= (expected | {"launcher": "torchrun", "args": "--lr '1 e'"}).items()


def test_a_models_own_table_comes_back_without_a_claim(project):
    script = 'printf "model,performance,metric\\r\\nbig,1$NODE_RANK,tokens/sec" > "$MAD_OUTPUT_CSV"'
    model = {"multiple_results": "perf gpt.csv", "args": "--hf-token hunter2"}
    run, lines = run_locally(project, script, model, {"distributed": {"nnodes": 1}})
    (row,) = rankup.collect(run).perf_rows
    assert (row["model"], row["performance"], row["status"]) == ("pyt_gpt_big", 10, "SUCCESS")
    assert "hunter2" not in str(lines)


def test_a_failing_script_keeps_its_exit_code_past_the_post_scripts(project):
    (project / "scripts/gpt/hook.sh").write_text("echo tidied")
    run, lines = run_locally(
        project, "exit 7", config={"k8s": {"backoff_limit": 0}, "post_scripts": ["scripts/gpt/hook.sh"]}
    )
    assert (run.status().state, run.status().exit_code) == ("failed", 7)
    assert "tidied" in [text for _, text in lines]
