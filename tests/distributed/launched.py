"""A job for `torchrun`. It exits with a call in flight and without destroying its group."""

import os

import torch
import torch.distributed as dist

import torch_npu

torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank, size = dist.get_rank(), dist.get_world_size()
total = torch.full((1 << 16,), rank + 1.0).npu()
dist.all_reduce(total)
assert total.eq(size * (size + 1) / 2).all()
print(f"rank {rank} of {size} is done", flush=True)
dist.all_reduce(total, async_op=True)
