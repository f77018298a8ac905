"""An ordinary `Trainer` script, which knows nothing of rankup. Arguments: a folder, and the number of steps."""

import os
import sys
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        time.sleep(0.1)
        if state.is_world_process_zero and "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']}")


folder, steps = Path(sys.argv[1]), int(sys.argv[2])
(folder / f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))
torch.manual_seed(0)
dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, **dropout))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (4096, 16))]
arguments = TrainingArguments(
    str(folder), max_steps=steps, save_steps=50, logging_steps=1, use_cpu=True, ddp_backend="gloo", report_to=[]
)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
