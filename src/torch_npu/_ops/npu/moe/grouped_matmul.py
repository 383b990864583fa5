"""Many matrix products in one call: one for each expert's rows, or for each share of k."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._kernels import weights
from torch_npu._ops.define import ALL_CHIPS, Record, checks, dtype_codes, operator, wide
from torch_npu._ops.define.forms import Refuses
from torch_npu._ops.npu import row_groups, spans
from torch_npu._ops.npu.moe.expert_layers import ACTIVATIONS, Layer
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.matmul import MAX_INNER_SIZE, RESULTS

_UNGROUPED, _BY_ROWS, _BY_K = -1, 0, 2
_ACT_TYPES = {1: "relu", 2: "gelu_tanh", 4: "fastgelu", 5: "silu"}
_RESERVED = "activation_input activation_quant_scale activation_quant_offset"
_MAX_TENSORS = 128
_MAX_GROUPS = 1024
MISSING = "the Ascend 950's types, and tuning_config[1]=1"


class _Call(Record):
    x: list[Tensor]
    weight: list[Tensor]
    bias: list[Tensor] | None
    scale: list[Tensor] | None
    offset: list[Tensor] | None
    antiquant_scale: list[Tensor] | None
    antiquant_offset: list[Tensor] | None
    per_token_scale: list[Tensor] | None
    group_list: Tensor | list[int] | None
    split_item: int | None
    group_type: int | None
    group_list_type: int | None
    act_type: int | None
    output_dtype: int | torch.dtype | None
    tuning_config: list[int] | None = None


class _Experts:
    """Layers that come as a tensor for each expert or as one stack, and what follows each."""

    def __init__(self, call: _Call) -> None:
        checks.require(call.x and call.weight, "x and weight each need at least one tensor.")
        checks.limit_range("the length of x", len(call.x), 1, _MAX_TENSORS)
        self.act_type, self.joined = call.act_type or 0, (call.split_item or 0) >= 2
        checks.require_choice("split_item", call.split_item or 0, range(4))
        checks.require_choice("act_type", self.act_type, (0, *_ACT_TYPES))
        dtypes, count = (*RESULTS, torch.float32), len(call.weight)
        self.dtype = dtype_codes.decode("output_dtype", call.output_dtype, dtypes, call.x[0].dtype)
        lists = call.bias, call.scale, call.offset, call.antiquant_scale, call.antiquant_offset
        for name, given in zip(Layer._fields[1:], lists, strict=True):
            if given and len(given) != count:
                checks.refuse(f"{name} has {len(given)} tensors, but weight has {count}.")
        self.layers = [
            Layer(weight, *(given[i] if given else None for given in lists))
            for i, weight in enumerate(call.weight)
        ]
        self.is_stack = count == 1 and call.weight[0].dim() == 3
        self.count = self.layers[0].check_stack() if self.is_stack else count
        most = _MAX_GROUPS if self.is_stack else _MAX_TENSORS
        checks.limit_range("the number of groups", self.count, 1, most)

    def layer(self, index: int) -> Layer:
        return self.layers[0].expert(index) if self.is_stack else self.layers[index]

    def columns(self, x: Tensor, index: int) -> int:
        """Check one product, and return its number of columns."""
        checks.require(x.dim() >= 2, f"x has shape {tuple(x.shape)}, but it needs 2 dimensions.")
        checks.limit_range("the last size of x", x.shape[-1], 0, MAX_INNER_SIZE)
        checks.limit(
            not integers.is_transposed(x) or min(x.shape[-2:]) <= 1,
            "x must not be a transposed view unless group_type is 2",
        )
        layer = self.layer(index)
        n = layer.check(x)
        is_int8 = x.dtype == layer.weight.dtype == torch.int8
        if x.is_floating_point():
            checks.require(self.dtype.is_floating_point, "output_dtype must be floating, like x.")
            checks.limit_choice("output_dtype", self.dtype, [x.dtype])
        elif not is_int8:
            checks.require_choice("output_dtype, for int4 weights,", self.dtype, checks.HALVES)
        elif self.dtype != torch.int32:
            checks.require(layer.scale is not None, "int8 inputs need scale, or int32 output.")
            checks.limit_choice("output_dtype", self.dtype, RESULTS)
            floats = {torch.float16: [torch.float32], torch.bfloat16: [torch.bfloat16]}
            scales = (*floats.get(self.dtype, ()), *integers.PACKED_SCALES)
            checks.limit_dtype(scales, **{f"scale, for output of {self.dtype},": layer.scale})
        checks.limit(
            not self.act_type or (is_int8 and self.dtype in checks.HALVES),
            "act_type needs int8 x and weight, and floating output,",
        )
        return n

    def multiply(self, x: Tensor, index: int, token_scale: Tensor | None = None) -> Tensor:
        layer = self.layer(index)
        if self.dtype == torch.int32:  # no scale is applied
            return layer._replace(scale=None).apply(x).int()
        values = layer.apply(x, token_scale)
        if self.act_type:
            values = ACTIVATIONS[_ACT_TYPES[self.act_type]](values)
        if self.dtype == torch.int8:
            assert layer.scale is not None
            return integers.requantise(values, layer.scale)
        return values.to(self.dtype)


def _separate_inputs(x: list[Tensor], experts: _Experts) -> list[Tensor]:
    checks.require(
        len(x) == experts.count,
        f"x has {len(x)} tensors for {experts.count} weights. A single x needs a group_list.",
    )
    for index, matrix in enumerate(x):
        checks.limit_rank("x", matrix, *range(2, 7))
        experts.columns(matrix, index)
    return [experts.multiply(matrix, index) for index, matrix in enumerate(x)]


def _one_width(widths: Sequence[int]) -> int:
    checks.require(
        all(width == widths[0] for width in widths),
        f"a single result needs weights with equally many columns, not {list(widths)}.",
    )
    return widths[0]


def _by_rows(call: _Call, experts: _Experts, group_list: Tensor | list[int] | None) -> list[Tensor]:
    x, joined, kind = call.x, experts.joined, call.group_list_type or 0
    if group_list is None and not joined:
        return _separate_inputs(x, experts)
    for matrix in x:
        checks.require_rank("x", matrix, 2)
    sizes = [matrix.shape[0] for matrix in x]
    groups = None
    if group_list is not None:
        groups = row_groups.spans("group_list", group_list, kind, experts.count, sum(sizes))
    if groups is None or len(x) > 1:
        if groups is not None and checks.has_values(x[0]):
            listed = [spans.size(rows) for _, rows in groups]
            checks.require(listed == sizes, f"group_list gives {listed} rows, but x has {sizes}.")
        results = _separate_inputs(x, experts)
        if joined:
            _one_width([result.shape[1] for result in results])
        return [torch.cat(results)] if joined else results

    widths = [experts.columns(x[0], index) for index in range(len(experts.layers))]
    if not joined:
        return [experts.multiply(x[0][rows], index) for index, rows in groups]
    stack, *extras = experts.layers[0]
    is_plain = experts.is_stack and not experts.act_type and all(t is None for t in extras)
    if (
        is_plain
        and (out := weights.multiply_groups(x[0], stack, row_groups.occupied(groups))) is not None
    ):
        return [out.to(experts.dtype)]
    out = x[0].new_zeros(sizes[0], _one_width(widths), dtype=experts.dtype)
    for index, rows in row_groups.occupied(groups):
        scales = call.per_token_scale[0][rows] if call.per_token_scale else None
        out[rows] = experts.multiply(x[0][rows], index, scales)
    return [out]


def _products_by_k(x: Tensor, weight: Tensor, group_list: Tensor, kind: int) -> Tensor:
    """Unrounded `x[:, share] @ weight[share]` for each group: the gradient of stacked weights."""
    checks.require(group_list.dim() > 0, "group_list needs a dimension.")
    count = group_list.shape[0]
    checks.limit_range("the number of groups", count, 1, _MAX_GROUPS)
    x = wide(x)
    out = x.new_zeros(count, x.shape[0], weight.shape[1])
    groups = row_groups.spans("group_list", group_list, kind, count, x.shape[1])
    for index, share in row_groups.occupied(groups):
        out[index] = x[:, share] @ weight[share].to(x.dtype)
    return out


def _by_k(x: list[Tensor], experts: _Experts, group_list: Tensor | None, kind: int) -> list[Tensor]:
    checks.require(not experts.act_type, "group_type 2 takes no act_type.")
    checks.limit_choice("output_dtype", experts.dtype, [x[0].dtype])
    checks.require(len(x) == 1 and x[0].is_floating_point(), "group_type 2 takes one floating x.")
    checks.require_rank("x", x[0], 2)
    checks.limit(
        x[0].stride(0) == 1 or min(x[0].shape) <= 1, "x must be a transposed view for group_type 2"
    )
    for layer in (layers := experts.layers):
        checks.require_rank("weight", layer.weight, 2)
        checks.limit_same_dtype(checks.FLOATS, x=x[0], weight=layer.weight)
        checks.require(all(t is None for t in layer[1:]), "group_type 2 takes no bias or scales.")
    sizes, k = [layer.weight.shape[0] for layer in layers], x[0].shape[1]
    checks.require(sum(sizes) == k, f"weight has {sum(sizes)} rows, but x has {k} columns.")
    if not experts.joined:
        checks.require(
            group_list is None, "group_type 2 with separate results takes no group_list."
        )
        return list(map(Layer.apply, layers, x[0].split(sizes, 1)))
    if len(layers) > 1 or group_list is None:
        checks.refuse("group_type 2 with a single result needs a single weight and a group_list.")
    return [_products_by_k(x[0], weights.unpack(layers[0].weight), group_list, kind)]


def _schema(overload: str, group_list: str, tail: str) -> str:
    return (
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
        "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
        "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, "
        f"{group_list}? group_list=None, Tensor[]? activation_input=None, "
        "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
        "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
        f"{tail}) -> Tensor[]"
    )


@operator(
    _schema(
        "",
        "Tensor",
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, "
        "int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None",
    ),
    ALL_CHIPS,
    blocked_arguments=["weight"],
    form=Refuses(
        reserved=_RESERVED, overrides="x_dtype weight_dtype scale_dtype per_token_scale_dtype"
    ),
    missing=MISSING,
)
def grouped_matmul(call: _Call) -> list[Tensor]:
    """Many matrix products in one call. It has no gradient, as on the chip.

        y[i] = x[i] @ weight[i] + bias[i]                       group_type -1
        y[rows of i] = x[rows of i] @ weight[i] + bias[i]       group_type 0
        y[i] = x[:, share i] @ weight[share i]                  group_type 2

        with integer weights, each stands for (weight + antiquant_offset) * antiquant_scale
        with integer x too:
            y = act((x @ weight + int32 bias) * scale * per_token_scale + float bias)

    For the weights' gradient, call it with a transposed `x` and `group_type` 2.

    Args:
        x: at most 128 tensors of float16, bfloat16, float32, int8, or int4 packed in int32, with a
            last size of at most 65535. It is a transposed view for `group_type` 2, and only then.
        weight: at most 128 matrices, or one stack of at most 1024, in any format. int4 is packed in
            int32 along the contiguous dimension. The next five lists are arranged like this one.
        bias: one for each column: float32 for a bfloat16 `x`. An int8 `x` with int4 weights is
            taken as `x - 8`, and needs `8 * (weight * scale).sum(-2)` here, in float32.
        scale: one for each column: bfloat16 for a bfloat16 result, float32 for a float16 one, or
            packed by `npu_trans_quant_param`. int4 weights need packed ones, and may have a row for
            each share of k. An int32 result is not scaled.
        offset: (1, n) in float32, for an int8 `x` with int4 weights. It adds `sum(x) * offset`.
        antiquant_scale, antiquant_offset: one for each column, in the dtype of `x`. int4 weights
            may have a row for each share of k.
        per_token_scale: one float32 tensor, with a value for each row of a single integer `x`.
        group_list: int64. It divides the rows of `x`, or its columns for `group_type` 2.
        split_item: 0 or 1 for a result for each group, 2 or 3 for a single one.
        group_type: -1, 0 or 2. It must be given.
        group_list_type: it holds running totals (0), sizes (1) or (group, size) pairs (2).
        act_type: none (0), ReLU (1), GELU by tanh (2), fast GELU (4) or SiLU (5). It needs int8
            inputs and a floating result.
        tuning_config: its first entry steers the chip's tiling, and changes no result.
        output_dtype: by default that of `x`. int8 inputs may give int8, int32, float16 or bfloat16.

    Returns:
        A list of the results.

    Differences: rows in no group are zeros, where the chip leaves them unwritten. A `group_list`
    that falls or overruns is an error. Dequantised weights are float32, not half precision, and a
    float32 scale is used whole, not cut to 19 bits. The 310P's narrower limits are not enforced.

    Evidence: op-plugin's torch_npu-npu_grouped_matmul.md.
    """
    x, group_type, group_list = call.x, call.group_type, call.group_list
    assert not isinstance(group_list, list)
    choices = "-1 (no groups), 0 (groups of rows) or 2 (groups along k)"
    checks.require(group_type is not None, f"Requires manual passing group_type: {choices}.")
    checks.require(
        group_type in (_UNGROUPED, _BY_ROWS, _BY_K),
        f"group_type is {group_type}. The group type must be {choices}.",
    )
    kind = call.group_list_type or 0
    checks.require_choice("group_list_type", kind, range(3))
    checks.limit_dtype([torch.int64], group_list=group_list)
    check_tuning(call.tuning_config)
    experts = _Experts(call)
    if call.per_token_scale:
        checks.require(
            len(call.per_token_scale) == len(x) == 1
            and group_list is not None
            and experts.dtype.is_floating_point
            and not x[0].is_floating_point(),
            "per_token_scale needs a single integer x, a group_list and floating output.",
        )
        checks.require_shape("per_token_scale", call.per_token_scale[0], x[0].shape[:1])
        checks.limit_dtype([torch.float32], per_token_scale=call.per_token_scale[0])
    if group_type == _BY_K:
        return [y.to(experts.dtype) for y in _by_k(x, experts, group_list, kind)]
    if group_type == _UNGROUPED:
        checks.require(group_list is None, "group_type -1 takes no group_list.")
    checks.require(
        experts.joined == (group_type == _BY_ROWS),
        "split_item must be 0 or 1 for group_type -1, and 2 or 3 for group_type 0.",
    )
    return _by_rows(call, experts, group_list)


def check_tuning(tuning_config: list[int] | None) -> None:
    """Its first entry only steers the chip's tiling. The meaning of the second is not published."""
    if tuning_config and tuning_config[1:2] == [1]:
        checks.absent("tuning_config[1]=1")


