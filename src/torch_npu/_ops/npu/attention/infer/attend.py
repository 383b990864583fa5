"""The computation behind the fused, prompt and incremental inference attention operators."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._ops.define import checks, memo, wide
from torch_npu._ops.npu.attention import core, layouts
from torch_npu._ops.npu.attention.infer import masks, scales, steps
from torch_npu._ops.npu.attention.infer.call import Call
from torch_npu._ops.npu.cache.latent import HEAD_COUNTS
from torch_npu._ops.npu.quant.integers import unpack_int4

_Reader = Callable[[int, layouts.Span], Tensor]  # gives a sequence's keys or values, by head
_last_step = memo.LastCall[steps.Step]()


def infer(call: Call) -> tuple[Tensor, Tensor]:
    outline = memo.outline([type(call).__name__, *vars(call).values()]) if call.paged else None
    if step := _last_step.recall(outline):
        masks.check_values(call)
        if (out := step.run(call)) is not None:
            return out, call.query.new_empty(0, dtype=torch.float32)

    result, lse = call.blank_results()
    _check_shapes(call)
    _check_limits(call)
    masks.check(call)
    if call.is_fused:
        _check_reported_faults(call)
    scales.check_result_scale(call)
    dequantisers = scales.dequantisers(call)
    if not checks.has_values(call.query) or result.numel() == 0:
        return result, lse

    query, prefix, spans = _queries(call), _prefix_length(call), masks.find_spans(call)
    patterns = list(masks.patterns(call, spans, prefix))
    if not dequantisers and steps.may_suit(call) and (step := steps.plan(call, spans, patterns)):
        _last_step.keep(outline, step)
        if (out := step.run(call)) is not None:
            return out, lse

    score_factor, result_factor = scales.whole_int8_factors(call)
    layout, lse_layout = call.result_layouts
    results = layouts.by_head("the result", result, layout, call.num_heads)
    keys = _reader(call, "key", call.key, call.key_shared_prefix, prefix)
    values = _reader(call, "value", call.value, call.value_shared_prefix, prefix)
    ropes = None if call.key_rope is None else _reader(call, "key_rope", call.key_rope, None, 0)
    for i, (span, pattern) in enumerate(zip(spans, patterns, strict=True)):
        k, v = layouts.with_rope(keys(i, span), ropes(i, span) if ropes else None), values(i, span)
        if dequantisers:
            k, v = dequantisers[0].apply(k, call, i, span), dequantisers[1].apply(v, call, i, span)
        pattern = pattern._replace(scale=call.scale * score_factor, sink=call.learnable_sink)
        found = core.forward(span.queries(query), k, v, pattern)
        span.queries(results).copy_(scales.quantise_result(found.out.mul_(result_factor), call))
        if call.softmax_lse_flag:
            span.queries(layouts.by_head("lse", lse, lse_layout)).copy_(found.log_total(math.inf))
    return result, lse


def _queries(call: Call) -> Tensor:
    query = call.q
    if call.query_rope is not None:
        rope = layouts.by_head("query_rope", call.query_rope, call.layout, call.num_heads)
        query = layouts.with_rope(query, rope)
    if call.dequant_scale_query is not None:  # the MLA prologs divide the rope part by it too
        query = wide(query) * scales.query_scales(call, call.dequant_scale_query)
    return query


def _reader(call: Call, name: str, own: Tensor, shared: Tensor | None, prefix: int) -> _Reader:
    view, table = call.keys_view(name, own), call.block_table

    def read(number: int, span: layouts.Span) -> Tensor:
        if table is not None:
            return unpack_int4(layouts.from_pages(view, table[number], span.size[1], call.kv_heads))
        tokens = view[span.batches, span.columns]
        if shared is not None:
            tokens = torch.cat([call.keys_view(name, shared)[:, :prefix], tokens], 1)
        return unpack_int4(tokens).transpose(1, 2)

    return read


def _prefix_length(call: Call) -> int:
    if call.key_shared_prefix is None:
        return 0
    room = call.keys_view("key_shared_prefix", call.key_shared_prefix).shape[1]
    lengths = call.actual_shared_prefix_len or [room]
    checks.require(
        len(lengths) == 1 and 0 <= lengths[0] <= room,
        f"actual_shared_prefix_len is {lengths}, but it must be one number from 0 to {room}.",
    )
    return lengths[0]


def _check_shapes(call: Call) -> None:
    key = call.keys_view("key", call.key)
    prefixes = call.key_shared_prefix, call.value_shared_prefix
    checks.require_together(query_rope=call.query_rope, key_rope=call.key_rope)
    checks.require_together(key_shared_prefix=prefixes[0], value_shared_prefix=prefixes[1])
    for name, tensor in ("value", call.value), ("key_rope", call.key_rope):
        if tensor is not None:
            checks.require(
                call.keys_view(name, tensor).shape[:2] == key.shape[:2],
                f"{name} has shape {tuple(tensor.shape)}, which does not hold the same tokens as "
                f"key's {tuple(call.key.shape)}.",
            )
    if call.paged:
        checks.require_choice("block_size, like that of key,", call.block_size, [key.shape[1]])
    else:
        checks.require_choice("the batch size of key", key.shape[0], [call.batch])
    size = call.head_size("key", call.key)
    checks.require(size == call.size, f"key has heads of size {size}, but query has {call.size}.")
    if call.query_rope is not None and call.key_rope is not None:
        width = call.head_size("key_rope", call.key_rope)
        shape = layouts.shape_in(call.layout, (*call.q.shape[:3], width))
        checks.require_shape("query_rope", call.query_rope, shape)
        checks.limit_choice("the head size of query_rope", width, [64])
    if prefixes[0] is not None and prefixes[1] is not None:
        checks.require(
            not (call.paged or call.packed or call.latent),
            "key_shared_prefix cannot go with block_table, query_rope or a packed layout.",
        )
        tokens = call.keys_view("key_shared_prefix", prefixes[0]).shape[1]
        for name, own, given in ("key", call.key, prefixes[0]), ("value", call.value, prefixes[1]):
            own, shared = call.keys_view(name, own), call.keys_view(f"{name}_shared_prefix", given)
            checks.require(
                shared.shape == (1, tokens, *own.shape[2:]) and shared.dtype == own.dtype,
                f"{name}_shared_prefix must be like {name}, with a batch of 1 and {tokens} tokens.",
            )
    checks.require_shape("learnable_sink", call.learnable_sink, (call.num_heads,))


def _check_limits(call: Call) -> None:
    checks.limit_dtype([*checks.HALVES, torch.int8], query=call.query)
    stored = [torch.int8] if call.query.dtype == torch.int8 else [torch.int8, torch.int32]
    checks.limit_same_dtype([call.query.dtype, *stored], key=call.key, value=call.value)
    checks.limit_choice("inner_precise", call.inner_precise, range(2 if call.decoding else 4))
    checks.limit_range("num_heads", call.num_heads, 1, 256)
    checks.limit_range("the head size of query", call.size, 0, 512)
    checks.limit_range("the head size of value", call.value_size, 0, call.size)
    if not call.packed:
        aligned = call.decoding or call.size * call.query.itemsize % 32 == 0
        checks.limit_range("the batch size", call.batch, 0, 65536 if aligned else 128)
    if call.key.dtype == torch.int32:
        checks.limit_multiple("the head size of an int4 key", call.size, 64)
    elif call.key.dtype == torch.int8 and not call.decoding:
        checks.limit_multiple("the head size of an int8 key", call.size, 32)
    if call.latent:
        _check_latent_limits(call)
    else:
        checks.limit(call.sparse_mode != 9 or call.key.dim() == 5, "sparse_mode 9 needs query_rope")
        group = call.num_heads // call.kv_heads
        checks.limit_range("num_heads / num_key_value_heads", group, 1, 64)
    if call.paged:
        _check_page_limits(call)
    elif call.decoding:
        length = call.keys_view("key", call.key).shape[1]
        checks.limit_range("the number of tokens in key", length, 0, 262144)
    if call.learnable_sink is not None:
        checks.limit_dtype([torch.bfloat16], learnable_sink=call.learnable_sink)
        checks.limit(
            call.packed and call.value_size <= 128 and call.key.is_floating_point(),
            "learnable_sink needs a packed layout, floating keys and a head size up to 128",
        )


def _check_reported_faults(call: Call) -> None:
    if call.packed and not call.latent and call.size > 256:
        message = f"In a packed layout, heads of size {call.size} need query_rope and key_rope."
        rules.breaks("infer-attention-wide-heads", message)
    if not checks.has_values(call.query):  # strides in tracing are not the chip's
        return
    for name in ("key", "value", "key_rope") if call.packed and not call.paged else ():
        if (tensor := getattr(call, name)) is not None and not tensor.is_contiguous():
            rules.breaks("infer-attention-strided-keys", f"{name} is not contiguous.")
    mask = call.atten_mask
    is_one_row = mask is not None and mask.shape[:-1] == (1, 1, 1) and mask.dtype == torch.bool
    if is_one_row and call.paged and call.decoding and call.sparse_mode == 0:
        assert mask is not None
        if rules.holds("infer-attention-long-mask") and mask[..., 512:].any():
            message = "With a paged cache, the chip disregards this atten_mask past key 512."
            rules.breaks("infer-attention-long-mask", message)


def _check_latent_limits(call: Call) -> None:
    rope_dtype = torch.bfloat16 if call.query.dtype == torch.int8 else call.query.dtype
    checks.limit_dtype([rope_dtype], query_rope=call.query_rope, key_rope=call.key_rope)
    checks.limit_choice("with query_rope, the head size of query", call.size, (128, 512))
    checks.limit(call.pse_shift is None, "pse_shift cannot go with query_rope")
    checks.require(
        call.key.dtype == call.query.dtype, "with query_rope, key must have the dtype of query."
    )
    if call.size == 512:
        checks.limit_choice("with a head size of 512, num_heads", call.num_heads, HEAD_COUNTS)
        checks.limit_choice("with a head size of 512, num_key_value_heads", call.kv_heads, [1])
        checks.limit_choice("with a head size of 512, sparse_mode", call.sparse_mode, (0, 3, 4, 9))


def _check_page_limits(call: Call) -> None:
    if call.packed or call.latent:
        factor, largest = 16, 1024
    elif call.decoding:
        factor, largest = 32 if call.key.dtype == torch.int8 else 16, 512
    else:
        factor, largest = 128, 512
    checks.limit_multiple("block_size", call.block_size, factor)
    checks.limit_range("block_size", call.block_size, factor, largest)
    checks.limit(call.key.dtype != torch.int32, "an int4 key cannot go with block_table")
    if call.key.dim() == 3:
        checks.limit_range("the last size of a paged key", call.key.shape[2], 1, 65535)
    checks.limit(
        call.key.dim() != 4 or call.latent or call.layout not in ("BSH", "BSND"),
        f"with input_layout {call.input_layout!r}, a paged key must be (blocks, block_size, "
        "heads * size)",
    )
