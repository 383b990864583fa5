"""All the passes together."""

from typing import Any

import torch

from torch_npu.jit.fusion_pass.fast_gelu import fast_gelu_pass

__all__ = ["optimize"]


def optimize(jit_mod: Any) -> None:
    """Rewrite a scripted or traced function or module in place. A module ends in eval mode.

    Call it before the first run, after which TorchScript keeps the graph that it compiled.
    """
    if isinstance(jit_mod, torch.jit.ScriptModule):
        torch.jit.optimize_for_inference(jit_mod)
    fast_gelu_pass(jit_mod)