@operator(
    _schema(".List", "int[]", "ScalarType? output_dtype=None"),
    ALL_CHIPS,
    blocked_arguments=["weight"],
    form=Refuses(reserved=_RESERVED),
)
def grouped_matmul_with_list(call: _Call) -> list[Tensor]:
    """The older overload, whose `group_list` is a Python list.

        y[i] = x[rows of i] @ weight[i] + bias[i], joined if split_item is 2 or 3

    Args:
        x, bias, scale, offset, antiquant_scale, antiquant_offset: as in the other overload.
        split_item, act_type, output_dtype: likewise.
        weight: a matrix for each group.
        group_list: running totals of rows. Without it, `x` has a tensor for each group.
        per_token_scale, group_type, group_list_type: must be None or 0.

    Returns:
        A list of the results.

    Evidence: op-plugin's torch_npu-npu_grouped_matmul.md.
    """
    experts, problem = _Experts(call), "needs a tensor, not a list, as group_list"
    checks.limit(not experts.is_stack, f"a 3-D weight {problem}")
    checks.require(not call.per_token_scale, f"per_token_scale {problem}.")
    checks.require(not call.group_type, f"group_type {problem}.")
    checks.require(not call.group_list_type, f"group_list_type {problem}.")
    return _by_rows(call, experts, call.group_list or None)


