"""Trainer on two devices over hccl. The launcher runs this file as each rank's script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from libraries.architectures import tiny
from libraries.checks import assert_close, full
from libraries.test_training import train

STRATEGIES = {"ddp": {}, "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}}}


@full
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_follow_one_cpu_with_twice_the_batch(reference, tmp_path, strategy):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    subprocess.run(
        [sys.executable, *launcher.split(), __file__, strategy, tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
        timeout=600,
    )
    expected = reference.cpu(train, tmp_path, {"per_device_train_batch_size": 4})
    for rank in range(2):
        assert_close(json.loads((tmp_path / f"{rank}.json").read_text()), expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    strategy, folder = sys.argv[1], Path(sys.argv[2])
    model = tiny("llama", initializer_range=0.2)
    losses = train("npu", folder, STRATEGIES[strategy], model)
    assert isinstance(model.lm_head.weight, DTensor) == (strategy == "fsdp2")
    rank = torch.distributed.get_rank()
    assert torch.distributed.get_backend() == "hccl"
    assert torch.npu.current_device() == rank
    (folder / f"{rank}.json").write_text(json.dumps(losses))
    torch.distributed.destroy_process_group()
