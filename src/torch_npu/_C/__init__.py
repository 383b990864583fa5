"""The names of the vendor's extension module that programs import."""

from torch_npu._C import _distributed_c10d

__all__ = ["_distributed_c10d"]
