"""`sgl_kernel_npu`, as far as SGLang's dense models call it, written from those callers.

SGLang imports most of the package's names whatever the model, so the rest import, and raise when
they are called. Those that it only tries to import are left out, and it then takes another road.
"""

import operator
from types import SimpleNamespace

import torch

from torch_npu._ops.define.registry import publish
from torch_npu._ops.formats import npu_format_cast
from torch_npu._stand_ins.extensions import absent, noting, offer
from torch_npu._stand_ins.sgl_kernel_npu import functions, registry  # noqa: F401

# SGLang calls each of these with the arguments of an operator of `torch_npu`.
_FORWARDED = {
    "activation.fast_gelu": "npu_fast_gelu",
    "activation.geglu": "npu_geglu",
    "activation.swiglu": "npu_swiglu",
    "attention.flash_attention_qlens": "_npu_flash_attention_qlens",
    "attention.fused_infer_attention_score": "npu_fused_infer_attention_score",
    "attention.fused_infer_attention_score_get_max_workspace": (
        "_npu_fused_infer_attention_score_get_max_workspace"
    ),
    "attention.fused_infer_attention_score_out": "npu_fused_infer_attention_score.out",
    "attention.paged_attention": "_npu_paged_attention",
    "data_move.format_cast": "npu_format_cast",
    "mem_cache.reshape_and_cache": "_npu_reshape_and_cache",
    "mem_cache.scatter_nd_update_": "npu_scatter_nd_update_",
    "mem_cache.scatter_pa_kv_cache": "npu_scatter_pa_kv_cache",
    "norm.add_rms_norm": "npu_add_rms_norm",
    "norm.rms_norm": "npu_rms_norm",
    "rope.mrope": "npu_mrope",
    "sampler.top_k_top_p": "npu_top_k_top_p",
}
_OWN = ["mem_cache.alloc_extend_indices", "norm.split_qkv_rmsnorm_rope", "sample.row_argmax"]
_ABSENT = {
    "activation": "fused_sigmoid_mul",
    "attention": """attention_sinks attention_sinks_prefill attention_update paged_attention_mla
        fused_infer_attention_score_v2 kv_quant_sparse_flash_attention_torch_npu mla_prolog_v3
        sparse_flash_attention""",
    "attention.gdn": """chunk_gated_delta_rule chunk_gated_delta_rule_npu fused_gdn_decode
        fused_gdn_gating fused_gdn_gating_without_sigmoid fused_qkvzba_split_reshape_cat
        fused_qkvzba_split_reshape_cat_contiguous recurrent_gated_delta_rule""",
    "attention.gdn.gdn_utils": "prepare_chunk_indices",
    "attention.kda": "chunk_kda_fwd fused_kda_gate kda_target_verify",
    "data_move": "transfer_kv_all_layer_direct_lf_pf transfer_kv_per_layer_direct_pf_lf",
    "embedding": "compute_n_gram_ids update_oe_token_table",
    "indexer": "lightning_indexer mlp_lightning_indexer",
    "lora": "sgemmv_expand sgemmv_shrink",
    "mamba": """causal_conv1d causal_conv1d_fn causal_conv1d_update conv_state_rollback
        move_intermediate_cache short_conv""",
    "matmul": "batch_matmul_transpose",
    "mem_cache": """create_shm_tensor kv_compress_epilog kv_compress_epilog_v2
        kv_rmsnorm_rope_cache slot_map_lookup transfer_kv_all_layer_kv_split
        transfer_kv_all_layer_kv_split_lf_pf transfer_kv_per_layer_kv_split
        transfer_kv_per_layer_kv_split_pf_lf unidex_copy_inplace""",
    "moe": "moe_gating_top_k zero_experts_compute_identity",
    "multimodal": "flatten_patches",
    "norm": """fused_split_qk_norm l2norm_fwd layer_norm_fwd split_qkv_rmsnorm_mrope
        split_qkv_rmsnorm_rope_pos_cache_half_npu split_qkv_tp_rmsnorm_rope
        split_qkvgate_gemma_rmsnorm_rope""",
    "quant": "dynamic_mx_quant dynamic_quant",
    "rope": "interleave_rope rotary_mul",
    "speculative": "chain_speculative_sampling",
}


def _install(root: str = "sgl_kernel_npu.operators") -> None:
    exported = SimpleNamespace(**publish(), npu_format_cast=npu_format_cast)
    for name, target in _FORWARDED.items():
        function = noting(f"{root}.{name}", operator.attrgetter(target)(exported))
        registry.SUPPORTED.add(function)
        offer(f"{root}.{name}", function)
    for name in _OWN:
        function = getattr(torch.ops.sgl_kernel_npu, name.partition(".")[2])
        registry.SUPPORTED.add(function)
        offer(f"{root}.{name}", function)
    for part, names in _ABSENT.items():
        for name in names.split():
            offer(f"{root}.{part}.{name}", absent(f"{root}.{part}.{name}"))
    for name in registry.__all__:
        offer(f"{root}.utils.registry.{name}", getattr(registry, name))


_install()
__all__: list[str] = []
