"""Matrix products of int8 or packed int4 tensors, and of floating inputs with such weights."""

import torch
from torch import Tensor

from torch_npu._formats import Format, storage
from torch_npu._ops.define import (
    A2_A3,
    ALL_CHIPS,
    Record,
    checks,
    dtype_codes,
    memo,
    operator,
    wide,
)
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu.quant import integers

OPERANDS = (torch.int8, torch.int32)
RESULTS = (torch.int8, *checks.HALVES, torch.int32)
MAX_INNER_SIZE = 65535
_GROUP_SIZE = 256  # of per-group scales, along k
_last_half_result = memo.LastCall[torch.dtype]()


def limit_nz(name: str, weight: Tensor) -> None:
    format = storage.describe(weight).format
    checks.limit(
        format == Format.FRACTAL_NZ, f"{name} has format {format}, but it must be FRACTAL_NZ"
    )


def limit_base_or_nz(name: str, weight: Tensor) -> None:
    format, _, _, layout = storage.describe(weight)
    checks.limit(
        layout is None or format.name.startswith("FRACTAL_NZ"),
        f"{name} has format {format}, but it must be ND or FRACTAL_NZ",
    )


def limit_float_bias(x: Tensor, **biases: Tensor | None) -> None:
    """The matrix unit takes a float32 bias with bfloat16 inputs."""
    checks.limit_dtype([torch.float32 if x.dtype == torch.bfloat16 else x.dtype], **biases)


