"""Operators for serving models: inference attention, KV caches, rope and sampling."""

from torch_npu._ops.fused.serving import (  # noqa: F401
    attention_update,
    delta_rule,
    infer_operators,
    kv_cache,
    mla_prolog,
    rope,
    rope_cache,
    sampling,
    sparse_attention,
)
