"""Helpers that the vendor offers beside the runtime."""

from torch_npu.npu.utils import get_cann_version
from torch_npu.utils import collect_env

__all__ = ["collect_env", "get_cann_version"]
