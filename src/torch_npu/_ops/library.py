"""The handles through which Python kernels are registered, and the dispatch keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

DEVICE_KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"
AUTOCAST_KEY = "AutocastPrivateUse1"
# A kernel under this key gets engine tensors, if the operator is bridged with `python_kernel`.
PYTHON_KERNEL_KEY = "PrivateUse2"

aten = torch.library.Library("aten", "IMPL")
npu = torch.library.Library("npu", "FRAGMENT")
# Stand-ins that compilers can reason about, for operators whose schemas would mislead them.
twins = torch.library.Library("_npu_twins", "FRAGMENT")

NEVER_TRACED = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)


def never_traced(*functions: Callable[..., Any]) -> None:
    """This is `torch.compiler.disable` without its slow import."""
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, NEVER_TRACED)