@operator(
    "npu_grouped_matmul_add_(Tensor(a!) self, Tensor x, Tensor weight, Tensor group_list, *, "
    "bool transpose_x=True, bool transpose_weight=False, int group_type=2, "
    "int? group_list_type=0) -> Tensor(a!)",
    ALL_CHIPS,
    out_of_place=True,
)
def grouped_matmul_add(
    total: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    transpose_x: bool,
    transpose_weight: bool,
    group_type: int,
    group_list_type: int | None,
) -> Tensor:
    """Adds a product for each group of rows to a total, as for the gradient of stacked weights.

        self[i] += x[rows of i].T @ weight[rows of i]

    Args:
        self: float32, (groups, m, n) or (groups * m, n).
        x, weight: (rows, m) and (rows, n), both float16 or both bfloat16.
        group_list: int64, for at most 1024 groups.
        transpose_x, transpose_weight, group_type: must be True, False and 2.
        group_list_type: 0 for running totals. The chip has no sizes (1).

    Returns:
        The new total.

    Differences: on the chip, the form without the underscore writes to `self` too. Not here.

    Evidence: op-plugin's GroupedMatmulAddNpuOpApi.cpp.
    """
    checks.require_choice("transpose_x", transpose_x, [True])
    checks.require_choice("transpose_weight", transpose_weight, [False])
    checks.require_choice("group_type", group_type, [_BY_K])
    checks.require_choice("group_list_type", group_list_type or 0, (0, 1))
    checks.limit_choice("group_list_type", group_list_type or 0, [row_groups.TOTALS])
    checks.require_rank("x", x, 2)
    checks.require_shape("weight", weight, (x.shape[0], None))
    checks.limit_same_dtype(checks.HALVES, x=x, weight=weight)
    checks.limit_dtype([torch.float32], self=total)
    checks.limit_dtype([torch.int64], group_list=group_list)
    products = _products_by_k(x.T, weight, group_list, group_list_type or 0)
    checks.require_shape("self", total, products.shape, products.flatten(0, 1).shape)
    return total.copy_(total + products.view(total.shape))
