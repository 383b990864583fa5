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


def tasks(scale: int = 1) -> dict[str, tuple[nn.Module, Tensor, Tensor]]:
    tokens, images = torch.randint(networks.SMALL.vocabulary, (4 * scale, 256)), 8 * scale
    return {
        "llama": (networks.Llama(networks.SMALL), tokens, tokens.roll(-1)),
        "resnet18": (networks.resnet18(), torch.randn(images, 3, 128, 128), torch.arange(images)),
    }


def faster(runs: list[Run]) -> Run:
    """By one trial each, after one more unless it is far behind: ATen's half precision can be."""
    best: list[float] = []
    for run in runs:
        best.append(best_times({"": run}, rounds=1, seconds=0)[""])
        if best[-1] < 3 * min(best):
            best[-1] = best_times({"": run}, rounds=2, seconds=0)[""]
    return runs[best.index(min(best))]


def peer_dtypes(dtype: torch.dtype) -> list[torch.dtype]:
    return list(dict.fromkeys([torch.float32, dtype]))


def training() -> Iterator[Row]:
    """Every dtype stands beside the CPU in that dtype or in float32, whichever is faster."""
    for name, task in tasks().items():
        for dtype in DTYPES:
            case, ours = f"{name} step {dtype_name(dtype)}", training_step(*task, "npu", dtype)
            check(case, ours(), training_step(*task, ENGINE, torch.float32)())
            peer = faster([training_step(*task, ENGINE, each) for each in peer_dtypes(dtype)])
            yield Row(case, best_times({"npu": ours, "aten": peer}, rounds=20))


def decoder(model: nn.Module, device: str, length: int = 16, batch: int = 1) -> Run:
    """Decodes `length` tokens after a prompt of 32, which is not timed."""
    model, prompt = copy.deepcopy(model).to(device), [list[Tensor]() for _ in model.layers]
    tokens = torch.arange(batch * (32 + length), device=device).view(batch, -1)
    with torch.inference_mode():
        model(tokens[:, :32], prompt)

    @torch.inference_mode()
    def decode() -> Tensor:
        cache = [list(layer) for layer in prompt]
        return torch.cat([model(column, cache) for column in tokens[:, 32:].split(1, 1)])

    return decode


def decoding() -> Iterator[Row]:
    model = networks.Llama(networks.SIZE_135M).bfloat16()
    wide = copy.deepcopy(model).float()
    for batch, length in (1, 16), (16, 4):
        case, ours = f"llama 135M batch {batch} bfloat16", decoder(model, "npu", length, batch)
        peers = [decoder(each, ENGINE, length, batch) for each in (wide, model)]
        check(case, ours(), peers[0]())
        yield Row(case, best_times({"npu": ours, "aten": faster(peers)}, rounds=20))
