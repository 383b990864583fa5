"""ATB's multi-head latent attention, whose queries and keys come with separate rope parts."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator
from torch_npu._ops.npu.attention import sequence as core
from torch_npu._ops.npu.attention.atb import batches
from torch_npu._ops.npu.cache.latent import CACHE_MODES, latent_pages

_MLA = (
    "Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, Tensor block_tables, "
    "SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum"
)
_MLA_OPTIONS = (
    "*, Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, "
    "Tensor? pv_descale=None, str? mask_type=None, str? calc_type=None, str? cache_mode=None"
)
_WITH_LSE = f"{_MLA}, bool return_lse, {_MLA_OPTIONS}"
_NAME = "atb::npu_multi_head_latent_attention"


def _masking(given: dict[str, Any]) -> batches.Masking:
    mask, kind, counts = given["mask"], given["mask_type"], given["qseqlen"]
    checks.require_choice(
        "mask_type", kind, (None, "undefined", "mask_type_spec", "mask_type_free")
    )
    checks.require(
        (mask is None) == (kind in (None, "undefined")), "mask and mask_type go together."
    )
    checks.require(
        (counts is not None) == (given["calc_type"] == "calc_type_spec"),
        "qseqlen and calc_type 'calc_type_spec' go together.",
    )
    if kind != "mask_type_spec":
        return batches.unmasked if mask is None else batches.causal
    checks.require_rank("mask", mask, 2)
    return lambda number, *sizes: batches.bias(
        mask[number if counts is None else sum(counts[:number]) :], *sizes
    )


@operator(f"{_NAME}.lse({_WITH_LSE}, Tensor? workspace=None) -> (Tensor, Tensor)")
def latent_attention_with_lse(
    *, q_nope: Tensor, q_rope: Tensor, q_headnum: int, **given: Any
) -> tuple[Tensor, Tensor | None]:
    mode, counts = given["cache_mode"], given["qseqlen"]
    kinds = (None, "calc_type_undefined", "calc_type_spec", "calc_type_ring")
    checks.require_choice("calc_type", given["calc_type"], kinds)
    checks.require_choice("cache_mode", mode, CACHE_MODES)
    checks.require_choice("kv_headnum", given["kv_headnum"], [1])
    checks.require_shape("q_nope", q_nope, (None, q_headnum, None))
    checks.require_shape("q_rope", q_rope, (*q_nope.shape[:2], None))
    latent = latent_pages("ctkv", given["ctkv"], mode, q_nope.shape[2])
    rope = latent_pages("k_rope", given["k_rope"], mode, q_rope.shape[2])
    quantised = mode == "int8_nzcache"
    for name in ("qk_descale", "pv_descale"):
        checks.require(
            (given[name] is not None) == quantised, f"{name} goes with cache_mode 'int8_nzcache'."
        )
        checks.require_shape(name, given[name], (q_headnum,))
        checks.limit_dtype([torch.float32], **{name: given[name]})
    checks.limit_same_dtype(checks.HALVES, q_rope=q_rope, k_rope=rope, mask=given["mask"])
    checks.limit_dtype([torch.int8 if quantised else q_rope.dtype], q_nope=q_nope, ctkv=latent)
    checks.limit_choice("the last size of q_nope", q_nope.shape[2], [512])
    checks.limit_choice("the last size of q_rope", q_rope.shape[2], [64])
    checks.limit_range("the block size", latent.shape[1], 1, 128)
    batch = q_nope.shape[0] if counts is None else len(counts)
    lengths = batches.lengths_of("context_lens", given["context_lens"], batch)
    checks.limit_range("the length of context_lens", len(lengths), 0, 8192)

    query = q_nope * given["qk_descale"][:, None] if quantised else wide(q_nope)
    parts = batches.paged([latent, rope], 1, ("block_tables", given["block_tables"]), lengths)
    keys = ((torch.cat([wide(main), wide(tail)], -1), main) for main, tail in parts)
    result, lse = batches.attend(
        torch.cat([query, wide(q_rope)], -1), ("qseqlen", counts), keys, q_nope.shape[2],
        given["qk_scale"], _masking(given),
    )  # fmt: skip
    if quantised:
        result = result * given["pv_descale"][:, None]
    wanted = given["return_lse"] and given["calc_type"] == "calc_type_ring"
    lse_dtype = given.get("lse_dtype", q_rope.dtype)
    return result.to(q_rope.dtype), lse[..., None].to(lse_dtype) if wanted else None


@operator(
    f"{_NAME}.lse_out({_WITH_LSE}, Tensor? workspace=None, Tensor(a!) output, Tensor(b!) lse) "
    "-> (Tensor(a!), Tensor(b!))"
)
def latent_attention_into(**given: Any) -> tuple[Tensor, Tensor]:
    checks.limit_dtype([given["q_rope"].dtype, torch.float32], lse=given["lse"])
    fill = variants.into(latent_attention_with_lse, "output", "lse")
    return fill(**given, lse_dtype=given["lse"].dtype)


@operator(f"{_NAME}({_MLA}, {_MLA_OPTIONS}) -> Tensor")
def latent_attention(**given: Any) -> Tensor:
    return latent_attention_with_lse(**given, return_lse=False)[0]


operator(f"{_NAME}.out({_MLA}, {_MLA_OPTIONS}, Tensor(a!) output) -> Tensor(a!)")(
    variants.into(latent_attention, "output")
)
operator(f"atb::_npu_multi_head_latent_attention_get_workspace.lse({_WITH_LSE}) -> Tensor")(
    variants.workspace_of(latent_attention_with_lse)
)

_RING = (
    "Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, "
    "Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, "
    "float qk_scale=1, str? kernel_type=None, str? mask_type=None, str? input_layout=None, "
    "str? calc_type=None"
)
_RING_CHOICES = {
    "kernel_type": ("kernel_type_default", "kernel_type_high_precision"),
    "mask_type": ("no_mask", "mask_type_triu"),
    "input_layout": ("type_bsnd",),
    "calc_type": ("calc_type_default", "calc_type_first_ring"),
}


def _from_the_top_left(number: int, queries: int, keys: int) -> core.Visibility:
    return core.Visibility(highest=0)


def _check_lengths_are_on_the_host(*, seqlen: Tensor, **others: Any) -> None:
    checks.require(seqlen.is_cpu, f"seqlen is on {seqlen.device}, but it must be a CPU tensor.")


_RING_OPTIONS: Any = {"host_arguments": ["seqlen"], "check_on_npu": _check_lengths_are_on_the_host}


@operator(f"atb::npu_ring_mla({_RING}) -> (Tensor, Tensor)", **_RING_OPTIONS)
def ring_mla(*, seqlen: Tensor, head_num: int, **given: Any) -> tuple[Tensor, Tensor]:
    for name, choices in _RING_CHOICES.items():
        checks.require_choice(name, given[name], (*choices, None))
    kv_heads = core.check_heads(("head_num", head_num), ("kv_head_num", given["kv_head_num"]))
    parts = {name: given[name] for name in ("q_nope", "q_rope", "k_nope", "k_rope", "value")}
    q_nope, q_rope, k_nope, k_rope, value = parts.values()
    checks.require_shape("q_nope", q_nope, (None, head_num, None))
    checks.require_shape("q_rope", q_rope, (*q_nope.shape[:2], None))
    checks.require_shape("k_nope", k_nope, (None, kv_heads, q_nope.shape[2]))
    checks.require_shape("k_rope", k_rope, (*k_nope.shape[:2], q_rope.shape[2]))
    checks.require_shape("value", value, (*k_nope.shape[:2], None))
    checks.require_shape("seqlen", seqlen, (None,), (2, None))
    checks.limit_same_dtype(checks.HALVES, **parts, pre_out=given["pre_out"])
    for name, size in {"q_nope": 128, "q_rope": 64, "value": 128}.items():
        checks.limit_choice(f"the last size of {name}", parts[name].shape[2], [size])
    masking = batches.unmasked
    if given["mask_type"] == "mask_type_triu":
        masking = _from_the_top_left
        checks.limit(given["mask"].shape[-2:] == (512, 512), "mask must be 512 by 512")
        core.check_triangle("mask", given["mask"])
    counts, lengths = (batches.lengths_of("seqlen", row) for row in seqlen.expand(2, -1))

    def keys() -> Any:
        for count, span in zip(counts, core.spans("seqlen", lengths, len(value)), strict=True):
            checks.limit(
                masking is batches.unmasked or core.size(span) == 0 or core.size(span) >= count,
                "with a mask, a sequence in seqlen must have no keys or as many as it has queries",
            )
            yield torch.cat([k_nope[span], k_rope[span]], -1), value[span]

    result, lse = batches.attend(
        torch.cat([q_nope, q_rope], -1), ("seqlen", counts), keys(), value.shape[2],
        given["qk_scale"], masking,
    )  # fmt: skip
    if given["calc_type"] == "calc_type_default":
        earlier, earlier_lse = given["pre_out"], given["prev_lse"]
        checks.require(
            earlier is not None and earlier_lse is not None,
            "'calc_type_default' needs pre_out and prev_lse.",
        )
        checks.require_shape("pre_out", earlier, result.shape)
        checks.require_shape("prev_lse", earlier_lse, lse.T.shape)
        checks.limit_dtype([torch.float32], prev_lse=earlier_lse)
        result, lse = core.merge([result, earlier], [lse, earlier_lse.T])
    return result.to(q_nope.dtype), lse.T


operator(
    f"atb::npu_ring_mla.out({_RING}, Tensor(a!) output, Tensor(b!) softmax_lse) "
    "-> (Tensor(a!), Tensor(b!))",
    **_RING_OPTIONS,
)(variants.into(ring_mla, "output", "softmax_lse"))
