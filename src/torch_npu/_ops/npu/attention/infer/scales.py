"""Quantised queries, keys, values and results of the inference attention operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks, wide
from torch_npu._ops.npu.attention import layouts
from torch_npu._ops.npu.attention.infer.call import Call
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.quant.integers import quantise, scale_values

_BY_CHANNEL, _BY_TOKEN, _BY_HEAD, _BY_TOKEN_AND_HEAD, _BY_SLOT, _BY_SLOT_AND_HEAD = range(6)


class Dequantiser(NamedTuple):
    """Real keys or values are (stored + offset) * scale."""

    name: str
    scale: Tensor
    offset: Tensor | None
    mode: int

    def check(self, call: Call, size: int) -> None:
        scale, heads, rows = self.scale, call.kv_heads, call.sequence_count
        checks.require_shape(self.name.replace("scale", "offset"), self.offset, scale.shape)
        if self.mode == _BY_CHANNEL:
            _require_count(self.name, scale, 1, heads * size)
        elif self.mode == _BY_HEAD:
            checks.require_shape(self.name, scale, (heads,))
        elif self.mode in (_BY_TOKEN, _BY_TOKEN_AND_HEAD):
            by_token = [(rows, None), (1, rows, None)]
            shapes = by_token if self.mode == _BY_TOKEN else [(rows, heads, None)]
            checks.require_shape(self.name, scale, *shapes)
        else:
            checks.require(call.paged, f"{self.name} is paged, so it needs block_table.")
            middle = () if self.mode == _BY_SLOT else (heads,)
            checks.require_shape(self.name, scale, (len(call.key), *middle, call.block_size))
        narrow = self.mode in (_BY_CHANNEL, _BY_HEAD) and call.query.dtype != torch.int8
        checks.limit_dtype([call.query.dtype if narrow else torch.float32], **{self.name: scale})

    def apply(self, stored: Tensor, call: Call, number: int, span: layouts.Span) -> Tensor:
        """`stored` is one sequence's, by head."""
        first, length = 0 if call.packed else span.columns.start, stored.shape[2]

        def spread(table: Tensor) -> Tensor:
            if self.mode in (_BY_CHANNEL, _BY_HEAD):
                return table.reshape(min(table.numel(), call.kv_heads), 1, -1)
            if call.block_table is not None and self.mode in (_BY_SLOT, _BY_SLOT_AND_HEAD):
                blocks = call.block_table[number]
                return pages.read(table.movedim(-1, 1)[..., None], blocks, length).T[..., None]
            if self.mode == _BY_TOKEN:
                table = table.reshape(-1, 1, table.shape[-1])
            part = table[number, :, first : first + length, None]
            checks.require(part.shape[1] == length, f"{self.name} covers too few tokens.")
            return part

        real = wide(stored) if self.offset is None else wide(stored) + spread(self.offset)
        return real * spread(self.scale)


def dequantisers(call: Call) -> list[Dequantiser]:
    """One for keys and one for values, or none."""
    scales = call.key_antiquant_scale, call.value_antiquant_scale
    offsets = call.key_antiquant_offset, call.value_antiquant_offset
    checks.require_together(key_antiquant_scale=scales[0], value_antiquant_scale=scales[1])
    checks.require_together(key_antiquant_offset=offsets[0], value_antiquant_offset=offsets[1])
    found = []
    if scales[0] is not None and scales[1] is not None:
        modes = call.key_antiquant_mode, call.value_antiquant_mode
        for i, (side, scale) in enumerate([("key", scales[0]), ("value", scales[1])]):
            name = f"{side}_antiquant_"
            checks.require_choice(name + "mode", modes[i], range(6))
            checks.limit_choice(name + "mode", modes[i], range(6 if call.tokens == 1 else 2))
            found.append(Dequantiser(name + "scale", scale, offsets[i], modes[i]))
        pairs = [(0, 1), (modes[0], modes[0])]
        checks.limit_choice("(key_antiquant_mode, value_antiquant_mode)", modes, pairs)
    elif (both := call.antiquant_scale) is not None:
        checks.require_choice("antiquant_mode", call.antiquant_mode, (0, 1))
        checks.require(both.shape[:1] == (2,), "antiquant_scale must have a first size of 2.")
        checks.require_shape("antiquant_offset", call.antiquant_offset, both.shape)
        for i, scale in enumerate(both):
            offset = None if call.antiquant_offset is None else call.antiquant_offset[i]
            found.append(Dequantiser("antiquant_scale", scale, offset, call.antiquant_mode))
    else:
        unused = call.antiquant_offset is None and offsets[0] is None
        checks.require(unused, "an offset for key and value needs their scales.")
    for dequantiser, size in zip(found, (call.size, call.value_size), strict=False):
        dequantiser.check(call, size)
    _check_what_is_quantised(call, bool(found))
    return found


