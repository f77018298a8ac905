"""The node starts its ranks itself, with torchrun's variables. That saves torchrun's own import of PyTorch."""

from __future__ import annotations

from rankup.base.errors import SpecError
from rankup.plan.model import Launch
from rankup.spec.model import Job

# With no launcher to serve the store, TORCHELASTIC_USE_AGENT_STORE must leave that to rank 0.
_COMMAND = """\
[ "$NPROC_PER_NODE" = 1 ] || export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
  export WORLD_SIZE=$((NNODES * NPROC_PER_NODE)) LOCAL_WORLD_SIZE="$NPROC_PER_NODE" GROUP_RANK="$NODE_RANK"
  export GROUP_WORLD_SIZE="$NNODES" ROLE_NAME=default ROLE_WORLD_SIZE="$WORLD_SIZE" TORCHELASTIC_RUN_ID=none
  export TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0 TORCHELASTIC_USE_AGENT_STORE=False
  export TORCH_NCCL_ASYNC_ERROR_HANDLING="${TORCH_NCCL_ASYNC_ERROR_HANDLING:-1}"
  started= place=0
  while [ "$place" -lt "$NPROC_PER_NODE" ]; do
    number=$((NODE_RANK * NPROC_PER_NODE + place))
    LOCAL_RANK=$place RANK=$number ROLE_RANK=$number "$@" &
    started="$started $!" place=$((place + 1))
  done
  for pid in $started; do wait "$pid"; done"""


def launch(job: Job, procs: int) -> Launch:
    """A loop in the node script."""
    if job.launcher.path or job.launcher.args:
        hint = "remove them, or choose `torchrun`"
        raise SpecError("`launcher: direct` has no program for `path` or `args`", hint, path=("launcher",))
    return Launch(programs=(), command=_COMMAND)
