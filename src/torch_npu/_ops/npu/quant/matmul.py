"""Matrix products of int8 or packed int4 tensors, and of floating inputs with such weights."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._formats import Format, storage
from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.dtype_codes import INT4
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.integers import PACKED_SCALES, SCALE_DTYPES

OPERANDS = (torch.int8, torch.int32)
RESULTS = (torch.int8, *checks.HALVES, torch.int32)
MAX_INNER_SIZE = 65535
_GROUP_SIZE = 256  # of per-group scales, along k


def limit_nz(name: str, weight: Tensor) -> None:
    format = storage.describe(weight).format
    checks.limit(
        format == Format.FRACTAL_NZ, f"{name} has format {format}, but it must be FRACTAL_NZ"
    )


def limit_float_bias(x: Tensor, **biases: Tensor | None) -> None:
    """The matrix unit takes a float32 bias with bfloat16 inputs."""
    checks.limit_dtype([torch.float32 if x.dtype == torch.bfloat16 else x.dtype], **biases)


def _operands(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Both matrices, unpacked."""
    for name, matrix in (("x1", x1), ("x2", x2)):
        dtype_codes.decode(f"the dtype of {name}", matrix.dtype, OPERANDS)
        checks.require_rank(name, matrix, *range(2, 7))
        checks.limit_range(f"the last size of {name}", matrix.shape[-1], 1, MAX_INNER_SIZE)
    checks.require(x1.itemsize <= x2.itemsize, "x1 is packed int4, so x2 must be too.")
    k = integers.unpacked_size(x1)
    integers.weight_columns("x2", x2, k)
    batches = zip(x1.shape[-3::-1], x2.shape[-3::-1], strict=False)
    checks.require(
        all(a == b or a == 1 or b == 1 for a, b in batches),
        f"x1 and x2 have shapes {tuple(x1.shape)} and {tuple(x2.shape)}, which do not broadcast.",
    )
    return integers.unpack_int4(x1), integers.unpack_weight(x2, k)


def _sums(a: Tensor, b: Tensor, bias: Tensor | None, **scales: Tensor | None) -> Tensor:
    """The integer product, once the shapes of what will be applied to it are checked."""
    sums = integers.product(a, b)
    n = sums.shape[-1]
    checks.require_shape("bias", bias, (n,), *([(sums.shape[0], 1, n)] if sums.dim() == 3 else []))
    for name, values in scales.items():
        checks.require_shape(name, values, (1,), (n,))
    return sums


def _limit_dtypes(
    result: torch.dtype,
    scale: Tensor,
    offset: Tensor | None,
    token_scale: Tensor | None,
    bias: Tensor | None,
) -> None:
    """The combinations that the chip has kernels for, with scales by column or by tensor."""
    scales: tuple[torch.dtype, ...] = (torch.float32, *PACKED_SCALES)
    biases: tuple[torch.dtype, ...] = (torch.int32,)
    if result == torch.int32:
        scales = SCALE_DTYPES
    elif result == torch.bfloat16:
        scales, biases = SCALE_DTYPES, (torch.int32, torch.bfloat16, torch.float32)
    elif token_scale is not None:
        scales, biases = (torch.float32,), (torch.int32, *checks.FLOATS)
    context = f"for {str(result).removeprefix('torch.')} output"
    checks.limit_dtype(scales, **{f"scale, {context},": scale})
    checks.limit_dtype(biases, **{f"bias, {context},": bias})
    checks.limit_dtype([torch.float32], offset=offset, pertoken_scale=token_scale)
    checks.require(offset is None or result == torch.int8, "offset needs int8 output.")
    checks.require(
        token_scale is None or result in checks.HALVES, "pertoken_scale needs floating output."
    )


