"""`torch.npu.amp`: mixed precision, in the vendor's spelling of `torch.amp`."""

from torch_npu.npu.amp import common as common
from torch_npu.npu.amp.autocast_mode import autocast, custom_bwd, custom_fwd
from torch_npu.npu.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]