def _operands(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Both matrices in int8, for `integers.product`."""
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
    return integers.unpack_int4(x1), x2 if x2.itemsize == 1 else integers.unpack_weight(x2, k)


def _sums(a: Tensor, b: Tensor, bias: Tensor | None, **scales: Tensor | None) -> Tensor:
    """The integer product, once the shapes of what will be applied to it are checked."""
    sums = integers.product(a, b)
    n = sums.shape[-1]
    checks.require_shape("bias", bias, (n,), *([(sums.shape[0], 1, n)] if sums.dim() == 3 else []))
    checks.require_shapes((1,), (n,), **scales)
    return sums


class _Matmul(Record):
    x1: Tensor
    x2: Tensor
    scale: Tensor
    offset: Tensor | None
    pertoken_scale: Tensor | None
    bias: Tensor | None
    output_dtype: int | None
    group_sizes: list[int] | None


def _limit_dtypes(call: _Matmul, result: torch.dtype) -> None:
    """The combinations that the chip has kernels for, with scales by column or by tensor."""
    offset, token_scale = call.offset, call.pertoken_scale
    scales: tuple[torch.dtype, ...] = (torch.float32, *integers.PACKED_SCALES)
    biases: tuple[torch.dtype, ...] = (torch.int32,)
    if result == torch.int32:
        scales = integers.SCALE_DTYPES
    elif result == torch.bfloat16:
        scales, biases = integers.SCALE_DTYPES, (torch.int32, torch.bfloat16, torch.float32)
    elif token_scale is not None:
        scales, biases = (torch.float32,), (torch.int32, *checks.FLOATS)
    context = f"for {str(result).removeprefix('torch.')} output"
    checks.limit_dtype(scales, **{f"scale, {context},": call.scale})
    checks.limit_dtype(biases, **{f"bias, {context},": call.bias})
    checks.limit_dtype([torch.float32], offset=offset, pertoken_scale=token_scale)
    checks.require(offset is None or result == torch.int8, "offset needs int8 output.")
    checks.require(
        token_scale is None or result in checks.HALVES, "pertoken_scale needs floating output."
    )


def _product_by_groups(call: _Matmul, a: Tensor, b: Tensor) -> Tensor:
    """The unrounded product with int4 weights whose scales may change along k."""
    scale, offset, token_scale = call.scale, call.offset, call.pertoken_scale
    checks.require(call.bias is None, "bias must be None with these dtypes and shapes.")
    checks.require_rank("x1", a, 2)
    checks.require_rank("x2", b, 2)
    if token_scale is None:
        checks.refuse("pertoken_scale is needed with these dtypes and shapes.")
    (m, k), n = a.shape, b.shape[1]
    checks.require_shape("scale", scale, (n,), (k // _GROUP_SIZE, n))
    checks.require_shape("pertoken_scale", token_scale, (m, 1), (m,))
    checks.limit_dtype([torch.float32], pertoken_scale=token_scale)
    checks.require(
        scale.dim() == 1 or k % _GROUP_SIZE == 0, f"k is {k}, not a multiple of {_GROUP_SIZE}."
    )
    mixed = call.x1.dtype == torch.int8
    if offset is None:
        case = "when x1 is int8 and x2 is packed int4" if mixed else "with a 2-D scale"
        checks.refuse(f"offset is needed {case}.")
    checks.require_shape("offset", offset, (n,) if mixed else scale.shape)
    checks.limit_dtype(integers.PACKED_SCALES if mixed else [torch.float32], scale=scale)
    checks.limit_dtype([torch.float32 if mixed else torch.float16], offset=offset)
    if mixed:
        return integers.mixed_product(a, b, scale, offset) * token_scale.reshape(m, 1)
    shift = wide(scale) * offset
    shift = a.unflatten(1, (scale.shape[0], _GROUP_SIZE)).sum(-1).to(shift.dtype) @ shift
    return (integers.scaled_product(a, b, scale) - shift) * token_scale.reshape(m, 1)


@operator(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, "
    "int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    ALL_CHIPS,
    form=Refuses(overrides="x1_dtype x2_dtype pertoken_scale_dtype scale_dtype y_scale"),
    blocked_arguments=["x2"],
    missing="scales for 128 by 128 blocks",
)
def quant_matmul(call: _Matmul) -> Tensor:
    """The exact product of int8 or int4 matrices, which is then scaled.

        y = (x1 @ x2 + bias) * scale * pertoken_scale    with an int32 bias
        y = x1 @ x2 * scale * pertoken_scale + bias      with a floating one
        y = round(y) + offset                            for int8 output

    int4 is packed eight to an int32 along the contiguous dimension, the first in the lowest bits.
    An int4 `x2` may have a row of scales for each 256 of its rows. Two cases take matrices only,
    need `offset` and `pertoken_scale`, and allow no `bias`:

        y = ((x1 - 8) @ (x2 * scale) + offset) * pertoken_scale    int8 by int4
        y = x1 @ ((x2 - offset) * scale) * pertoken_scale          int4 by int4, with a 2-D scale

    Args:
        x1, x2: (..., m, k) and (..., k, n), with 2 to 6 dimensions and last sizes below 65536.
        scale: one value, or one for each column. It is float32; or bfloat16, for bfloat16 and int32
            output; or packed by `npu_trans_quant_param`, for int8 and float16 output without
            `pertoken_scale`. For int8 by int4 it must be packed.
        offset: one float32 value, or one for each column. For int8 by int4, pass `8 * (x2 *
            scale).sum(0)`. With a 2-D scale of int4 by int4, it has that shape in float16.
        pertoken_scale: m float32 values, for floating output.
        bias: (n,), or (batch, 1, n) for a 3-D result. It may be floating only for bfloat16 output
            or with `pertoken_scale`.
        output_dtype: int8 (the default), float16, bfloat16, or int32, to which no scale is applied.
        group_sizes: None or zeros, or [0, 0, 256] for scales by group.

    Returns:
        y, of shape (..., m, n).

    Differences: for int8 and float16 output the chip cuts a float32 scale to 19 bits. Here it is
    used whole. A 310P gets the dtypes of an Atlas A2.

    Evidence: op-plugin's torch_npu-npu_quant_matmul.md, QuantMatmulKernelNpuOpApi.cpp and
    test_npu_quant_matmul.py, and vllm-ascend's w4a8.py.
    """
    scale, offset, token_scale, bias = call.scale, call.offset, call.pertoken_scale, call.bias
    outline = memo.outline(vars(call).values())
    if result := _last_half_result.recall(outline):
        sums = integers.product(call.x1, call.x2)
        return integers.dequantise_to(result, sums, scale, token_scale, bias)
    result = dtype_codes.decode("output_dtype", call.output_dtype, RESULTS)
    a, b = _operands(call.x1, call.x2)
    sizes, is_int4 = list(call.group_sizes or [0, 0, 0]), call.x1.dtype == torch.int32
    if sizes == [1, 128, 128]:
        checks.absent(f"group_sizes={sizes}")
    if call.x1.dtype != call.x2.dtype or (is_int4 and scale.dim() == 2):
        checks.require_choice("group_sizes", sizes, ([0, 0, 0], [0, 0, _GROUP_SIZE]))
        checks.require_choice("output_dtype", result, checks.HALVES)
        return _product_by_groups(call, a, b).to(result)

    checks.require_choice("group_sizes", sizes, [[0, 0, 0]])
    checks.require_shape("pertoken_scale", token_scale, a.shape[-2:-1])
    _limit_dtypes(call, result)
    if is_int4:
        halves = checks.HALVES if token_scale is not None else [torch.float16]
        checks.limit_choice("output_dtype, for int4 inputs,", result, halves)
    sums = _sums(a, b, bias, scale=scale, offset=offset)
    if result == torch.int32:
        return sums if bias is None else (sums + bias).int()
    if result == torch.int8:
        return integers.requantise(
            integers.dequantise(sums, scale, token_scale, bias), scale, offset
        )
    _last_half_result.keep(None if is_int4 else outline, result)
    return integers.dequantise_to(result, sums, scale, token_scale, bias)


@operator(
    "npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, "
    "Tensor? bias=None, str? approximate='gelu_erf') -> Tensor",
    A2_A3,
    check_on_npu=lambda *, x2: limit_base_or_nz("x2", x2),
    blocked_arguments=["x2"],
)
def quant_matmul_gelu(
    x1: Tensor,
    x2: Tensor,
    x1_scale: Tensor,
    x2_scale: Tensor,
    bias: Tensor | None,
    approximate: str | None,
) -> Tensor:
    """`npu_quant_matmul` with a scale for each row, followed by GELU.

        y = gelu((x1 @ x2 + bias) * x2_scale * x1_scale)    with an int32 bias
        y = gelu(x1 @ x2 * x2_scale * x1_scale + bias)      with a floating one

    Args:
        x1, x2: (..., m, k) and (..., k, n), both int8 or both packed int4.
        x1_scale: m float32 values.
        x2_scale: one value, or one for each column, in float32 or bfloat16.
        bias: (n,), or (batch, 1, n) for a 3-D result. With int4 it must be int32.
        approximate: "gelu_erf" or "gelu_tanh".

    Returns:
        y, in bfloat16 if `x2_scale` or `bias` is, and otherwise in float16.

    Evidence: op-plugin's torch_npu-npu_quant_matmul_gelu.md.
    """
    checks.require_choice("approximate", approximate or "gelu_erf", ("gelu_erf", "gelu_tanh"))
    a, b = _operands(x1, x2)
    checks.require(x1.dtype == x2.dtype, "x1 and x2 must have one dtype.")
    checks.require_shape("x1_scale", x1_scale, a.shape[-2:-1])
    checks.limit_dtype([torch.float32], x1_scale=x1_scale)
    checks.limit_dtype(integers.SCALE_DTYPES, x2_scale=x2_scale)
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
    A2_A3,
    check_on_npu=lambda *, x2: limit_nz("x2", x2),
)
def quant_matmul_reduce_sum(
    x1: Tensor, x2: Tensor, x1_scale: Tensor | None, x2_scale: Tensor | None
) -> Tensor:
    """Scaled int8 products, summed over the batch.

        y = sum(x1 @ x2 * x1_scale[..., None] * x2_scale, 0)

    Args:
        x1: (batch, m, k) in int8.
        x2: (batch, k, n) in int8, in the FRACTAL_NZ format.
        x1_scale: (batch, m) in float32. It is required.
        x2_scale: (n,) in bfloat16. It is required.

    Returns:
        y, of shape (m, n) in bfloat16.

    Evidence: op-plugin's torch_npu-npu_quant_matmul_reduce_sum.md.
    """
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
