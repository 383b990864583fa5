"""Prepares a model's weights for inference."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_npu
from torch_npu._formats import Format

__all__ = ["npu_format_cast_via_cpu", "use_internal_format_weight"]


def use_internal_format_weight(model: nn.Module) -> None:
    """Puts the weights of linear layers and convolutions in their private formats, in place.

    The float32 scales of contrib's quantised layers are packed with their offsets, as int64.
    """
    for name, module in model.named_modules():
        layer: Any = module
        if format := _weight_format(module):
            if layer.weight.is_cpu:
                raise RuntimeError(f"{name or 'The model'} is on the CPU. Move it to an npu first.")
            layer.weight.data = torch_npu.npu_format_cast(layer.weight.data, format)
        for scale, offset in _scales_to_pack(module):
            if scale is not None and scale.dtype == torch.float32:
                scale.data = torch.ops.npu.npu_trans_quant_param(scale, offset)


def _weight_format(module: nn.Module) -> Format | None:
    from torch_npu.contrib import module as contrib

    chip = torch_npu.npu.get_device_name()
    if isinstance(module, contrib.LinearA8W8Quant):
        return Format.FRACTAL_NZ if "310P" in chip else None
    if isinstance(module, contrib.LinearWeightQuant):
        return Format.FRACTAL_NZ if "310P" in chip or "910B" in chip else None
    if isinstance(module, nn.Linear | contrib.LinearQuant):
        return Format.FRACTAL_NZ
    if isinstance(module, nn.Conv2d | contrib.QuantConv2d) and module.groups == 1:
        return Format.FRACTAL_Z if module.weight.dtype in (torch.float16, torch.int8) else None
    return None


def _scales_to_pack(module: nn.Module) -> list[tuple[Any, Any]]:
    """The scale and the offset, either of which may be None."""
    from torch_npu.contrib import module as contrib

    if isinstance(module, contrib.LinearWeightQuant):
        return [(module.quant_scale, module.quant_offset)]
    if isinstance(module, contrib.LinearA8W8Quant | contrib.QuantConv2d):
        return [(module.scale, module.offset)]
    return []


def npu_format_cast_via_cpu(
    self: Tensor,
    acl_format: int,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> Tensor:
    """`npu_format_cast`. The vendor's does the work on the host, to spare the card's memory."""
    return torch_npu.npu_format_cast(
        self.to("npu") if self.is_cpu else self,
        acl_format,
        customize_dtype=customize_dtype,
        input_dtype=input_dtype,
    )