def _whole_int8(call: Call) -> dict[str, Tensor]:
    """Those that were given, of the scales for a call that is all in int8."""
    scales = {"dequant_scale1": call.dequant_scale1, "quant_scale1": call.quant_scale1}
    scales["dequant_scale2"] = call.dequant_scale2
    return {name: scale for name, scale in scales.items() if scale is not None}


def _check_what_is_quantised(call: Call, has_kv_scales: bool) -> None:
    whole, key_scale = _whole_int8(call), call.key_antiquant_scale
    names = "dequant_scale1, quant_scale1 and dequant_scale2"
    if call.query.dtype != torch.int8:
        checks.require(not whole, f"{names} are for an int8 query.")
        checks.require(
            call.dequant_scale_query is None, "dequant_scale_query is for an int8 query."
        )
        checks.require(
            has_kv_scales != call.key.is_floating_point(),
            f"key has dtype {call.key.dtype}, but dequantisation scales must be given for integer "
            "keys and values, and only for them.",
        )
    elif call.dequant_scale_query is not None:
        checks.require(has_kv_scales, "dequant_scale_query needs key_antiquant_scale.")
        checks.require_choice("query_quant_mode", call.query_quant_mode, [3])
        checks.require(
            key_scale is not None and key_scale.numel() == 1 and call.key_antiquant_offset is None,
            "with an int8 query, key_antiquant_scale must be one number, with no offset.",
        )
        checks.limit(call.latent, "an int8 query needs query_rope")
        checks.limit_dtype([torch.float32], dequant_scale_query=call.dequant_scale_query)
        query_scales(call, call.dequant_scale_query)
    else:
        wanted = "dequant_scale_query" if call.query_quant_mode is not None else names
        checks.require(len(whole) == 3 and not has_kv_scales, f"an int8 query needs {wanted}.")
        for name, scale in whole.items():
            _require_count(name, scale, 1)
            checks.limit_dtype([torch.float32, torch.uint64, torch.int64], **{name: scale})
        checks.limit(
            not (call.decoding or call.paged or call.packed),
            "an int8 query needs more than one token, a batched layout and no block_table",
        )


def query_scales(call: Call, scales: Tensor) -> Tensor:
    """By head, from a tensor in the query's layout."""
    shape = (*call.query.shape[:-1], call.num_heads if call.layout == "BSH" else 1)
    _require_count("dequant_scale_query", scales, call.batch * call.tokens * call.num_heads)
    return layouts.by_head("", scales.reshape(shape), call.layout, call.num_heads)


def whole_int8_factors(call: Call) -> tuple[float, float]:
    """What to multiply the scores and the result by."""
    if call.dequant_scale1 is None:
        return 1.0, 1.0
    scores, weights, result = (float(scale_values(x)) for x in _whole_int8(call).values())
    return scores, weights * result


def check_result_scale(call: Call) -> None:
    scale, offset = call.quant_scale2, call.quant_offset2
    if scale is None:
        checks.require(offset is None, "quant_offset2 needs quant_scale2.")
        return
    _require_count("quant_scale2", scale, 1, call.num_heads * call.value_size)
    checks.require_shape("quant_offset2", offset, scale.shape)
    allowed = [torch.float32, *{torch.bfloat16} & {call.query.dtype}]
    checks.limit_same_dtype(allowed, quant_scale2=scale, quant_offset2=offset)


def quantise_result(result: Tensor, call: Call) -> Tensor:
    scale, offset = call.quant_scale2, call.quant_offset2
    if scale is None:
        return result
    shape = (call.num_heads, 1, -1) if scale.numel() > 1 else ()
    shift = 0 if offset is None else offset.reshape(shape)
    return quantise(result * scale.reshape(shape) + shift)


def _require_count(name: str, scale: Tensor, *counts: int) -> None:
    checks.require_choice(f"the number of values in {name}", scale.numel(), counts)
