"""Matrix products fused with a collective, for tensor parallelism."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_npu._chips.settings import settings
from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.parallel import groups
from torch_npu._ops.npu.quant import integers

_FIRST_ATLAS_A3 = 250


def _check_group(x1: Tensor, x2: Tensor, hcom: str, **options: Any) -> None:
    groups.check_group(hcom, options.get("world_size"))
    sizes = [2, 4, 8] if "world_size" in options else [1, 2, 4, 8]
    if settings().chip.soc_version >= _FIRST_ATLAS_A3:
        sizes += [16, 32]
    checks.limit_choice("the group's size", groups.GROUPS[hcom].size(), sizes)


def _check_product(x1: Tensor, x2: Tensor, bias: Tensor | None, comm_turn: int) -> None:
    checks.require_shape("x2", x2, (x1.shape[-1], None))
    checks.require_shape("bias", bias, x2.shape[1:])
    checks.limit_dtype((*checks.HALVES, torch.int8), x1=x1)
    checks.limit_choice("comm_turn", comm_turn, [0])


def _product(x1: Tensor, x2: Tensor, bias: Tensor | None) -> Tensor:
    values = wide(x1) @ x2.to(wide(x1).dtype)
    return values if bias is None else values + bias


@operator(
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', "
    "Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None, "
    "Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, "
    "int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, "
    "int? x1_dtype=None, int? x2_dtype=None, int? dequant_scale_dtype=None, "
    "int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? comm_mode=None) -> Tensor",
    check_on_npu=_check_group,
)
def mm_all_reduce(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str,
    bias: Tensor | None,
    antiquant_scale: Tensor | None,
    antiquant_offset: Tensor | None,
    x3: Tensor | None,
    dequant_scale: Tensor | None,
    pertoken_scale: Tensor | None,
    comm_quant_scale_1: Tensor | None,
    comm_quant_scale_2: Tensor | None,
    antiquant_group_size: int,
    comm_turn: int,
    comm_quant_mode: int,
    comm_mode: str | None,
    **for_ascend_950: Any,
) -> Tensor:
    """Each rank adds its own `bias` and `x3` before the sum."""
    dtype_codes.refuse_overrides(**for_ascend_950, comm_quant_mode=comm_quant_mode or None)
    checks.require_choice("reduce_op", reduce_op, ["sum"])
    checks.require_choice("comm_mode", comm_mode, [None, "", "ai_cpu", "aiv"])
    checks.require_rank("x1", x1, 2, 3)
    _check_product(x1, x2, bias, comm_turn)
    checks.limit(x1.numel() != 0 and x2.numel() != 0, "x1 and x2 cannot be empty")
    n = x2.shape[1]
    checks.require_shape("x3", x3, (*x1.shape[:-1], n))
    wire_scales = {
        "comm_quant_scale_1": comm_quant_scale_1,
        "comm_quant_scale_2": comm_quant_scale_2,
    }
    if x1.dtype != torch.int8 or x2.dtype != torch.int8:
        _refuse("x1 and x2", dequant_scale=dequant_scale, pertoken_scale=pertoken_scale)
        _refuse("x1 and x2", **wire_scales)
    if x1.dtype == torch.int8 or x2.dtype != torch.int8:
        _refuse("x2 alone", antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)

    if x1.dtype == torch.int8:
        values = _dequantised(x1, x2, bias, dequant_scale, pertoken_scale)
        assert dequant_scale is not None
        dtype = torch.bfloat16 if dequant_scale.dtype == torch.bfloat16 else torch.float16
    else:
        checks.limit_same_dtype(checks.HALVES, x1=x1, bias=bias, antiquant_scale=antiquant_scale)
        if x2.dtype == torch.int8:
            x2 = _antiquantised(x2, antiquant_scale, antiquant_offset, antiquant_group_size)
        else:
            checks.limit_dtype([x1.dtype], x2=x2)
        values, dtype = _product(x1, x2, bias), x1.dtype
    checks.limit_dtype([dtype], x3=x3, **wire_scales)
    if x3 is not None:
        values = values + x3
    if comm_quant_scale_1 is None and comm_quant_scale_2 is None:
        return groups.all_reduce(hcom, values).to(dtype)

    # The terms travel as int8, and so does their sum.
    for name, scale in wire_scales.items():
        checks.require(scale is not None, f"{name} is None, but the two scales go together.")
        checks.require_shape(name, scale, (n,), (1, n))
    assert comm_quant_scale_1 is not None and comm_quant_scale_2 is not None
    total = groups.all_reduce(hcom, integers.quantise(values / comm_quant_scale_1).float())
    total = integers.quantise(total * comm_quant_scale_1 / comm_quant_scale_2)
    return (total * wide(comm_quant_scale_2)).to(dtype)


def _refuse(which: str, **scales: Tensor | None) -> None:
    for name, scale in scales.items():
        checks.require(scale is None, f"{name} is only for int8 in {which}.")


def _antiquantised(x2: Tensor, scale: Tensor | None, offset: Tensor | None, group: int) -> Tensor:
    k, n = x2.shape
    checks.require(scale is not None, "an int8 x2 needs antiquant_scale.")
    assert scale is not None
    checks.require(group >= 0, f"antiquant_group_size is {group}, but it cannot be negative.")
    if group:
        checks.limit_multiple("antiquant_group_size", group, 32)
        checks.limit_range("antiquant_group_size", group, 32, k - 1)
    shapes = [(-(-k // group), n)] if group else [(1,), (n,), (1, n)]
    checks.require_shape("antiquant_scale", scale, *shapes)
    checks.require_shape("antiquant_offset", offset, scale.shape)
    checks.limit_dtype([scale.dtype], antiquant_offset=offset)
    return integers.antiquantise(x2, scale, offset, group)


def _dequantised(
    x1: Tensor, x2: Tensor, bias: Tensor | None, scale: Tensor | None, token_scale: Tensor | None
) -> Tensor:
    checks.require(x2.dtype == torch.int8, f"x1 is int8, but x2 has dtype {x2.dtype}.")
    checks.require(scale is not None, "int8 inputs need dequant_scale.")
    n, rows = x2.shape[1], x1.shape[:-1]
    checks.require_shape("dequant_scale", scale, (1,), (n,), (1, n))
    checks.require_shape("pertoken_scale", token_scale, (math.prod(rows),))
    others = integers.PACKED_SCALES if token_scale is None else [torch.float32]
    checks.limit_dtype([*others, torch.bfloat16], dequant_scale=scale)
    checks.limit_dtype([torch.float32], pertoken_scale=token_scale)
    checks.limit_dtype([torch.int32], bias=bias)
    token_scale = None if token_scale is None else token_scale.reshape(rows)
    return integers.dequantise(integers.product(x1, x2), scale, token_scale, bias)


def _check_split_product(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    output_dtype: torch.dtype | None,
    comm_turn: int,
    comm_mode: str | None,
) -> torch.dtype:
    """For the gathering and the scattering product. Return the result's dtype."""
    checks.require_rank("x1", x1, 2)
    _check_product(x1, x2, bias, comm_turn)
    checks.require_choice("comm_mode", comm_mode, [None, "ai_cpu", "aiv"])
    checks.limit_range("k", x1.shape[1], 256, 65534)
    checks.limit_dtype([x1.dtype], x2=x2)
    checks.limit_dtype(checks.HALVES if x1.dtype == torch.int8 else [x1.dtype], bias=bias)
    if bias is not None and checks.has_values(bias):
        checks.limit(not bias.any(), "bias must be all zeros")
    if x1.dtype != torch.int8 or x2.dtype != torch.int8:
        _refuse("x1 and x2", x1_scale=x1_scale, x2_scale=x2_scale)
        checks.require_choice("output_dtype", output_dtype, [None, x1.dtype])
        return x1.dtype
    checks.limit(comm_mode == "aiv", "int8 inputs need comm_mode='aiv'")
    checks.require(x2_scale is not None, "int8 inputs need x2_scale.")
    assert x2_scale is not None
    checks.require_shape("x1_scale", x1_scale, (x1.shape[0], 1))
    checks.require_shape("x2_scale", x2_scale, (1, x2.shape[1]))
    checks.limit_dtype([torch.float32], x1_scale=x1_scale)
    checks.limit_dtype([torch.float32, torch.int64], x2_scale=x2_scale)
    checks.limit_choice("output_dtype", output_dtype, [None, *checks.HALVES])
    return torch.float16 if x2_scale.dtype == torch.int64 else output_dtype or torch.bfloat16


