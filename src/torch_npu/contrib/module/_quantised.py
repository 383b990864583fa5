"""Quantised layers. Their parameters start empty, for a checkpoint or the user to fill."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

_ops = torch.ops.npu


class _QuantisedLinear(nn.Module):
    def __init__(
        self, in_features: int, out_features: int, device: Any, **vectors: torch.dtype | None
    ) -> None:
        """Each vector with a dtype gets an element for each output. The others are None."""
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device), False)
        for name, dtype in vectors.items():
            empty = torch.empty(out_features, dtype=dtype, device=device)
            self.register_parameter(name, nn.Parameter(empty, False) if dtype else None)


class LinearQuant(_QuantisedLinear):
    """Multiplies int8 or packed int4 activations by weights of the same type."""

    scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        offset: bool = False,
        pertoken_scale: bool = False,
        device: Any = None,
        dtype: Any = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        vectors = _floats(scale=True, offset=offset, pertoken_scale=pertoken_scale)
        vectors["bias"] = torch.int32 if bias else None
        super().__init__(in_features, out_features, device, **vectors)
        self.output_dtype = output_dtype

    def forward(self, linear_quant_input: Tensor) -> Tensor:
        x, scale = linear_quant_input, self.scale
        if x.dtype != self.weight.dtype or x.dtype not in (torch.int8, torch.int32):
            raise ValueError(
                f"The input is {x.dtype} and the weight {self.weight.dtype}, but both must be "
                "torch.int8, or both torch.int32."
            )
        takes_floats = self.output_dtype in (torch.bfloat16, torch.int32)
        if scale.dtype == torch.float32 and self.pertoken_scale is None and not takes_floats:
            scale = _ops.npu_trans_quant_param(scale, self.offset)
        options = {name: getattr(self, name) for name in ("offset", "pertoken_scale", "bias")}
        return _ops.npu_quant_matmul(
            x, self.weight.mT, scale, output_dtype=self.output_dtype, **options
        )


class LinearA8W8Quant(LinearQuant):
    """The older name of `LinearQuant`."""


class LinearWeightQuant(_QuantisedLinear):
    """Multiplies half-precision activations by quantised weights."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        antiquant_offset: bool = False,
        quant_scale: bool = False,
        quant_offset: bool = False,
        antiquant_group_size: int = 0,
        inner_precise: int = 0,
        weight_dtype: Any = None,
    ) -> None:
        vectors = _floats(antiquant_scale=True, antiquant_offset=antiquant_offset)
        vectors |= _floats(quant_scale=quant_scale, quant_offset=quant_offset, bias=bias)
        super().__init__(in_features, out_features, device, **vectors)
        self.antiquant_group_size, self.inner_precise = antiquant_group_size, inner_precise
        self.weight_dtype = weight_dtype

    def forward(self, x: Tensor) -> Tensor:
        scale, offset = map(_transposed, (self.antiquant_scale, self.antiquant_offset))
        return _ops.npu_weight_quant_batchmatmul(
            x, self.weight.mT, scale, offset, self.quant_scale, self.quant_offset, self.bias,
            self.antiquant_group_size, self.inner_precise, self.weight_dtype,
        )  # fmt: skip


class QuantConv2d(nn.Module):
    """Convolves int8 images with int8 weights. `offset_x` fills the padding."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, output_dtype: Any,
        stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1, bias: bool = True,
        offset: bool = False, offset_x: int = 0, round_mode: str = "rint",
        input_dtype: int | None = None, weight_dtype: int | None = None,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if offset:
            raise ValueError("offset must be False: it is reserved.")

        def blank(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
            return nn.Parameter(
                torch.empty(out_channels, *shape, dtype=dtype, device=device), False
            )

        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.dilation = map(
            _pair, (kernel_size, stride, padding, dilation)
        )
        self.offset_x, self.round_mode, self.output_dtype = offset_x, round_mode, output_dtype
        self.input_dtype, self.weight_dtype = input_dtype, weight_dtype
        self.weight = blank(in_channels // groups, *self.kernel_size)
        self.scale, self.bias = blank(dtype=torch.int64), blank() if bias else None

    def forward(self, quant_conv2d_input: Tensor) -> Tensor:
        scale = self.scale
        packed = _ops.npu_trans_quant_param(scale) if scale.dtype == torch.float32 else scale
        return _ops.npu_quant_conv2d(
            quant_conv2d_input, self.weight, packed, self.stride, self.padding, self.dilation,
            self.groups, self.offset_x, self.round_mode, self.output_dtype, self.bias, None,
            self.input_dtype, self.weight_dtype,
        )  # fmt: skip


def _floats(**wanted: bool) -> dict[str, torch.dtype | None]:
    return {name: torch.float32 if is_wanted else None for name, is_wanted in wanted.items()}


def _transposed(tensor: Any) -> Tensor | None:
    return None if tensor is None else tensor.t()
