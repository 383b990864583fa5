"""Where libraries look for the version of CANN."""

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version"]
