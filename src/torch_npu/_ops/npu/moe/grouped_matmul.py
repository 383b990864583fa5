"""Many matrix products in one call: one for each expert's rows, or for each share of k."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu import row_groups
from torch_npu._ops.npu.moe.expert_layers import ACTIVATIONS, Layer
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.matmul import MAX_INNER_SIZE, RESULTS

_UNGROUPED, _BY_ROWS, _BY_K = -1, 0, 2
_ACT_TYPES = {1: "relu", 2: "gelu_tanh", 4: "fastgelu", 5: "silu"}
_RESERVED = ("activation_input", "activation_quant_scale", "activation_quant_offset")
_MAX_TENSORS = 128
_MAX_GROUPS = 1024


class _Experts:
    """Layers that come as a tensor for each expert, or as one stack."""

    def __init__(self, weight: list[Tensor], options: dict[str, Any]) -> None:
        columns = [weight]
        for name in Layer._fields[1:]:
            columns.append(options.pop(name) or [None] * len(weight))
            checks.require(
                len(columns[-1]) == len(weight),
                f"{name} has {len(columns[-1])} tensors, but weight has {len(weight)}.",
            )
        self.layers = [Layer(*tensors) for tensors in zip(*columns, strict=True)]
        self.is_stack = len(weight) == 1 and weight[0].dim() == 3
        self.count = self.layers[0].check_stack() if self.is_stack else len(weight)
        most = _MAX_GROUPS if self.is_stack else _MAX_TENSORS
        checks.limit_range("the number of groups", self.count, 1, most)

    def __getitem__(self, index: int) -> Layer:
        return self.layers[0].expert(index) if self.is_stack else self.layers[index]


@dataclass
class _Finish:
    """What follows each product."""

    dtype: torch.dtype
    act_type: int

    def columns(self, x: Tensor, layer: Layer) -> int:
        """Check one product, and return its number of columns."""
        checks.require(x.dim() >= 2, f"x has shape {tuple(x.shape)}, but it needs 2 dimensions.")
        checks.limit_range("the last size of x", x.shape[-1], 0, MAX_INNER_SIZE)
        checks.limit(
            not integers.is_transposed(x) or min(x.shape[-2:]) <= 1,
            "x must not be a transposed view unless group_type is 2",
        )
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

    def multiply(self, x: Tensor, layer: Layer, token_scale: Tensor | None = None) -> Tensor:
        if self.dtype == torch.int32:  # no scale is applied
            return layer._replace(scale=None).apply(x).int()
        values = layer.apply(x, token_scale)
        if self.act_type:
            values = ACTIVATIONS[_ACT_TYPES[self.act_type]](values)
        if self.dtype == torch.int8:
            assert layer.scale is not None
            return integers.requantise(values, layer.scale)
        return values.to(self.dtype)


def _separate_inputs(x: list[Tensor], experts: _Experts, finish: _Finish) -> list[Tensor]:
    checks.require(
        len(x) == experts.count,
        f"x has {len(x)} tensors for {experts.count} weights. A single x needs a group_list.",
    )
    for index, matrix in enumerate(x):
        checks.limit_rank("x", matrix, *range(2, 7))
        finish.columns(matrix, experts[index])
    return [finish.multiply(matrix, experts[index]) for index, matrix in enumerate(x)]


def _one_width(widths: Sequence[int]) -> int:
    checks.require(
        all(width == widths[0] for width in widths),
        f"a single result needs weights with equally many columns, not {list(widths)}.",
    )
    return widths[0]


def _by_rows(
    x: list[Tensor],
    experts: _Experts,
    finish: _Finish,
    group_list: Tensor | list[int] | None,
    kind: int,
    token_scale: Tensor | None,
    joined: bool,
) -> list[Tensor]:
    if group_list is None and not joined:
        return _separate_inputs(x, experts, finish)
    for matrix in x:
        checks.require_rank("x", matrix, 2)
    sizes = [matrix.shape[0] for matrix in x]
    groups = None
    if group_list is not None:
        groups = row_groups.spans("group_list", group_list, kind, experts.count, sum(sizes))
    if groups is None or len(x) > 1:
        if groups is not None and checks.has_values(x[0]):
            listed = [rows.stop - rows.start for _, rows in groups]
            checks.require(listed == sizes, f"group_list gives {listed} rows, but x has {sizes}.")
        results = _separate_inputs(x, experts, finish)
        if joined:
            _one_width([result.shape[1] for result in results])
        return [torch.cat(results)] if joined else results

    widths = [finish.columns(x[0], experts[index]) for index in range(len(experts.layers))]
    if not joined:
        return [finish.multiply(x[0][rows], experts[index]) for index, rows in groups]
    out = x[0].new_zeros(sizes[0], _one_width(widths), dtype=finish.dtype)
    for index, rows in row_groups.occupied(groups):
        scales = None if token_scale is None else token_scale[rows]
        out[rows] = finish.multiply(x[0][rows], experts[index], scales)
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


def _by_k(
    x: list[Tensor], layers: list[Layer], group_list: Tensor | None, kind: int, joined: bool
) -> list[Tensor]:
    checks.require(len(x) == 1 and x[0].is_floating_point(), "group_type 2 takes one floating x.")
    checks.require_rank("x", x[0], 2)
    checks.limit(
        x[0].stride(0) == 1 or min(x[0].shape) <= 1, "x must be a transposed view for group_type 2"
    )
    for layer in layers:
        checks.require_rank("weight", layer.weight, 2)
        checks.limit_same_dtype(checks.FLOATS, x=x[0], weight=layer.weight)
        checks.require(all(t is None for t in layer[1:]), "group_type 2 takes no bias or scales.")
    edges = [0, *itertools.accumulate(layer.weight.shape[0] for layer in layers)]
    checks.require(
        edges[-1] == x[0].shape[1],
        f"weight has {edges[-1]} rows, but x has {x[0].shape[1]} columns.",
    )
    if joined:
        checks.require(
            len(layers) == 1 and group_list is not None,
            "group_type 2 with a single result needs a single weight and a group_list.",
        )
        assert group_list is not None
        return [_products_by_k(x[0], layers[0].weight, group_list, kind)]
    checks.require(group_list is None, "group_type 2 with separate results takes no group_list.")
    shares = zip(layers, itertools.pairwise(edges), strict=True)
    return [layer.apply(x[0][:, start:end]) for layer, (start, end) in shares]


def _prepare(
    x: list[Tensor], weight: list[Tensor], options: dict[str, Any]
) -> tuple[_Experts, _Finish, bool]:
    """Take from `options` what both overloads share. The last result is whether y is one tensor."""
    checks.require(x and weight, "x and weight each need at least one tensor.")
    checks.limit_range("the length of x", len(x), 1, _MAX_TENSORS)
    for name in _RESERVED:
        checks.require(not options.pop(name), f"{name} is reserved, and must be None.")
    split_item, act_type = options.pop("split_item") or 0, options.pop("act_type") or 0
    checks.require_choice("split_item", split_item, range(4))
    checks.require_choice("act_type", act_type, (0, *_ACT_TYPES))
    dtypes = (*RESULTS, torch.float32)
    dtype = dtype_codes.decode("output_dtype", options.pop("output_dtype"), dtypes, x[0].dtype)
    return _Experts(weight, options), _Finish(dtype, act_type), split_item >= 2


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
    missing="the transposed int4 layout that tuning_config[1] selects",
)
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    per_token_scale: list[Tensor] | None,
    group_list: Tensor | None,
    group_type: int | None,
    group_list_type: int | None,
    tuning_config: list[int] | None,
    **options: Any,
) -> list[Tensor]:
    choices = "-1 (no groups), 0 (groups of rows) or 2 (groups along k)"
    checks.require(group_type is not None, f"Requires manual passing group_type: {choices}.")
    checks.require(
        group_type in (_UNGROUPED, _BY_ROWS, _BY_K),
        f"group_type is {group_type}. The group type must be {choices}.",
    )
    kind = group_list_type or 0
    checks.require_choice("group_list_type", kind, range(3))
    checks.limit_dtype([torch.int64], group_list=group_list)
    check_tuning(tuning_config)
    experts, finish, joined = _prepare(x, weight, options)
    dtype_codes.refuse_overrides(**options)
    token_scale = None
    if per_token_scale:
        checks.require(
            len(per_token_scale) == len(x) == 1
            and group_list is not None
            and finish.dtype.is_floating_point
            and not x[0].is_floating_point(),
            "per_token_scale needs a single integer x, a group_list and floating output.",
        )
        token_scale = per_token_scale[0]
        checks.require_shape("per_token_scale", token_scale, x[0].shape[:1])
        checks.limit_dtype([torch.float32], per_token_scale=token_scale)

    if group_type == _BY_K:
        checks.require(not finish.act_type, "group_type 2 takes no act_type.")
        checks.limit_choice("output_dtype", finish.dtype, [x[0].dtype])
        return [y.to(finish.dtype) for y in _by_k(x, experts.layers, group_list, kind, joined)]
    if group_type == _UNGROUPED:
        checks.require(group_list is None, "group_type -1 takes no group_list.")
    checks.require(
        joined == (group_type == _BY_ROWS),
        "split_item must be 0 or 1 for group_type -1, and 2 or 3 for group_type 0.",
    )
    return _by_rows(x, experts, finish, group_list, kind, token_scale, joined)


def check_tuning(tuning_config: list[int] | None) -> None:
    """Its entries only steer the chip's tiling, except one that changes the weight's layout."""
    if tuning_config and tuning_config[1:2] == [1]:
        checks.absent("the transposed int4 layout that tuning_config[1] selects")


@operator(_schema(".List", "int[]", "ScalarType? output_dtype=None"))
def grouped_matmul_with_list(
    x: list[Tensor], weight: list[Tensor], *, group_list: list[int] | None, **options: Any
) -> list[Tensor]:
    """The older form: running totals on the host, and one weight for each group."""
    experts, finish, joined = _prepare(x, weight, options)
    checks.limit(not experts.is_stack, "a 3-D weight needs a tensor, not a list, as group_list")
    for name, value in options.items():
        checks.require(not value, f"{name} needs a tensor, not a list, as group_list.")
    return _by_rows(x, experts, finish, group_list or None, row_groups.TOTALS, None, joined)


_ADD_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, "
    "bool transpose_weight=False, int group_type=2, int? group_list_type=0"
)


@operator(f"npu_grouped_matmul_add(Tensor self, {_ADD_ARGUMENTS}) -> Tensor")
def grouped_matmul_add(
    total: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool,
    transpose_weight: bool,
    group_type: int,
    group_list_type: int | None,
) -> Tensor:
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
    return (total + products.view(total.shape)).to(total.dtype)


@operator(f"npu_grouped_matmul_add_(Tensor(a!) self, {_ADD_ARGUMENTS}) -> Tensor(a!)")
def grouped_matmul_add_(total: Tensor, **arguments: Any) -> Tensor:
    return total.copy_(grouped_matmul_add(total, **arguments))
