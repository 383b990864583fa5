"""ATB's attention for prompts, whose sequences are packed end to end."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.atb import top_level_operator
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.attention.atb import batches

_QKV = "Tensor query, Tensor key, Tensor value"
_SIZES = "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads"
_LEFT_ALIGNED = "mask_type 6, the left-aligned ALiBi mask,"


def _self_attention(
    *, mask_type: int, mask: Tensor | None = None, slopes: Tensor | None = None, **given: Any
) -> Tensor:
    heads = given["num_heads"]
    kv_heads = core.check_heads(("num_heads", heads), ("num_kv_heads", given["num_kv_heads"]))
    query = batches.by_head("query", given["query"], heads)
    key, value = (batches.by_head(name, given[name], kv_heads) for name in ("key", "value"))
    batches.require_query_size(query, "key", key.shape[-1])
    checks.require_shape("value", value, (key.shape[0], kv_heads, None))
    checks.limit_same_dtype(checks.HALVES, query=query, key=key, value=value, mask=mask)
    checks.limit_range("the head size of query", query.shape[-1], 1, 576)
    checks.limit_range("the head size of value", value.shape[-1], 1, 576)
    lengths = batches.lengths_of("seq_len", given["seq_len"])
    if mask_type == 0:
        checks.require(mask is None and slopes is None, "mask_type 0 takes no mask or slopes.")
        masking: batches.Masking = batches.unmasked
    elif mask_type in (batches.NORM, batches.ALIBI):
        checks.require(slopes is None, "slopes is only for the compressed ALiBi masks.")
        masking = _whole_mask(mask_type, mask, len(lengths), heads)
    else:
        masking = batches.compressed(mask_type, mask, slopes, heads)

    def keys() -> Any:
        for span in core.spans("seq_len", lengths, len(key)):
            yield key[span], value[span]

    result, _ = batches.attend(
        query, ("seq_len", lengths), keys(), value.shape[-1], given["scale_value"], masking
    )
    return batches.fill("out", given["out"], result, query.dtype)


def _whole_mask(kind: int, mask: Tensor | None, batch: int, heads: int) -> batches.Masking:
    checks.require(mask is not None, f"mask_type {kind} needs mask.")
    assert mask is not None
    square = (None, None)
    if kind == batches.ALIBI:
        shapes = [(heads, *square), (batch, heads, *square), (1, heads, *square)]
    else:
        shapes = [(first, *one, *square) for first in (batch, 1) for one in ((), (1,))]
    checks.require_shape("mask", mask, square, *shapes)
    by_sequence = mask.dim() == 4 or (mask.dim() == 3 and kind == batches.NORM)
    table = mask if by_sequence else mask[None]
    if kind == batches.NORM and mask.dtype == torch.bfloat16:
        # The chip multiplies this kind by a huge negative number, where it adds the others.
        if checks.has_values(mask) and (mask < 0).any():
            checks.relies_on(False, "a bfloat16 mask must hold 1 for a hidden key, not a negative")
        table = table != 0
    return lambda number, *sizes: batches.bias(table[number if len(table) > 1 else 0], *sizes)


@top_level_operator(
    f"_npu_flash_attention({_QKV}, Tensor mask, {_SIZES}, Tensor(a!) out) -> ()",
    host_arguments=["seq_len"],
)
def flash_attention(**given: Any) -> None:
    _self_attention(**given, mask_type=batches.NORM)


@operator(
    f"atb::_npu_flash_attention_v2.out({_QKV}, SymInt[] seq_len, *, Tensor? mask=None, "
    "Tensor? slopes=None, int kernel_type=0, int mask_type=2, float scale_value=1, "
    "int num_heads=0, int num_kv_heads=0, Tensor(a!) out) -> Tensor(a!)",
    missing=f"{_LEFT_ALIGNED} and {batches.ALIBI_BY_HEAD}",
)
def flash_attention_v2(*, kernel_type: int, **given: Any) -> Tensor:
    checks.require_choice("kernel_type", kernel_type, (0, 1))
    checks.require_choice("mask_type", given["mask_type"], (0, 1, 2, 4, 5, 6))
    if given["mask_type"] == 6:
        checks.absent(_LEFT_ALIGNED)
    return _self_attention(**given)


@top_level_operator(
    f"_npu_flash_attention_v3({_QKV}, Tensor mask, {_SIZES}, *, int? mask_type=3, "
    "Tensor(a!) out) -> ()",
    host_arguments=["seq_len"],
)
def flash_attention_v3(*, mask_type: int | None, **given: Any) -> None:
    checks.require_choice("mask_type", mask_type, (batches.NORM_COMPRESS, None))
    _self_attention(**given, mask_type=batches.NORM_COMPRESS)


@top_level_operator(
    f"_npu_flash_attention_unpad({_QKV}, {_SIZES}, Tensor(a!) out) -> ()",
    host_arguments=["seq_len"],
)
@top_level_operator(
    f"_npu_flash_attention_unpad_v2({_QKV}, {_SIZES}, *, int? kernel_type=0, Tensor(a!) out) -> ()",
    host_arguments=["seq_len"],
)
def flash_attention_unpad(*, kernel_type: int | None = None, **given: Any) -> None:
    checks.require_choice("kernel_type", kernel_type, (0, 2, None))
    _self_attention(**given, mask_type=0)
