"""Whole training steps and decoding, beside stock PyTorch."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.timing import DTYPES, ENGINE, Row, Run, best_times, check, dtype_name


def training_step(
    model: nn.Module, inputs: Tensor, labels: Tensor, device: str, dtype: torch.dtype
) -> Run:
    model, labels = copy.deepcopy(model).to(device, dtype), labels.to(device)
    inputs = inputs.to(device, dtype if inputs.is_floating_point() else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach().to(dtype)

    return step


def compare(case: str, steps: dict[str, Run], rounds: int = 30) -> Row:
    check(case, *(step() for step in steps.values()))
    return Row(case, best_times(steps, rounds))


def tasks(scale: int = 1) -> dict[str, tuple[nn.Module, Tensor, Tensor]]:
    tokens, images = torch.randint(networks.SMALL.vocabulary, (4 * scale, 256)), 8 * scale
    return {
        "llama": (networks.Llama(networks.SMALL), tokens, tokens.roll(-1)),
        "resnet18": (networks.resnet18(), torch.randn(images, 3, 128, 128), torch.arange(images)),
    }


def training() -> Iterator[Row]:
    """Every dtype stands beside the CPU's float32, since its half precision is far slower."""
    for name, task in tasks().items():
        for dtype in DTYPES:
            steps = {
                "npu": training_step(*task, "npu", dtype),
                "aten": training_step(*task, ENGINE, torch.float32),
            }
            yield compare(f"{name} step {dtype_name(dtype)}", steps)


def decoder(model: nn.Module, device: str, length: int = 16) -> Run:
    model, tokens = copy.deepcopy(model).to(device), torch.arange(length, device=device)

    @torch.inference_mode()
    def decode() -> Tensor:
        cache: list[list[Tensor]] = [[] for _ in model.layers]
        return torch.cat([model(token.view(1, 1), cache) for token in tokens])

    return decode


def decoding() -> Iterator[Row]:
    model = networks.Llama(networks.SIZE_135M).bfloat16()
    decoders = {"npu": decoder(model, "npu"), "aten": decoder(model, ENGINE)}
    yield compare("llama 135M 16 tokens bfloat16", decoders)
