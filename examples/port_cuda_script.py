"""A CUDA training script, ported to the npu by one import."""

import torch
from torch import nn

from torch_npu.contrib import transfer_to_npu  # noqa: F401

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cuda")

for step in range(101):
    x = torch.randn(64, 8, device="cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

print(f"trained on {x.device}, {torch.cuda.get_device_name()}")
