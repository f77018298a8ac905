"""An ordinary FSDP2 script, which knows nothing of rankup. Arguments: a folder, and the number of steps."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
(folder / f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

done = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
if done:
    dcp.load(model.state_dict(), checkpoint_id=folder / str(done))
for step in range(done + 1, steps + 1):
    batch = torch.randn(8, 16, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.1)
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.6f}")
    if step % 50 == 0:
        dcp.save(model.state_dict(), checkpoint_id=folder / str(step))
dist.destroy_process_group()
