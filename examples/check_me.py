"""Each of the faults here would cost a run on a real chip. One check lists them all:

npu-emulator check examples/check_me.py
"""

import torch
import torch.nn.functional as F

import torch_npu

x = torch.randn(8, 64, device="npu", requires_grad=True)
weight = torch.ones(64, device="npu")
phases = torch.ones(16, 64, dtype=torch.complex64).npu()
total = torch.empty((), device="npu")

for step in range(3):
    phase = phases[torch.tensor([step]).npu()]
    y, _ = torch_npu.npu_rms_norm(x * phase.real, weight)
    loss = F.huber_loss(y.detach(), x.detach())
    total += loss.double()

total.item()
