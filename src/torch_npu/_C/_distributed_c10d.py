"""Where programs look for the hccl backend's class."""

from torch_npu.distributed._backend import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]
