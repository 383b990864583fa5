"""The computation behind the fused, prompt and incremental inference attention operators.

`call` holds the arguments under the names that `npu_fused_infer_attention_score` gives them.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks
from torch_npu._ops.define.precision import wide
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.attention.infer import masks as infer_masks
from torch_npu._ops.npu.attention.infer import scales as infer_scales
from torch_npu._ops.npu.attention.infer.geometry import Geometry, to_bsnd
from torch_npu._ops.npu.cache import pages
from torch_npu._ops.npu.cache.latent import HEAD_COUNTS
from torch_npu._ops.npu.quant.integers import unpack_int4


def infer(call: Any) -> tuple[Tensor, Tensor]:
    geometry = Geometry(call)
    _check_shapes(call, geometry)
    _check_limits(call, geometry)
    infer_masks.check(call, geometry)
    infer_scales.check_result_scale(call, geometry)
    dequantisers = infer_scales.dequantisers(call, geometry)
    result, lse = geometry.blank_results(call)
    if not checks.has_values(call.query) or result.numel() == 0:
        return result, lse

    query = _queries(call, geometry)
    prefix = _prefix_length(call, geometry)
    sequences = infer_masks.sequences(call, geometry, geometry.keys_view("key", call.key).shape[1])
    visibilities = infer_masks.visibilities(call, geometry, sequences, prefix)
    score_factor, result_factor = infer_scales.whole_int8_factors(call)
    results = to_bsnd("the result", result, geometry.result_layout, geometry.heads)
    for sequence, visibility in zip(sequences, visibilities, strict=True):
        key, value = (_keys(call, geometry, name, sequence, prefix) for name in ("key", "value"))
        if geometry.latent:
            key = torch.cat([wide(key), wide(_keys(call, geometry, "key_rope", sequence, 0))], -1)
        if dequantisers:
            key = dequantisers[0].apply(key, call, geometry, sequence)
            value = dequantisers[1].apply(value, call, geometry, sequence)
        where = sequence.row, sequence.queries
        mixed, logs = core.attend(
            query[where], key, value, call.scale * score_factor, visibility, call.learnable_sink
        )
        results[where] = infer_scales.quantise_result(mixed * result_factor, call)
        if call.softmax_lse_flag:
            lses = to_bsnd("softmax_lse", lse, geometry.lse_layout, geometry.heads)
            lses[where] = logs.masked_fill(logs == -torch.inf, torch.inf)[..., None]
    return result, lse


def _queries(call: Any, geometry: Geometry) -> Tensor:
    query = to_bsnd("query", call.query, geometry.layout, geometry.heads)
    if geometry.latent:
        rope = to_bsnd("query_rope", call.query_rope, geometry.layout, geometry.heads)
        query = torch.cat([wide(query), wide(rope)], -1)
    if call.dequant_scale_query is not None:  # the MLA prologs divide the rope part by it too
        query = query * infer_scales.query_scales(call, geometry)
    return query


def _keys(
    call: Any, geometry: Geometry, name: str, sequence: infer_masks.Sequence, prefix: int
) -> Tensor:
    """One sequence's (tokens, heads, size) from the argument `name`."""
    view = geometry.keys_view(name, getattr(call, name))
    if geometry.paged:
        tokens = pages.read(view, call.block_table[sequence.number], sequence.keys.stop)
        tokens = tokens.unflatten(1, (geometry.kv_heads, -1))
    else:
        tokens = view[sequence.row, sequence.keys]
    if prefix:
        shared = geometry.keys_view(name, getattr(call, f"{name}_shared_prefix"))
        tokens = torch.cat([shared[0, :prefix], tokens])
    return unpack_int4(tokens)


def _prefix_length(call: Any, geometry: Geometry) -> int:
    if call.key_shared_prefix is None:
        return 0
    room = geometry.keys_view("key_shared_prefix", call.key_shared_prefix).shape[1]
    lengths = call.actual_shared_prefix_len or [room]
    checks.require(
        len(lengths) == 1 and 0 <= lengths[0] <= room,
        f"actual_shared_prefix_len is {lengths}, but it must be one number from 0 to {room}.",
    )
    return lengths[0]


