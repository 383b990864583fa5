"""ZeRO-3 on two devices. Each rank runs this file; `make frameworks` tries much more."""

import json
import os
import sys
from pathlib import Path

import torch

from libraries.checks import assert_close
from processes import finish, start_python

ADAMW = {"lr": 0.01, "weight_decay": 0.1}


def problem():
    """A model, and its inputs by step, rank and sample."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
    return torch.nn.Sequential(*layers), torch.randn(4, 2, 3, 8)


def loss_of(model, x):
    return (model(x) - x).square().mean()


def test_zero3_resumed_halfway_follows_plain_adamw(tmp_path):
    code = f"from libraries.test_deepspeed import train; train({str(tmp_path)!r})"
    path = os.pathsep.join(sys.path)
    ranks = [
        start_python(code, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, PYTHONPATH=path)
        for rank in range(2)
    ]
    try:
        for process in ranks:
            finish(process)
    finally:
        for process in ranks:
            process.kill()

    model, inputs = problem()
    optimizer, expected = torch.optim.AdamW(model.double().parameters(), **ADAMW), []
    for x in inputs.double():
        expected.append([loss_of(model, part).item() for part in x])
        optimizer.zero_grad()
        loss_of(model, x).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    actual = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert_close(torch.tensor(actual).T, torch.tensor(expected, dtype=torch.float64))


def train(folder):
    import deepspeed

    rank, losses = int(os.environ["RANK"]), []
    deepspeed.init_distributed(
        init_method=f"file://{folder}/store", rank=rank, world_size=2, auto_mpi_discovery=False
    )
    assert torch.distributed.get_backend() == "hccl"
    for start in (0, 2):
        config = {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_clipping": 0.1,
            "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
                "reduce_bucket_size": 1000,
            },
        }
        model, inputs = problem()
        engine, *_ = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )
        assert engine.device == torch.device("npu", rank)
        if start:
            engine.load_checkpoint(folder)
        for x in inputs[start : start + 2, rank].npu():
            engine.backward(loss := loss_of(engine, x))
            engine.step()
            losses.append(loss.item())
        engine.save_checkpoint(folder)
        engine.destroy()
    Path(folder, f"{rank}.json").write_text(json.dumps(losses))
    torch.distributed.destroy_process_group()
