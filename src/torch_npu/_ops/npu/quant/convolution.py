"""Convolution of int8 images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, Record, checks, dtype_codes, operator
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu.quant import integers


class Arguments(Record):
    input: Tensor
    weight: Tensor
    scale: Tensor
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    groups: int
    offset_x: int
    output_dtype: int | None
    bias: Tensor | None


@operator(
    "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, int[2] pads=0, "
    "int[2] dilations=1, int groups=1, int offset_x=0, str round_mode='rint', "
    "int? output_dtype=None, Tensor? bias=None, Tensor? offset=None, int? input_dtype=None, "
    "int? weight_dtype=None) -> Tensor",
    ALL_CHIPS,
    form=Refuses(reserved="offset", overrides="input_dtype weight_dtype"),
    no_effect="round_mode",
)
def quant_conv2d(a: Arguments) -> Tensor:
    """Convolves int8 images with int8 weights, and dequantises the exact sums.

        y = (conv2d(input padded with offset_x, weight) + bias) * scale

    Args:
        input: (n, channels, height, width), int8.
        weight: (outputs, channels / groups, kernel height, kernel width), int8.
        scale: (outputs,), as `npu_trans_quant_param` packs it.
        strides: the step down and across.
        pads: the rows added above and below, and the columns added on each side.
        dilations: the gap between the kernel's taps.
        groups: must be 1 on the chip.
        offset_x: the value of the padding.
        output_dtype: float16.
        bias: (outputs,), int32.

    Returns:
        y, of shape (n, outputs, new height, new width).

    Differences: the vendor documents it for static graphs only, and here it also runs eagerly.

    Evidence: op-plugin's page on `contrib.module.QuantConv2d`.
    """
    checks.require_rank("input", a.input, 4)
    checks.require_rank("weight", a.weight, 4)
    outputs, share, *kernel = a.weight.shape
    checks.require_divides("groups", a.groups, outputs, "the {} outputs")
    checks.require_shape("input", a.input, (None, share * a.groups, None, None))
    checks.require_shapes((outputs,), scale=a.scale, bias=a.bias)
    for name, tensor in ("input", a.input), ("weight", a.weight):
        checks.require_choice(f"{name}'s dtype", tensor.dtype, [torch.int8])
    checks.limit_dtype([torch.int32], bias=a.bias)
    checks.limit_choice("groups", a.groups, [1])
    dtype = dtype_codes.decode("output_dtype", a.output_dtype, [torch.float16])

    rows, columns = a.pads
    padded = F.pad(a.input.float(), (columns, columns, rows, rows), value=a.offset_x)
    patches = F.unfold(padded, tuple(kernel), tuple(a.dilations), 0, tuple(a.strides))
    height = (padded.shape[2] - (kernel[0] - 1) * a.dilations[0] - 1) // a.strides[0] + 1
    filters = a.weight.flatten(1).unflatten(0, (a.groups, -1))
    sums = integers.product(filters, patches.unflatten(1, (a.groups, -1))).flatten(1, 2)
    result = integers.dequantise(sums.mT, a.scale, None, a.bias)
    return result.mT.unflatten(2, (height, -1)).to(dtype)
