"""The storage formats that a module's weights take when it moves to an npu."""

import torch
from torch import nn

from torch_npu._formats import Format
from torch_npu._ops.formats import npu_format_cast
from torch_npu.npu import npu_config


def cast_weight(self: nn.Module, device: torch.device | str | int | None) -> None:
    """Move to `device`, in their private formats, the weights that have one under the options."""
    if device is None or (npu_config.get_mm_bmm_format_nd() and not npu_config._jit_compile()):
        return
    target = torch.device("npu", device) if isinstance(device, int) else torch.device(device)
    if target.type != "npu":
        return
    for module in self.modules():
        tensors = dict(module.named_parameters(recurse=False))
        for name, format in _weight_formats(module).items():
            # A parametrised weight is in neither place, and a lazy one has no values yet.
            tensor = tensors.get(name, module._buffers.get(name))
            if tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
                tensor.data = npu_format_cast(tensor.data.to(target), format)


def _weight_formats(module: nn.Module) -> dict[str, Format]:
    if not npu_config.get_mm_bmm_format_nd():
        if isinstance(module, nn.Linear):
            return {"weight": Format.FRACTAL_NZ}
        if isinstance(module, nn.MultiheadAttention):
            return {f"{part}_proj_weight": Format.FRACTAL_NZ for part in "qkv"}
    if npu_config._jit_compile():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), Format.NC1HWC0)
        if isinstance(module, nn.Conv2d) and module.groups == 1:
            return {"weight": Format.FRACTAL_Z}
        if isinstance(module, nn.Conv3d):
            return {"weight": Format.FRACTAL_Z_3D}
    return {}