def _scaled_product(
    x1: Tensor, x2: Tensor, bias: Tensor | None, x1_scale: Tensor | None, x2_scale: Tensor | None
) -> Tensor:
    if x2_scale is None:
        return _product(x1, x2, bias)
    sums = wide(integers.product(x1, x2))
    token_scale = None if x1_scale is None else x1_scale[:, 0]
    return integers.dequantise(sums if bias is None else sums + bias, x2_scale, token_scale, None)


@operator(
    "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, "
    "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, "
    "bool gather_output=True, int comm_turn=0, ScalarType? output_dtype=None, "
    "str? comm_mode=None) -> (Tensor, Tensor)",
    check_on_npu=_check_group,
)
def all_gather_mm(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    gather_index: int,
    gather_output: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    checks.require_choice("gather_index", gather_index, [0])
    checks.limit(gather_output or options["comm_mode"] != "aiv", "'aiv' needs gather_output=True")
    dtype = _check_split_product(x1, x2, bias, x1_scale, x2_scale, **options)
    gathered = groups.all_gather(hcom, x1, world_size)
    if x1_scale is not None:
        x1_scale = groups.all_gather(hcom, x1_scale, world_size)
    output = _scaled_product(gathered, x2, bias, x1_scale, x2_scale).to(dtype)
    return output, gathered if gather_output else x1.new_empty(0)


@operator(
    "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, "
    "str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
    "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
    check_on_npu=_check_group,
)
def mm_reduce_scatter(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    **options: Any,
) -> Tensor:
    checks.require_choice("reduce_op", reduce_op, ["sum"])
    dtype = _check_split_product(x1, x2, bias, x1_scale, x2_scale, **options)
    checks.require(
        x1.shape[0] % world_size == 0,
        f"x1 has {x1.shape[0]} rows, but they must be divisible by world_size, {world_size}.",
    )
    values = _scaled_product(x1, x2, bias, x1_scale, x2_scale)
    return groups.reduce_scatter(hcom, values, world_size).to(dtype)
