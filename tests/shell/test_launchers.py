"""A launcher in a job's command is found behind any wrapper, and a mere mention of one is not."""

import shlex

import pytest

import rankup
from rankup import plan
from rankup.base import shell
from rankup.plan.command import masks_failure

WRAPPERS = [
    "timeout 2h",
    "timeout -s KILL -k 30 $LIMIT",
    "/usr/bin/timeout --preserve-status 1.5h",
    "numactl --interleave=all",
    "numactl -N 0 --membind 0 --",
    "nice",
    "nice -n -5",
    "nice -n5 ionice -c 2 -n0",
    "taskset -c 0-47",
    "taskset 0xff",
    "stdbuf -oL -e L",
    "chrt -f 10",
    "setsid -w nohup",
    "sudo -Eu trainer A=1",
    "gosu trainer",
    "conda run --no-capture-output -n train",
    "micromamba -n train run",
    "uv run --with deepspeed --frozen",
    "poetry run",
    "nsys profile -t cuda,nvtx -o out --force-overwrite true --stats=true",
    "rocprofv3 --hip-trace -d out --",
    "py-spy record -o out.svg --",
    "env -i -u HOME PATH=/opt/bin",
    "/usr/bin/time -v -o times",
    "flock -w 5 /tmp/lock",
    "apptainer exec --nv -B /data image.sif",
    "/opt/nvidia/nvidia_entrypoint.sh",
    "./our-wrapper.sh",
    "nice bash retry.sh 3",
    "srun -N 2 --mpi=pmix",
    "unshare -n",
    "$PROFILER",
    "exec env A=1 timeout 2h numactl -l nice -n 3 stdbuf -oL setsid",
]
STARTED = {
    "cd x && A=1 timeout 2h deepspeed t.py": "deepspeed",
    "timeout 2h bash -ec 'cd x; nice mpiexec -n 2 a'": "mpiexec",
    "su - trainer -c 'torchrun t.py'": "torchrun",
    "env -S 'torchrun t.py'": "torchrun",
    'eval "torchrun $ARGS t.py"': "torchrun",
    "nice python3 -u -W ignore -m torch.distributed.run t.py": "torch.distributed.run",
    "python -um accelerate.commands.launch t.py": "accelerate.commands.launch",
    "nice accelerate launch t.py": "accelerate launch",
    "python $(which torchrun) t.py": "torchrun",
    '"/opt/my env/bin/torchrun" t.py': "torchrun",
    "timeout 2h \\\n  torchrun t.py": "torchrun",
    'out="$(nice torchrun t.py)"': "torchrun",
    "if true; then (nice horovodrun -np 2 a) | tee log; fi": "horovodrun",
    "function go { torchrun t.py; }; go": "torchrun",
    "doppler run -- deepspeed t.py": "deepspeed",
    "hwloc-bind socket:0 mpirun -np 2 a": "mpirun",
    "nice $PYTHON -m torch.distributed.run t.py": "torch.distributed.run",
    "uv run --no-sync -m torch.distributed.run t.py": "torch.distributed.run",
    "bash -O extglob -c 'torchrun t.py'": "torchrun",
    "sg video -c 'torchrun t.py'": "torchrun",
    "bash <<EOF\nnice torchrun t.py\nEOF": "torchrun",
}
MENTIONED = [
    "python train.py --launcher deepspeed --steps 3",
    "timeout 2h python train.py --launcher deepspeed x",
    "pip install deepspeed torch && python train.py",
    "uv pip install deepspeed torch && python train.py",
    "conda install deepspeed torch; python train.py",
    "conda run -n deepspeed python train.py",
    "sudo -u deepspeed python train.py",
    "nsys profile -o torchrun python train.py",
    "./entrypoint.sh --launcher deepspeed x",
    "./train.sh --launcher torchrun --nnodes 2",
    "./train.sh deepspeed --lr 3",
    "python train.py torchrun --nnodes 2",
    "cp -r deepspeed train.py /work",
    "echo torchrun --nnodes 2 t.py",
    "command -v torchrun mpirun && python train.py",
    "mpirun --version && accelerate env && python train.py",
    "python -m pip install deepspeed torch",
    "python deepspeed/train.py x",
    "echo 'a; torchrun t.py' '$(torchrun t.py)'",
    "python train.py  # was: a; torchrun train.py",
    "cat <<EOF\ntorchrun t.py\nEOF",
    "case $MODE in a) python a.py;; deepspeed) python b.py;; esac",
]


def refusal(command, **fields):
    with pytest.raises(rankup.SpecError) as caught:
        plan.build(rankup.Job(image="x", command=command, **fields))
    return caught.value.problems[0]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_hides_no_launcher(wrapper):
    line = f"{wrapper} torchrun --nproc-per-node 8 train.py"
    assert refusal(line).code == refusal(shlex.split(line)).code == "nested-launcher"
    assert list(shell.launchers_in(f"{wrapper} python train.py --launcher torchrun x")) == []


@pytest.mark.parametrize(("command", "launcher"), STARTED.items())
def test_the_refusal_names_the_launcher(command, launcher):
    assert f"starts {launcher} itself" in refusal(command).message


@pytest.mark.parametrize("command", MENTIONED)
def test_a_mention_is_no_launch(command):
    assert list(shell.launchers_in(command)) == []


def test_one_mpi_slot_allows_a_per_node_launcher_but_no_second_mpirun():
    fields = {"launcher": "mpirun", "procs": 1}
    assert plan.build(rankup.Job(image="x", command="nice torchrun t.py", **fields)).procs == 1
    assert "starts mpirun itself" in refusal("torchrun t.py && nice mpirun a", **fields).message


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("python t.py | tee log", "drop the pipe"),
        ("(python t.py) | tee log", "drop the pipe"),
        ("python t.py; echo done", "join the steps"),
        ("for lr in 1 2; do python t.py $lr; done", "join the steps"),
        ("set -e; python t.py; echo done", None),
        ("bash -ec 'python t.py; echo done'", None),
        ("(cd x; python t.py) && echo done", None),
        ("python t.py --stop 'a|b; c'\n# a comment | with a bar\n", None),
    ],
)
def test_a_step_that_hides_the_programs_failure(command, remedy):
    found = masks_failure(command)
    assert found.startswith(remedy) if remedy else found is None
