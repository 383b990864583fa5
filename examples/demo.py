"""Trains a small spatial-transformer network on npu and on the CPU, from the same start.

The network learns to tell a ring from a cross, wherever it lies in a noisy image. It uses SiLU,
PReLU, threshold, affine grid and binary cross-entropy, and its first filters are in FRACTAL_Z.
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_npu

SIZE, BATCH = 64, 64


def make_batch() -> tuple[Tensor, Tensor]:
    is_ring = torch.rand(BATCH, 1) < 0.5
    axis, centre = torch.linspace(-1, 1, SIZE), torch.rand(2, BATCH, 1, 1) - 0.5
    x, y = (axis - centre[0]).abs(), (axis[:, None] - centre[1]).abs()
    ring = (torch.hypot(x, y) - 0.3).abs() < 0.06
    cross = (torch.minimum(x, y) < 0.06) & (torch.maximum(x, y) < 0.4)
    images = torch.where(is_ring[..., None], ring, cross) + 0.1 * torch.randn(BATCH, SIZE, SIZE)
    return images[:, None], is_ring.float()


class SpatialTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.denoise = nn.Threshold(0.2, 0.0)
        self.locate = nn.Sequential(
            nn.AvgPool2d(8),
            nn.Flatten(),
            nn.Linear((SIZE // 8) ** 2, 32),
            nn.SiLU(),
            nn.Linear(32, 6),
        )
        self.classify = nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2, padding=2),
            nn.PReLU(16),
            nn.Conv2d(16, 16, 3, stride=2, padding=1),
            nn.SiLU(inplace=True),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, 1),
        )
        self.identity = nn.Buffer(torch.eye(2, 3))

    def forward(self, images: Tensor) -> Tensor:
        images = self.denoise(images)
        theta = self.identity + 0.1 * self.locate(images).view(-1, 2, 3)
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        return self.classify(F.grid_sample(images, grid, align_corners=False)).sigmoid()


def train(
    model: SpatialTransformer, batches: list[tuple[Tensor, Tensor]], device: str
) -> tuple[Tensor, float]:
    """Return each step's loss, and the median time of a step."""
    # At the full rate the transform jumps about, and even the CPU's float32 and float64 runs part.
    slow = {"params": model.locate.parameters(), "lr": 2e-4}
    optimizer = torch.optim.Adam([slow, {"params": model.classify.parameters()}], lr=0.02)
    losses, times = [], []
    for images, labels in batches:
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = F.binary_cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - started)
    return torch.tensor(losses), sorted(times)[len(times) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=80)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    batches, on_cpu = [make_batch() for _ in range(max(steps, 1))], SpatialTransformer()
    on_npu = copy.deepcopy(on_cpu).npu()
    filters = torch_npu.npu_format_cast_(on_npu.classify[0].weight, torch_npu.Format.FRACTAL_Z)

    print(f"Training on an emulated {torch.npu.get_device_name()}, then on the CPU.")
    npu_losses, npu_time = train(on_npu, batches, "npu")
    cpu_losses, cpu_time = train(on_cpu, batches, "cpu")
    print(f"\n{'step':>6}{'npu loss':>12}{'cpu loss':>12}")
    for step in sorted({*range(0, len(batches), 10), len(batches) - 1}):
        print(f"{step + 1:6}{npu_losses[step]:12.6f}{cpu_losses[step]:12.6f}")
    difference = (npu_losses - cpu_losses).abs().max()
    print(f"\nLargest difference in loss: {difference:.1e}")
    print(
        f"First filters: {filters.numel()} values in {torch_npu.get_storage_size(filters)} "
        f"places, as {torch_npu.get_npu_format(filters)}"
    )
    print(f"Time per step: npu {npu_time * 1e3:.1f} ms, cpu {cpu_time * 1e3:.1f} ms")
    if not difference < 1e-2:
        raise SystemExit("The two devices disagree.")


if __name__ == "__main__":
    main()
