import copy

import pytest
import torch
from torch import nn

import chips
import torch_npu
from torch_npu.emulator.testing import assert_close

MOVES = [lambda module: module.npu(), lambda module: module.to("npu:0")]


def formats(module):
    found = {name: torch_npu.get_npu_format(t) for name, t in module.state_dict().items()}
    return {name: str(format) for name, format in found.items() if format not in (0, 2, 30)}


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.Flatten(),
        nn.Linear(36, 2),
    )


@pytest.mark.parametrize("device", [1, "npu:1", torch.device("npu:1")])
def test_the_npu_methods_take_any_spelling_of_a_device(device):
    x, module = torch.ones(2, 2), nn.BatchNorm1d(2)
    assert module.npu(device) is module
    moved = [x.npu(device), x.t().npu(device, True, memory_format=torch.contiguous_format)]
    assert {t.device for t in [*moved, *module.state_dict().values()]} == {torch.device("npu:1")}
    assert moved[1].is_contiguous()
    assert moved[0].npu(device) is moved[0]
    assert (moved[0].is_npu, x.is_npu) == (True, False)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_lazy_modules_move(move, jit_compile):
    torch.npu.set_compile_mode(jit_compile)
    assert move(nn.LazyConv2d(2, 1))(torch.ones(1, 3, 1, 1).npu()).shape == (1, 2, 1, 1)


@pytest.mark.parametrize("move", MOVES)
def test_weights_take_private_formats_only_under_the_options(move):
    assert formats(move(network())) == {}
    norm = {f"1.{name}": "NC1HWC0" for name in ("weight", "bias", "running_mean", "running_var")}
    with chips.chip("Ascend310P"):
        assert formats(move(network())) == {"0.weight": "FRACTAL_Z", **norm}
    torch.npu.set_mm_bmm_format_nd(False)
    assert formats(move(network())) == {"4.weight": "FRACTAL_NZ"}
    torch.npu.set_compile_mode(jit_compile=True)
    assert formats(move(nn.Conv3d(2, 2, 1))) == {"weight": "FRACTAL_Z_3D"}
    assert network().to(torch.float16)[0].weight.device.type == "cpu"


def test_a_network_with_private_weights_trains_like_the_cpu():
    reference, x = network(), torch.randn(4, 3, 5, 5)
    with chips.chip("Ascend310P"):
        torch.npu.set_mm_bmm_format_nd(False)
        model = copy.deepcopy(reference).npu()
        for module, batch in ((model, x.npu()), (reference.double(), x.double())):
            module(batch).square().mean().backward()
            torch.optim.SGD(module.parameters(), 0.1).step()
    assert len(formats(model)) == 6
    for actual, expected in zip(
        *(m.state_dict().values() for m in (model, reference)), strict=True
    ):
        assert_close(actual, expected)


def test_a_parametrised_weight_moves_unformatted():
    torch.npu.set_compile_mode(jit_compile=True)
    assert formats(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 1)).npu()) == {}
