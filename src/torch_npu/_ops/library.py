"""The handles through which Python kernels are registered, and the dispatch keys."""

import torch

DEVICE_KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"
AUTOCAST_KEY = "AutocastPrivateUse1"
# A kernel under this key gets engine tensors, if the operator is bridged with `python_kernel`.
PYTHON_KERNEL_KEY = "PrivateUse2"

aten = torch.library.Library("aten", "IMPL")
npu = torch.library.Library("npu", "FRAGMENT")
