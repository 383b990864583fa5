"""Trains under each ZeRO configuration, saving halfway, and resumes in a new engine.

On the CPU it trains with PyTorch alone, on both ranks' samples.
"""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
HOST = {"device": "cpu", "pin_memory": True}
SHARD_ALL = {"stage": 3, "stage3_param_persistence_threshold": 0}
ZERO = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2, "overlap_comm": True},
    "zero3": SHARD_ALL,
    "zero2-offload": {"stage": 2, "offload_optimizer": HOST},
    "zero3-offload": SHARD_ALL | {"offload_optimizer": HOST, "offload_param": HOST},
}
BUCKETS = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
# Steps, accumulated batches, ranks, samples and tokens.
TOKENS = torch.randint(3, 40, (4, 2, 2, 2, 16), generator=torch.Generator().manual_seed(0))


def load():
    return AutoModelForCausalLM.from_pretrained(sys.argv[-1]).train()


def train_plainly():
    model, losses = load(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for tokens in TOKENS.flatten(1, 3):
        (loss := model(tokens, labels=tokens).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def new_engine(zero):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
        "zero_optimization": BUCKETS | zero,
    }
    model = load()
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def step(engine, batches):
    total = 0
    for tokens in batches[:, engine.global_rank].to(engine.device):
        engine.backward(loss := engine(tokens, labels=tokens).loss)
        engine.step()
        total += loss.detach()
    torch.distributed.all_reduce(total)
    return total.item() / 4


def train_and_resume(name):
    engine = new_engine(ZERO[name])
    losses = [step(engine, batches) for batches in TOKENS[:2]]
    engine.save_checkpoint(name)
    losses += [step(engine, batches) for batches in TOKENS[2:]]
    engine.destroy()
    engine = new_engine(ZERO[name])
    engine.load_checkpoint(name)
    resumed = [step(engine, batches) for batches in TOKENS[2:]]
    optimizer = type(engine.basic_optimizer).__name__
    engine.destroy()
    return {"losses": losses, "resumed": resumed, "optimizer": optimizer}


if os.environ["JOB_DEVICE"] == "cpu":
    Path("losses.json").write_text(json.dumps(train_plainly()))
else:
    for name in ZERO:
        results = train_and_resume(name)
        if torch.distributed.get_rank() == 0:
            Path(f"{name}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
