"""ATB's multi-head latent attention, whose queries and keys come with separate rope parts."""

import functools

import torch
from torch import Tensor

from torch_npu._ops.define import ALL_CHIPS, Record, checks, forms, operator, wide
from torch_npu._ops.npu.attention import core, layouts, sparse_modes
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


class Latent(Record):
    q_nope: Tensor
    q_rope: Tensor
    k_rope: Tensor
    qk_scale: float
    mask_type: str | None
    calc_type: str | None

    def check_queries(self, heads: int) -> None:
        checks.require_shape("q_nope", self.q_nope, (None, heads, None))
        checks.require_shape("q_rope", self.q_rope, (*self.q_nope.shape[:2], None))


class Call(Latent):
    ctkv: Tensor
    block_tables: Tensor
    context_lens: list[int]
    q_headnum: int
    kv_headnum: int
    mask: Tensor | None
    qseqlen: list[int] | None
    qk_descale: Tensor | None
    pv_descale: Tensor | None
    cache_mode: str | None
    return_lse: bool | None = None  # None in the forms that have one result


class Into(Call):
    output: Tensor
    lse: Tensor


def _masking(call: Call) -> batches.Masking:
    mask, kind, is_spec = call.mask, call.mask_type, call.calc_type == "calc_type_spec"
    kinds = (None, "undefined", "mask_type_spec", "mask_type_free")
    checks.require_choice("mask_type", kind, kinds)
    checks.require_together(mask=mask, mask_type=None if kind == "undefined" else kind)
    checks.require(is_spec != (call.qseqlen is None), "qseqlen goes with 'calc_type_spec'.")
    return batches.causal if kind == "mask_type_free" else batches.by_query(mask)


