"""The vendor's `fully_shard` only tunes the use of memory, so this is PyTorch's."""

from torch.distributed.fsdp import fully_shard

__all__ = ["fully_shard"]
