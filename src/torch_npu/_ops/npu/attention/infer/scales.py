"""Quantised queries, keys, values and results of the inference attention operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.npu.attention.infer.geometry import Geometry, to_bsnd
from torch_npu._ops.npu.attention.infer.masks import Sequence
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.quant.integers import quantise, scale_values

_BY_CHANNEL, _BY_TOKEN, _BY_HEAD, _BY_TOKEN_AND_HEAD, _BY_SLOT, _BY_SLOT_AND_HEAD = range(6)
_WHOLE_INT8 = ("dequant_scale1", "quant_scale1", "dequant_scale2")


class Dequantiser(NamedTuple):
    """Real keys or values are (stored + offset) * scale."""

    name: str
    scale: Tensor
    offset: Tensor | None
    mode: int

    def check(self, call: Any, geometry: Geometry, size: int) -> None:
        scale, heads, batch = self.scale, geometry.kv_heads, geometry.batch
        checks.require_shape(self.name.replace("scale", "offset"), self.offset, scale.shape)
        if self.mode == _BY_CHANNEL:
            checks.require(
                scale.numel() in (1, heads * size),
                f"{self.name} has {scale.numel()} values, but it must have 1 or {heads * size}.",
            )
        elif self.mode == _BY_HEAD:
            checks.require_shape(self.name, scale, (heads,))
        elif self.mode in (_BY_TOKEN, _BY_TOKEN_AND_HEAD):
            rows = len(call.actual_seq_lengths) if geometry.packed else batch
            by_token = [(rows, None), (1, rows, None)]
            shapes = by_token if self.mode == _BY_TOKEN else [(rows, heads, None)]
            checks.require_shape(self.name, scale, *shapes)
        else:
            checks.require(geometry.paged, f"{self.name} is paged, so it needs block_table.")
            middle = () if self.mode == _BY_SLOT else (heads,)
            checks.require_shape(self.name, scale, (len(call.key), *middle, call.block_size))
        narrow = self.mode in (_BY_CHANNEL, _BY_HEAD) and call.query.dtype != torch.int8
        checks.limit_dtype([call.query.dtype if narrow else torch.float32], **{self.name: scale})

    def apply(self, stored: Tensor, call: Any, geometry: Geometry, sequence: Sequence) -> Tensor:
        """`stored` is one sequence's (tokens, heads, size)."""
        first = 0 if geometry.packed else sequence.keys.start

        def spread(table: Tensor) -> Tensor:
            if self.mode in (_BY_CHANNEL, _BY_HEAD):
                return table.reshape(min(table.numel(), geometry.kv_heads), -1)
            if self.mode in (_BY_SLOT, _BY_SLOT_AND_HEAD):
                blocks = call.block_table[sequence.number]
                return pages.read(table.movedim(-1, 1)[..., None], blocks, len(stored))[..., None]
            if self.mode == _BY_TOKEN:
                table = table.reshape(-1, 1, table.shape[-1])
            part = table[sequence.number, :, first : first + len(stored)].T
            checks.require(len(part) == len(stored), f"{self.name} covers too few tokens.")
            return part[..., None]

        real = wide(stored) if self.offset is None else wide(stored) + spread(self.offset)
        return real * spread(self.scale)


def dequantisers(call: Any, geometry: Geometry) -> list[Dequantiser]:
    """One for keys and one for values, or none."""
    for kind in ("scale", "offset"):
        checks.require(
            (getattr(call, f"key_antiquant_{kind}") is None)
            == (getattr(call, f"value_antiquant_{kind}") is None),
            f"key_antiquant_{kind} and value_antiquant_{kind} go together.",
        )
    found = []
    if call.key_antiquant_scale is not None:
        modes = call.key_antiquant_mode, call.value_antiquant_mode
        for side, mode in zip(("key", "value"), modes, strict=True):
            name = f"{side}_antiquant_"
            checks.require_choice(name + "mode", mode, range(6))
            checks.limit_choice(name + "mode", mode, range(6 if geometry.tokens == 1 else 2))
            scale, offset = getattr(call, name + "scale"), getattr(call, name + "offset")
            found.append(Dequantiser(name + "scale", scale, offset, mode))
        checks.limit(
            modes[0] == modes[1] or modes == (0, 1),
            f"key_antiquant_mode and value_antiquant_mode are {modes}, but they must be equal or "
            "(0, 1)",
        )
    elif (both := call.antiquant_scale) is not None:
        checks.require_choice("antiquant_mode", call.antiquant_mode, (0, 1))
        checks.require(both.shape[:1] == (2,), "antiquant_scale must have a first size of 2.")
        checks.require_shape("antiquant_offset", call.antiquant_offset, both.shape)
        offsets = (None, None) if call.antiquant_offset is None else call.antiquant_offset
        found = [
            Dequantiser("antiquant_scale", scale, offset, call.antiquant_mode)
            for scale, offset in zip(both, offsets, strict=True)
        ]
    else:
        checks.require(
            call.antiquant_offset is None and call.key_antiquant_offset is None,
            "an offset for key and value needs their scales.",
        )
    for dequantiser, size in zip(found, (geometry.size, geometry.value_size), strict=False):
        dequantiser.check(call, geometry, size)
    _check_what_is_quantised(call, geometry, bool(found))
    return found