def _attend(call: Call, lse_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    q_nope, q_rope, mode, counts = call.q_nope, call.q_rope, call.cache_mode, call.qseqlen
    kinds = (None, "calc_type_undefined", "calc_type_spec", "calc_type_ring")
    checks.require_choice("calc_type", call.calc_type, kinds)
    checks.require_choice("cache_mode", mode, CACHE_MODES)
    checks.require_choice("kv_headnum", call.kv_headnum, [1])
    call.check_queries(call.q_headnum)
    latent = latent_pages("ctkv", call.ctkv, mode, q_nope.shape[2])
    rope = latent_pages("k_rope", call.k_rope, mode, q_rope.shape[2])
    quantised = mode == "int8_nzcache"
    for name, scale in ("qk_descale", call.qk_descale), ("pv_descale", call.pv_descale):
        checks.require(quantised != (scale is None), f"{name} goes with cache_mode 'int8_nzcache'.")
        checks.require_shape(name, scale, (call.q_headnum,))
    checks.limit_same_dtype(checks.HALVES, q_rope=q_rope, k_rope=rope, mask=call.mask)
    checks.limit_dtype([torch.int8 if quantised else q_rope.dtype], q_nope=q_nope, ctkv=latent)
    batch = q_nope.shape[0] if counts is None else len(counts)
    lengths = batches.lengths_of("context_lens", call.context_lens, batch)

    query = q_nope if call.qk_descale is None else q_nope * wide(call.qk_descale)[:, None]
    q = layouts.by_head("q_nope", layouts.with_rope(query, q_rope), "TND")
    parts = batches.paged([latent, rope], 1, ("block_tables", call.block_tables), lengths)
    keys = ((layouts.with_rope(main, tail), main) for main, tail in parts)
    found = batches.attend(
        q, ("qseqlen", counts), keys, q_nope.shape[2], call.qk_scale, _masking(call)
    )
    out, lse = (layouts.from_heads(x, "TND") for x in (found.out, found.log_total()))
    out = out if call.pv_descale is None else out * call.pv_descale[:, None]
    wanted = call.return_lse and call.calc_type == "calc_type_ring"
    return out.to(q_rope.dtype), lse.to(lse_dtype) if wanted else None


@operator(
    f"atb::_npu_multi_head_latent_attention_get_workspace.lse({_WITH_LSE}) -> Tensor",
    ALL_CHIPS,
    form=forms.Workspace(),
)
@operator(f"{_NAME}({_MLA}, {_MLA_OPTIONS}) -> Tensor", ALL_CHIPS, out=forms.Out("output"))
@operator(
    f"{_NAME}.lse({_WITH_LSE}, Tensor? workspace=None) -> (Tensor, Tensor)",
    ALL_CHIPS,
    no_effect="workspace",
)
def latent_attention(call: Call) -> Tensor | tuple[Tensor, Tensor | None]:
    """Multi-head latent attention of new tokens to paged caches, whose keys are the values too.

        scores = (q_nope @ ctkv^T * qk_descale + q_rope @ k_rope^T) * qk_scale + mask
        out = softmax(scores) @ ctkv * pv_descale

    Args:
        q_nope, q_rope: (tokens, q_headnum, size), in float16 or bfloat16.
        ctkv, k_rope: (blocks, block size, 1, size), or in NZ order.
        block_tables, context_lens: each sequence's blocks, in int32, and its length.
        q_headnum, kv_headnum, qk_scale: the query's heads, 1, and the factor of the scores.
        cache_mode: "krope_ctkv" by default, "nzcache", or "int8_nzcache" for int8 q_nope and ctkv.
        qk_descale, pv_descale: for "int8_nzcache", a scale for each head.
        calc_type, qseqlen: "calc_type_spec" goes with a count of queries for each sequence, which
            otherwise has one. "calc_type_ring" can give the log-sum-exp.
        mask_type, mask: "mask_type_spec" adds a row to each query's scores. "mask_type_free" is
            causal, and its mask is not read.
        return_lse: whether to give the log-sum-exp.

    Returns:
        out, like q_nope but in the dtype of q_rope. The forms with return_lse also give the
        log-sum-exp, (tokens, heads, 1), or None.

    Differences: the host code gives only the arguments and the modes' names, so the masks, the
    scales and the dtypes are guesses. No limit on sizes or heads is checked.

    Evidence: op-plugin's MultiHeadLatentAttentionAtb.cpp.
    """
    out, lse = _attend(call, call.q_rope.dtype)
    return out if call.return_lse is None else (out, lse)


@operator(
    f"{_NAME}.lse_out({_WITH_LSE}, Tensor? workspace=None, Tensor(a!) output, Tensor(b!) lse) "
    "-> (Tensor(a!), Tensor(b!))",
    ALL_CHIPS,
    no_effect="workspace",
)
def latent_attention_into(call: Into) -> tuple[Tensor, Tensor]:
    """The form `lse_out` writes into output and lse, which may also be float32."""
    checks.limit_dtype([call.q_rope.dtype, torch.float32], lse=call.lse)
    targets = {"output": call.output, "lse": call.lse}
    return forms.Out(*targets)(lambda _: _attend(call, call.lse.dtype), targets)


class Ring(Latent):
    k_nope: Tensor
    value: Tensor
    mask: Tensor
    seqlen: Tensor
    head_num: int
    kv_head_num: int
    pre_out: Tensor | None
    prev_lse: Tensor | None
    kernel_type: str | None
    input_layout: str | None

    def __post_init__(self) -> None:
        kernels = ("kernel_type_default", "kernel_type_high_precision", None)
        checks.require_choice("kernel_type", self.kernel_type, kernels)
        checks.require_choice("mask_type", self.mask_type, ("no_mask", "mask_type_triu", None))
        checks.require_choice("input_layout", self.input_layout, ("type_bsnd", None))
        kinds = ("calc_type_default", "calc_type_first_ring", None)
        checks.require_choice("calc_type", self.calc_type, kinds)
        heads = layouts.count_kv_heads(self.head_num, self.kv_head_num, "head_num", "kv_head_num")
        q_nope, q_rope, k_nope = self.q_nope, self.q_rope, self.k_nope
        self.check_queries(self.head_num)
        checks.require_shape("k_nope", k_nope, (None, heads, q_nope.shape[2]))
        checks.require_shape("k_rope", self.k_rope, (*k_nope.shape[:2], q_rope.shape[2]))
        checks.require_shape("value", self.value, (*k_nope.shape[:2], None))
        checks.require_shape("seqlen", self.seqlen, (None,), (2, None))
        checks.limit_same_dtype(
            checks.HALVES, q_nope=q_nope, q_rope=q_rope, k_nope=k_nope, k_rope=self.k_rope,
            value=self.value, pre_out=self.pre_out,
        )  # fmt: skip


def _check_lengths_are_on_the_host(*, seqlen: Tensor) -> None:
    checks.require(seqlen.is_cpu, f"seqlen is on {seqlen.device}, but it must be a CPU tensor.")


@operator(
    "atb::npu_ring_mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, "
    "Tensor mask, Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, "
    "Tensor? prev_lse=None, float qk_scale=1, str? kernel_type=None, str? mask_type=None, "
    "str? input_layout=None, str? calc_type=None) -> (Tensor, Tensor)",
    ALL_CHIPS,
    out=forms.Out("output", "softmax_lse"),
    check_on_npu=_check_lengths_are_on_the_host,
    host_arguments=["seqlen"],
)
def ring_mla(call: Ring) -> tuple[Tensor, Tensor]:
    """One step of ring attention for prompts: attends to some keys, and merges the earlier steps.

        scores = (q_nope @ k_nope^T + q_rope @ k_rope^T) * qk_scale
        lse = log(sum(exp(scores)) + exp(prev_lse))
        out = exp(scores - lse) @ value + exp(prev_lse - lse) * pre_out

    Args:
        q_nope, q_rope, k_nope, k_rope, value: (tokens, heads, size), in float16 or bfloat16.
        seqlen: int32 lengths on the CPU, or two rows of them: the queries' and the keys'.
        head_num, kv_head_num, qk_scale: the heads of queries and keys, and the scores' factor.
        mask_type, mask: "no_mask" by default. "mask_type_triu" is causal from each sequence's
            first key, with a 512 by 512 mask that is nonzero above its diagonal.
        calc_type, pre_out, prev_lse: "calc_type_default" merges the earlier results in. The
            default, "calc_type_first_ring", does not.
        kernel_type, input_layout: are checked, and change no result here.

    Returns:
        out, and lse in float32, (heads, tokens).

    Differences: where keys outnumber queries, the mask's alignment is a guess. Its only support is
    one reference in test_atb_ring_mla.py, a test that the vendor skips. No limit on sizes or heads
    is checked.

    Evidence: op-plugin's RingMlaAtb.cpp and test_atb_ring_mla.py. vllm-ascend's pull requests 2704
    and 2784 give the mask's size.
    """
    masking: batches.Masking = batches.unmasked
    if call.mask_type == "mask_type_triu":
        masking = functools.partial(sparse_modes.pattern, sparse_modes.Mode.TOP_LEFT_CAUSAL)
        checks.limit(call.mask.shape[-2:] == (512, 512), "mask must be 512 by 512")
        sparse_modes.check_compressed("mask", call.mask)
    counts, lengths = (batches.lengths_of("seqlen", row) for row in call.seqlen.expand(2, -1))
    q, k, v = layouts.all_by_head(
        "TND", q_nope=layouts.with_rope(call.q_nope, call.q_rope),
        k_nope=layouts.with_rope(call.k_nope, call.k_rope), value=call.value,
    )  # fmt: skip
    keys = batches.packed("seqlen", lengths, k, v)
    found = batches.attend(q, ("seqlen", counts), keys, v.shape[3], call.qk_scale, masking)
    if call.calc_type == "calc_type_default":
        if call.pre_out is None or call.prev_lse is None:
            checks.refuse("'calc_type_default' needs pre_out and prev_lse.")
        checks.require_shape("pre_out", call.pre_out, layouts.shape_in("TND", found.out.shape))
        checks.require_shape("prev_lse", call.prev_lse, q.shape[1:3])
        checks.limit_dtype([torch.float32], prev_lse=call.prev_lse)
        earlier = layouts.by_head("pre_out", call.pre_out, "TND"), call.prev_lse[None, ..., None]
        found = core.merge([found, core.Result.from_log_total(*earlier)])
    return layouts.from_heads(found.out, "TND").to(call.q_nope.dtype), found.log_total()[0, ..., 0]
