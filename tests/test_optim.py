import copy
import math

import pytest
import torch

import chips
import torch_npu
from torch_npu import optim
from torch_npu.emulator.testing import assert_close

SHAPES = [(4, 6), (5,), (2, 3, 2)]


def train(make, place, steps=4):
    """Parameters after some steps on a fixed quadratic."""
    seeded = torch.Generator().manual_seed(1)
    params = [place(torch.randn(shape, generator=seeded)).requires_grad_() for shape in SHAPES]
    optimizer = make(params)
    for step in range(steps):
        optimizer.zero_grad()
        sum(((p - step) ** 2).sum() for p in params).backward()
        optimizer.step()
    return params


def assert_same_training(fused, reference):
    pairs = zip(train(fused, torch.Tensor.npu), train(reference, torch.Tensor.double), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected, terms=16)


class Formula:
    """An optimizer from a function of (parameter, gradient, state, step) that gives the move."""

    def __init__(self, params, move):
        self.params, self.move, self.count = params, move, 0
        self.states = [{} for _ in params]

    def zero_grad(self):
        for p in self.params:
            p.grad = None

    @torch.no_grad()
    def step(self):
        norm = torch.cat([p.grad.flatten() for p in self.params]).norm()
        for p, state in zip(self.params, self.states, strict=True):
            p -= self.move(p, p.grad, state | {"norm": norm, "own": state}, self.count)
        self.count += 1


def moments(grad, state):
    own = state["own"]
    own["m"] = 0.9 * own.get("m", 0) + 0.1 * grad
    own["v"] = 0.999 * own.get("v", 0) + 0.001 * grad**2
    return own["m"], own["v"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adadelta", {"weight_decay": 0.1}),
        ("Adam", {"lr": 0.1, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.1, "amsgrad": True, "betas": (0.5, 0.5)}),
        ("AdamW", {"lr": 0.1}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_follows_pytorchs_optimizer(name, options):
    fused, reference = getattr(optim, f"NpuFused{name}"), getattr(torch.optim, name)
    assert_same_training(lambda p: fused(p, **options), lambda p: reference(p, **options))


@pytest.mark.parametrize("global_norm", [False, True])
def test_lamb(global_norm):
    def move(p, grad, state, step):
        m, v = moments(grad / state["norm"].clamp(min=1) if global_norm else grad, state)
        direction = m / (v.sqrt() + 1e-6) + 0.1 * p
        return 0.1 * direction * p.norm().clamp(max=10) / direction.norm()

    assert_same_training(
        lambda p: optim.NpuFusedLamb(p, 0.1, weight_decay=0.1, use_global_grad_norm=global_norm),
        lambda p: Formula(p, move),
    )


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("warmup_linear", [0, 1, 2 / 3, 1 / 3]),
        ("warmup_constant", [0, 1, 1, 1]),
        ("warmup_cosine", [0, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
        ("warmup_poly", [0, 0.75**0.5, 0.5**0.5, 0.5]),
    ],
)
def test_bert_adam(schedule, shares):
    def move(p, grad, state, step):
        m, v = moments(grad / (state["norm"] + 1e-6), state)
        return 0.1 * shares[step] * (m / (v.sqrt() + 1e-6) + 0.01 * p)

    assert_same_training(
        lambda p: optim.NpuFusedBertAdam(p, 0.1, 0.25, 4, schedule), lambda p: Formula(p, move)
    )


def test_rmsprop_tf():
    def move(p, grad, state, step):
        own = state["own"]
        own["v"] = 0.9 * own.get("v", 1) + 0.1 * grad**2
        own["b"] = 0.5 * own.get("b", 0) + 0.01 * grad / (own["v"] + 1e-10).sqrt()
        return own["b"] + 0.1 * p

    assert_same_training(
        lambda p: optim.NpuFusedRMSpropTF(p, momentum=0.5, weight_decay=0.1, decoupled_decay=True),
        lambda p: Formula(p, move),
    )


def test_adamp_is_adamw_until_a_gradient_is_orthogonal_to_its_weight():
    assert_same_training(
        lambda p: optim.NpuFusedAdamP(p, 0.1, weight_decay=0.1, delta=0),
        lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.1),
    )
    weight = torch.tensor([[3.0, 4.0]]).npu()
    weight.grad = torch.tensor([[4.0, -3.0]]).npu()
    optim.NpuFusedAdamP([weight], 0.1, weight_decay=1).step()
    # Adam's direction (1, -1) loses its part along (0.6, 0.8), and the decay shrinks tenfold.
    assert_close(weight, torch.tensor([[2.97 - 0.112, 3.96 + 0.084]], dtype=torch.float64))


def with_gradients(*dtypes):
    params = [torch.ones(2, 2, dtype=dtype).npu().requires_grad_() for dtype in dtypes]
    sum(p.sum() for p in params).backward()
    return params


def test_a_restored_optimizer_continues_the_same_way():
    (first,) = with_gradients(torch.float32)
    optimizer = optim.NpuFusedAdam([first], 0.1)
    optimizer.step()
    second = first.detach().clone()
    restored = optim.NpuFusedAdam([second], 0.5)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    first.grad = second.grad = -first.grad
    optimizer.step(), restored.step()
    assert torch.equal(first, second)


def test_combined_buffers_share_memory_and_clipping_spans_dtypes():
    params = with_gradients(torch.float32, torch.float16, torch.float32)
    optimizer = optim.NpuFusedSGD(params, 1.0)
    wide, narrow = optimizer.get_combined_grads()
    assert (wide.numel(), narrow.numel()) == (8, 4)
    assert optimizer.get_combined_grads()[0].data_ptr() == wide.data_ptr()
    wide.mul_(2)
    assert math.isclose(optimizer.clip_grad_norm_fused_(3.0).item(), 6.0, rel_tol=1e-6)
    flat = optimizer.get_combined_params()[0]
    optimizer.step()
    assert_close(flat, torch.zeros(8))
    optimizer.zero_grad()
    assert not wide.any()


def test_a_private_format_survives_a_step():
    weight = torch_npu.npu_format_cast(torch.ones(3, 5).npu(), 29)
    weight.grad = torch.ones(3, 5).npu()
    optim.NpuFusedAdamW([weight], 0.5, weight_decay=0).step()
    assert torch_npu.get_npu_format(weight) == 29
    assert_close(weight, torch.full((3, 5), 0.5))


def test_refusals():
    params = with_gradients(torch.bfloat16)
    with pytest.raises(TypeError, match="float32 or float16"):
        optim.NpuFusedAdam(params).step()
    with chips.chip("generic"):
        optim.NpuFusedAdam(params, lr=0.5).step()
    assert_close(params[0], torch.full((2, 2), 0.5))
    with pytest.raises(ValueError, match="set_to_none"):
        optim.NpuFusedAdam(params).zero_grad(set_to_none=True)
    with pytest.raises(ValueError, match="Invalid lr"):
        optim.NpuFusedSGD(params, lr=-1)
    with pytest.raises(ValueError, match="Invalid betas"):
        optim.NpuFusedLamb(params, betas=(0.9, 1))
    with pytest.raises(RuntimeError, match="npu parameters only"):
        train(optim.NpuFusedAdam, torch.Tensor.cpu)