def _check_what_is_quantised(call: Any, geometry: Geometry, has_kv_scales: bool) -> None:
    whole = [getattr(call, name) for name in _WHOLE_INT8]
    given = [scale is not None for scale in whole]
    names = "dequant_scale1, quant_scale1 and dequant_scale2"
    if call.query.dtype != torch.int8:
        checks.require(not any(given), f"{names} are for an int8 query.")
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
            call.key_antiquant_scale.numel() == 1 and call.key_antiquant_offset is None,
            "with an int8 query, key_antiquant_scale must be one number, with no offset.",
        )
        checks.limit(geometry.latent, "an int8 query needs query_rope")
        checks.limit_dtype([torch.float32], dequant_scale_query=call.dequant_scale_query)
        query_scales(call, geometry)
    else:
        wanted = "dequant_scale_query" if call.query_quant_mode is not None else names
        checks.require(all(given) and not has_kv_scales, f"an int8 query needs {wanted}.")
        for name, scale in zip(_WHOLE_INT8, whole, strict=True):
            checks.require(scale.numel() == 1, f"{name} must be one number.")
            checks.limit_dtype([torch.float32, torch.uint64, torch.int64], **{name: scale})
        checks.limit(
            not (geometry.decoding or geometry.paged or geometry.packed),
            "an int8 query needs more than one token, a batched layout and no block_table",
        )


def query_scales(call: Any, geometry: Geometry) -> Tensor:
    """(batch, tokens, heads, 1), from a tensor in the query's layout."""
    scales, query = call.dequant_scale_query, call.query
    shape = (*query.shape[:-1], geometry.heads if geometry.layout == "BSH" else 1)
    checks.require(
        scales.numel() == geometry.batch * geometry.tokens * geometry.heads,
        f"dequant_scale_query has shape {tuple(scales.shape)}, but it must have a value for each "
        "token and head.",
    )
    return to_bsnd("dequant_scale_query", scales.reshape(shape), geometry.layout, geometry.heads)


def whole_int8_factors(call: Any) -> tuple[float, float]:
    """What to multiply the scores and the result by."""
    if call.dequant_scale1 is None:
        return 1.0, 1.0
    scores, weights, result = (float(scale_values(getattr(call, name))) for name in _WHOLE_INT8)
    return scores, weights * result


def check_result_scale(call: Any, geometry: Geometry) -> None:
    scale, offset = call.quant_scale2, call.quant_offset2
    if scale is None:
        checks.require(offset is None, "quant_offset2 needs quant_scale2.")
        return
    channels = geometry.heads * geometry.value_size
    checks.require(
        scale.numel() in (1, channels),
        f"quant_scale2 has {scale.numel()} values, but it must have 1 or {channels}.",
    )
    checks.require_shape("quant_offset2", offset, scale.shape)
    allowed = [torch.float32, *{torch.bfloat16} & {call.query.dtype}]
    checks.limit_same_dtype(allowed, quant_scale2=scale, quant_offset2=offset)


def quantise_result(result: Tensor, call: Any) -> Tensor:
    scale, offset = call.quant_scale2, call.quant_offset2
    if scale is None:
        return result
    shape = result.shape[1:] if scale.numel() > 1 else ()
    return quantise(
        result * scale.reshape(shape) + (0 if offset is None else offset.reshape(shape))
    )
