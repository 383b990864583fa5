"""How release 0.23 chooses experts and sorts tokens by them. Later ones call `torch_npu` itself."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import Record
from torch_npu._stand_ins.extensions import operator


class _Gating(Record):
    x: Tensor
    k: int
    k_group: int
    group_count: int
    group_select_mode: int
    renorm: int
    norm_type: int
    out_flag: bool
    routed_scaling_factor: float
    eps: float
    bias_opt: Tensor | None


class _Routing(Record):
    x: Tensor
    expert_idx: Tensor
    scale: Tensor | None
    active_num: int
    expert_num: int
    expert_tokens_num_type: int
    expert_tokens_num_flag: bool
    active_expert_range: list[int]
    quant_mode: int


@operator(
    "_C_ascend::moe_gating_top_k(Tensor x, int k, int k_group, int group_count, "
    "int group_select_mode, int renorm, int norm_type, bool out_flag, float routed_scaling_factor, "
    "float eps, Tensor? bias_opt=None) -> (Tensor, Tensor, Tensor)",
    on_host=True,
)
def gating_top_k(call: _Gating) -> Any:
    arguments = dict(vars(call))
    arguments["bias"] = arguments.pop("bias_opt")
    return torch.ops.npu.npu_moe_gating_top_k(**arguments)


@operator(
    "_C_ascend::npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None, "
    "int active_num=-1, int expert_num=-1, int expert_tokens_num_type=0, "
    "bool expert_tokens_num_flag=False, int[2] active_expert_range=[], int quant_mode=-1) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    on_host=True,
)
def init_routing(call: _Routing) -> Any:
    return torch.ops.npu.npu_moe_init_routing_v2(**vars(call))