def _check_groups(a: Tensor, b: Tensor, scale: Tensor, token_scale: Tensor | None) -> Tensor:
    """Check a product with per-group scales, and return the column of token scales."""
    checks.require_rank("x1", a, 2)
    checks.require_rank("x2", b, 2)
    checks.require(
        token_scale is not None, "pertoken_scale is needed with these dtypes and shapes."
    )
    assert token_scale is not None
    (m, k), n = a.shape, b.shape[1]
    checks.require_shape("scale", scale, (n,), (k // _GROUP_SIZE, n))
    checks.require_shape("pertoken_scale", token_scale, (m, 1), (m,))
    checks.limit_dtype([torch.float32], pertoken_scale=token_scale)
    checks.require(
        scale.dim() == 1 or k % _GROUP_SIZE == 0, f"k is {k}, not a multiple of {_GROUP_SIZE}."
    )
    return token_scale.reshape(m, 1)


def _int8_by_int4(a: Tensor, b: Tensor, scale: Tensor, assist: Tensor | None) -> Tensor:
    checks.require(assist is not None, "offset is needed when x1 is int8 and x2 is packed int4.")
    checks.require_shape("offset", assist, b.shape[1:])
    checks.limit_dtype(PACKED_SCALES, scale=scale)
    checks.limit_dtype([torch.float32], offset=assist)
    return integers.mixed_product(a, b, scale, assist)


def _int4_by_groups(a: Tensor, b: Tensor, scale: Tensor, zero_points: Tensor | None) -> Tensor:
    checks.require(zero_points is not None, "offset is needed with a 2-D scale.")
    assert zero_points is not None
    checks.require_shape("offset", zero_points, scale.shape)
    checks.limit_dtype([torch.float32], scale=scale)
    checks.limit_dtype([torch.float16], offset=zero_points)
    checks.limit_multiple("k, with a 2-D scale,", a.shape[1], 1024)
    checks.limit_multiple("n, with a 2-D scale,", b.shape[1], 256)
    group_sums = a.unflatten(1, (scale.shape[0], _GROUP_SIZE)).sum(-1)
    shift = wide(scale) * zero_points
    return integers.scaled_product(a, b, scale) - group_sums.to(shift.dtype) @ shift


@operator(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, "
    "int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    missing="scales for 128 by 128 blocks",
)
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
    group_sizes: list[int] | None,
    **overrides: Any,
) -> Tensor:
    dtype_codes.refuse_overrides(**overrides)
    result = dtype_codes.decode("output_dtype", output_dtype, RESULTS)
    a, b = _operands(x1, x2)
    sizes = list(group_sizes or [0, 0, 0])
    if sizes == [1, 128, 128]:
        checks.absent(f"group_sizes={sizes}")
    mixed = x1.dtype != x2.dtype
    if mixed or (x1.dtype == torch.int32 and scale.dim() == 2):
        checks.require_choice("group_sizes", sizes, ([0, 0, 0], [0, 0, _GROUP_SIZE]))
        checks.require_choice("output_dtype", result, checks.HALVES)
        checks.require(bias is None, "bias must be None with these dtypes and shapes.")
        token_scale = _check_groups(a, b, scale, pertoken_scale)
        multiply = _int8_by_int4 if mixed else _int4_by_groups
        return (multiply(a, b, scale, offset) * token_scale).to(result)

    checks.require_choice("group_sizes", sizes, [[0, 0, 0]])
    checks.require_shape("pertoken_scale", pertoken_scale, a.shape[-2:-1])
    _limit_dtypes(result, scale, offset, pertoken_scale, bias)
    if x1.dtype == torch.int32:
        halves = checks.HALVES if pertoken_scale is not None else [torch.float16]
        checks.limit_choice("output_dtype, for int4 inputs,", result, halves)
    sums = _sums(a, b, bias, scale=scale, offset=offset)
    if result == torch.int32:  # the scale is required, but not applied
        return sums if bias is None else (sums + bias).int()
    values = integers.dequantise(sums, scale, pertoken_scale, bias)
    return integers.requantise(values, scale, offset) if result == torch.int8 else values.to(result)


@operator(
    "npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, "
    "Tensor? bias=None, str? approximate='gelu_erf') -> Tensor"
)
def quant_matmul_gelu(
    x1: Tensor,
    x2: Tensor,
    x1_scale: Tensor,
    x2_scale: Tensor,
    bias: Tensor | None,
    approximate: str | None,
) -> Tensor:
    checks.require_choice("approximate", approximate or "gelu_erf", ("gelu_erf", "gelu_tanh"))
    a, b = _operands(x1, x2)
    checks.require(x1.dtype == x2.dtype, "x1 and x2 must have one dtype.")
    checks.require_shape("x1_scale", x1_scale, a.shape[-2:-1])
    checks.limit_dtype([torch.float32], x1_scale=x1_scale)
    checks.limit_dtype(SCALE_DTYPES, x2_scale=x2_scale)
    checks.limit_dtype((torch.int32, *(checks.FLOATS if x1.itemsize == 1 else ())), bias=bias)
    sums = _sums(a, b, bias, x2_scale=x2_scale)
    values = integers.dequantise(sums, x2_scale, x1_scale, bias)
    values = torch.nn.functional.gelu(
        values, approximate="tanh" if approximate == "gelu_tanh" else "none"
    )
    is_bfloat16 = any(t is not None and t.dtype == torch.bfloat16 for t in (x2_scale, bias))
    return values.to(torch.bfloat16 if is_bfloat16 else torch.float16)


@operator(
    "npu_quant_matmul_reduce_sum(Tensor x1, Tensor x2, *, Tensor? x1_scale=None, "
    "Tensor? x2_scale=None) -> Tensor",
    check_on_npu=lambda x1, x2, **_: limit_nz("x2", x2),
)
def quant_matmul_reduce_sum(
    x1: Tensor, x2: Tensor, x1_scale: Tensor | None, x2_scale: Tensor | None
) -> Tensor:
    checks.require(
        x1_scale is not None and x2_scale is not None, "x1_scale and x2_scale are needed."
    )
    for name, matrix in (("x1", x1), ("x2", x2)):
        dtype_codes.decode(f"the dtype of {name}", matrix.dtype, [torch.int8])
    checks.require_rank("x1", x1, 3)
    checks.require_shape("x2", x2, (x1.shape[0], x1.shape[2], None))
    checks.require_shape("x1_scale", x1_scale, x1.shape[:2])
    checks.require_shape("x2_scale", x2_scale, x2.shape[2:])
    checks.limit_dtype([torch.float32], x1_scale=x1_scale)
    checks.limit_dtype([torch.bfloat16], x2_scale=x2_scale)
    values = integers.dequantise(integers.product(x1, x2), x2_scale, x1_scale, None)
    return values.sum(0).bfloat16()


@operator(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
    "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, "
    "Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None) "
    "-> Tensor"
)
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    inner_precise: int,
    weight_dtype: int | None,
) -> Tensor:
    dtype_codes.decode("the dtype of weight", weight.dtype, OPERANDS)
    dtype_codes.decode("weight_dtype", weight_dtype, [INT4 if weight.itemsize == 4 else torch.int8])
    checks.require_choice("inner_precise", inner_precise, (0, 1))
    checks.require(x.dim() >= 2, f"x has shape {tuple(x.shape)}, but it needs 2 dimensions.")
    checks.limit_rank("x", x, 2)
    checks.require_rank("weight", weight, 2)
    k = x.shape[-1]
    n = integers.weight_columns("weight", weight, k)
    checks.limit_range("k", k, 1, MAX_INNER_SIZE)
    checks.limit_range("n", n, 1, MAX_INNER_SIZE)
    checks.require(group_size >= 0, f"antiquant_group_size is {group_size}, which is negative.")
    by_column = [(1,), (1, 1), (n,), (1, n)]
    if group_size:
        checks.limit_multiple("antiquant_group_size", group_size, 32)
        checks.limit_range("antiquant_group_size", group_size, 32, k - 1)
        checks.require_shape("antiquant_scale", scale, ((k + group_size - 1) // group_size, n))
    else:
        checks.require_shape("antiquant_scale", scale, *by_column)
    checks.require_shape("antiquant_offset", offset, scale.shape)
    checks.require_shape("bias", bias, (n,), (1, n))
    checks.limit_dtype(checks.HALVES, x=x)
    checks.limit_dtype((x.dtype, *PACKED_SCALES), antiquant_scale=scale)
    is_packed = scale.dtype in PACKED_SCALES
    checks.limit_dtype([torch.int32 if is_packed else x.dtype], antiquant_offset=offset)
    limit_float_bias(x, bias=bias)

    values = wide(x)
    matrix = integers.antiquantise(integers.unpack_weight(weight, k), scale, offset, group_size)
    values = integers.affine(values @ matrix.to(values.dtype), None, bias, divide=False)
    if quant_scale is None:
        checks.require(quant_offset is None, "quant_offset needs quant_scale.")
        return values.to(x.dtype)
    checks.require_shape("quant_scale", quant_scale, *by_column)
    checks.require_shape("quant_offset", quant_offset, quant_scale.shape)
    checks.limit_dtype((torch.float32, *PACKED_SCALES), quant_scale=quant_scale)
    checks.limit_dtype([torch.float32], quant_offset=quant_offset)
    return integers.requantise(
        values * integers.scale_values(quant_scale), quant_scale, quant_offset
    )