def _check_shapes(call: Any, geometry: Geometry) -> None:
    key = geometry.keys_view("key", call.key)
    for first, second in [("query_rope", "key_rope"), ("key_shared_prefix", "value_shared_prefix")]:
        together = (getattr(call, first) is None) == (getattr(call, second) is None)
        checks.require(together, f"{first} and {second} go together.")
    for name in ("value", "key_rope"):
        if (tensor := getattr(call, name)) is not None:
            checks.require(
                geometry.keys_view(name, tensor).shape[:2] == key.shape[:2],
                f"{name} has shape {tuple(tensor.shape)}, which does not hold the same tokens as "
                f"key's {tuple(call.key.shape)}.",
            )
    if geometry.paged:
        checks.require(
            call.block_size == key.shape[1],
            f"block_size is {call.block_size}, but key, of shape {tuple(call.key.shape)}, has "
            f"blocks of {key.shape[1]} tokens.",
        )
    else:
        checks.require(
            key.shape[0] == geometry.batch,
            f"key has a batch of {key.shape[0]}, but query has {geometry.batch}.",
        )
    size = geometry.head_size("key", call.key)
    checks.require(
        size == geometry.size, f"key has heads of size {size}, but query has {geometry.size}."
    )
    if geometry.latent:
        rope = to_bsnd("query_rope", call.query_rope, geometry.layout, geometry.heads)
        wanted = (geometry.batch, geometry.tokens, geometry.head_size("key_rope", call.key_rope))
        checks.require(
            (*rope.shape[:2], rope.shape[3]) == wanted,
            f"query_rope has shape {tuple(call.query_rope.shape)}, but it must have query's tokens "
            f"and key_rope's head size, {wanted[2]}.",
        )
        checks.limit_choice("the head size of query_rope", wanted[2], [64])
    if call.key_shared_prefix is not None:
        checks.require(
            not (geometry.paged or geometry.packed or geometry.latent),
            "key_shared_prefix cannot go with block_table, query_rope or a packed layout.",
        )
        tokens = geometry.keys_view("key_shared_prefix", call.key_shared_prefix).shape[1]
        for name in ("key", "value"):
            shared = geometry.keys_view(
                f"{name}_shared_prefix", getattr(call, f"{name}_shared_prefix")
            )
            own = geometry.keys_view(name, getattr(call, name))
            checks.require(
                shared.shape == (1, tokens, *own.shape[2:]) and shared.dtype == own.dtype,
                f"{name}_shared_prefix must be like {name}, with a batch of 1 and {tokens} tokens.",
            )
    checks.require_shape("learnable_sink", call.learnable_sink, (geometry.heads,))


def _check_limits(call: Any, geometry: Geometry) -> None:
    checks.limit_dtype([*checks.HALVES, torch.int8], query=call.query)
    stored = [torch.int8] if call.query.dtype == torch.int8 else [torch.int8, torch.int32]
    checks.limit_same_dtype([call.query.dtype, *stored], key=call.key, value=call.value)
    checks.limit_choice("inner_precise", call.inner_precise, range(2 if geometry.decoding else 4))
    checks.limit_range("num_heads", geometry.heads, 1, 256)
    checks.limit_range("the head size of query", geometry.size, 0, 512)
    checks.limit_range("the head size of value", geometry.value_size, 0, geometry.size)
    if not geometry.packed:
        aligned = geometry.decoding or geometry.size * call.query.itemsize % 32 == 0
        checks.limit_range("the batch size", geometry.batch, 0, 65536 if aligned else 128)
    if call.key.dtype == torch.int32:
        checks.limit_multiple("the head size of an int4 key", geometry.size, 64)
    elif call.key.dtype == torch.int8 and not geometry.decoding:
        checks.limit_multiple("the head size of an int8 key", geometry.size, 32)
    if geometry.latent:
        _check_latent_limits(call, geometry)
    else:
        checks.limit(call.sparse_mode != 9 or call.key.dim() == 5, "sparse_mode 9 needs query_rope")
        checks.limit_range(
            "num_heads / num_key_value_heads", geometry.heads // geometry.kv_heads, 1, 64
        )
    if geometry.paged:
        _check_page_limits(call, geometry)
    elif geometry.decoding:
        length = geometry.keys_view("key", call.key).shape[1]
        checks.limit_range("the number of tokens in key", length, 0, 262144)
    if call.learnable_sink is not None:
        checks.limit_dtype([torch.bfloat16], learnable_sink=call.learnable_sink)
        checks.limit(
            geometry.packed and geometry.value_size <= 128 and call.key.is_floating_point(),
            "learnable_sink needs a packed layout, floating keys and a head size up to 128",
        )


def _check_latent_limits(call: Any, geometry: Geometry) -> None:
    rope_dtype = torch.bfloat16 if call.query.dtype == torch.int8 else call.query.dtype
    checks.limit_dtype([rope_dtype], query_rope=call.query_rope, key_rope=call.key_rope)
    checks.limit_choice("with query_rope, the head size of query", geometry.size, (128, 512))
    checks.limit(call.pse_shift is None, "pse_shift cannot go with query_rope")
    checks.require(
        call.key.dtype == call.query.dtype, "with query_rope, key must have the dtype of query."
    )
    if geometry.size == 512:
        checks.limit_choice("with a head size of 512, num_heads", geometry.heads, HEAD_COUNTS)
        checks.limit_choice("with a head size of 512, num_key_value_heads", geometry.kv_heads, [1])
        checks.limit_choice("with a head size of 512, sparse_mode", call.sparse_mode, (0, 3, 4, 9))


def _check_page_limits(call: Any, geometry: Geometry) -> None:
    if geometry.packed or geometry.latent:
        factor, largest = 16, 1024
    elif geometry.decoding:
        factor, largest = 32 if call.key.dtype == torch.int8 else 16, 512
    else:
        factor, largest = 128, 512
    checks.limit_multiple("block_size", call.block_size, factor)
    checks.limit_range("block_size", call.block_size, factor, largest)
    checks.limit(call.key.dtype != torch.int32, "an int4 key cannot go with block_table")
    if call.key.dim() == 3:
        checks.limit_range("the last size of a paged key", call.key.shape[2], 1, 65535)
    checks.limit(
        call.key.dim() != 4 or geometry.latent or geometry.layout not in ("BSH", "BSND"),
        f"with input_layout {call.input_layout!r}, a paged key must be (blocks, block_size, "
        "heads * size)",
    )
