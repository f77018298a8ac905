"""An ordinary DDP script that knows nothing of rankup, with flags that make it slow, pause or hang.

Each step sleeps, as a rank does while its GPU works, so that several runs can share a few cores.
"""

import argparse
import ctypes
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint, process ids and orders")
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--seconds", type=float, default=0.1, help="of one step")
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--slow-rank", type=int, help="takes 20%% longer")
parser.add_argument("--pause", choices=("evaluate", "save", "compile", "pipeline"))
parser.add_argument("--pause-seconds", type=float, default=20)
parser.add_argument("--pause-every", type=int, default=100)
args = parser.parse_args()


def evaluate():
    if rank == 0:
        ends = time.time() + args.pause_seconds
        while time.time() < ends:
            with torch.no_grad():
                model.module(torch.ones(8, 16))
            time.sleep(0.01)
    dist.barrier()


def save():
    if rank == 0:
        time.sleep(args.pause_seconds)
    dist.barrier()


def all_ranks_alone():
    time.sleep(args.pause_seconds)


def pipeline():
    """gloo counts no send or receive."""
    parcel = torch.ones(1)
    for _ in range(int(args.pause_seconds / 0.2)):
        if rank == 0:
            time.sleep(0.2)
            dist.send(parcel, 1)
        elif rank == 1:
            dist.recv(parcel, 0)
    dist.barrier()


def chatter():
    while True:
        print("still here", flush=True)
        time.sleep(1)


def next_batch():
    """An order is a file `hang-RANK` that says how."""
    order = args.folder / f"hang-{rank}"
    if order.exists():
        how = order.read_text()
        order.unlink()
        if how == "printing":
            chatter()
        elif how == "gil":
            while True:
                ctypes.PyDLL(None).sleep(3600)
        threading.Event().wait()
    time.sleep(args.seconds * (1.2 if rank == args.slow_rank else 1))
    return torch.ones(8, 16)


dist.init_process_group("gloo")
rank = dist.get_rank()
(args.folder / f"pid-{rank}").write_text(str(os.getpid()))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
checkpoint, step = args.folder / "checkpoint", 0
if checkpoint.exists():
    step, weights, moments = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
pauses = {"evaluate": evaluate, "save": save, "compile": all_ranks_alone, "pipeline": pipeline}
while step < args.steps:
    began = time.time()
    loss = model(next_batch()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    if rank == 0:
        print(f"step {step} loss {loss.item():.6f}", flush=True)
        with (args.folder / "steps").open("a") as steps:
            steps.write(f"{step} {began} {time.time()} {os.getpid()}\n")
        if step % args.save_every == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), f"{checkpoint}.part")
            os.replace(f"{checkpoint}.part", checkpoint)
    if args.pause and step % args.pause_every == 0:
        pauses[args.pause]()
dist.destroy_process_group()
