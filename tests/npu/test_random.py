import copy
import struct

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import DefaultDeviceType, checkpoint

from torch_npu._chips.settings import settings


def ones(*shape):
    return torch.ones(*shape, device="npu")


def attention():
    q = torch.arange(128.0, device="npu").reshape(1, 2, 8, 8).sin()
    return F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)


DRAWS = {
    "rand": lambda: torch.rand(32, device="npu"),
    "randn": lambda: torch.randn(32, device="npu"),
    "randn half": lambda: torch.randn(32, device="npu", dtype=torch.float16),
    "randint": lambda: torch.randint(1000, (32,), device="npu"),
    "randperm": lambda: torch.randperm(32, device="npu"),
    "rand_like": lambda: torch.rand_like(ones(32)),
    "normal": lambda: torch.normal(ones(32), ones(32)),
    "bernoulli": lambda: torch.bernoulli(ones(64) / 2),
    "bernoulli_": lambda: ones(64).bernoulli_(0.5),
    "multinomial": lambda: torch.multinomial(ones(32), 32),
    "multinomial with replacement": lambda: torch.multinomial(ones(32), 32, True),
    "poisson": lambda: torch.poisson(ones(32) * 9),
    "binomial": lambda: torch.binomial(ones(32) * 9, ones(32) / 2),
    "exponential_": lambda: ones(32).exponential_(),
    "cauchy_": lambda: ones(32).cauchy_(),
    "geometric_": lambda: ones(32).geometric_(0.2),
    "log_normal_": lambda: ones(32).log_normal_(),
    "gamma": lambda: torch.distributions.Gamma(ones(32), 1).sample(),
    "dirichlet": lambda: torch.distributions.Dirichlet(ones(32)).sample(),
    "dropout": lambda: F.dropout(ones(64)),
    "native_dropout": lambda: torch.native_dropout(ones(64), 0.5, True)[0],
    "dropout2d": lambda: F.dropout2d(ones(8, 8, 1, 1)),
    "alpha_dropout": lambda: F.alpha_dropout(ones(64), training=True),
    "rrelu": lambda: F.rrelu(-ones(32), training=True),
    "gumbel_softmax": lambda: F.gumbel_softmax(ones(32)),
    "attention": attention,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_come_from_the_devices_generator_alone(draw):
    cpu, own, other = torch.get_rng_state(), *torch.npu.get_rng_state_all()
    first, second = draw(), draw()
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu)
    assert torch.equal(torch.npu.get_rng_state(1), other)
    torch.rand(3)
    torch.npu.set_rng_state(own)
    assert torch.equal(draw(), first)


def test_every_random_operator_with_an_engine_kernel_takes_a_generator():
    """Without that argument, the bridge could not keep a kernel off the CPU's generator."""
    engine, device = map(
        torch._C._dispatch_get_registrations_for_dispatch_key, ("CPU", "PrivateUse1")
    )
    unreachable = set()
    for name in set(engine) & set(device):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.nondeterministic_seeded in op.tags and "Generator" not in str(op._schema):
                unreachable.add(packet)
    # Dropout has a kernel of our own, and the CPU's attention kernel refuses dropout.
    assert unreachable <= {
        "native_dropout",
        "_fused_sdp_choice",
        "_scaled_dot_product_flash_attention_for_cpu",
    }


def state(seed, offset):
    return torch.tensor(list(struct.pack("<QQ", seed, offset)), dtype=torch.uint8)


@pytest.mark.skipif(settings().engine != "cpu", reason="each engine has its own numbers")
def test_a_stored_state_gives_the_same_numbers_in_every_release():
    torch.npu.set_rng_state(state(seed=0x0123456789ABCDEF, offset=40))
    assert torch.randint(1000, (6,), device="npu").tolist() == [910, 349, 204, 628, 612, 507]
    assert (torch.rand(3, device="npu") * 2**24).tolist() == [5679419, 14051321, 11931354]
    assert torch.randperm(6, device="npu").tolist() == [3, 4, 5, 2, 1, 0]
    assert torch.randn(3, device="npu").tolist() == pytest.approx(
        [-0.6513637, 1.1942506, -0.1587351], abs=1e-6
    )
    assert torch.equal(torch.npu.get_rng_state(), state(seed=0x0123456789ABCDEF, offset=56))


def test_the_state_is_a_seed_and_an_offset():
    torch.npu.set_rng_state(state(9, 8))
    assert (torch.npu.initial_seed(), torch.npu._get_rng_state_offset()) == (9, 8)
    torch.npu.set_rng_state(state(3, 8)[:8])
    assert torch.equal(torch.npu.get_rng_state(), state(3, 0))
    for wrong, complaint in ((torch.get_rng_state(), "wrong size"), (state(1, 2), "multiple of 4")):
        with pytest.raises(RuntimeError, match=complaint):
            torch.npu.set_rng_state(wrong)
    assert torch.equal(torch.npu.get_rng_state(), state(3, 0))


def test_seeding_reaches_the_current_device_or_all():
    def seeds():
        return [generator.initial_seed() for generator in torch.npu.default_generators]

    torch.manual_seed(4)
    with torch.npu.device(1):
        torch.npu.manual_seed(5)
    assert seeds() == [4, 5]
    torch.npu.seed()
    assert seeds()[0] != 4
    assert seeds()[1] == 5
    torch.npu.seed_all()
    assert seeds()[0] == seeds()[1] != 5


def test_a_generator_of_ones_own_leaves_the_default_alone():
    generator, before = torch.Generator("npu").manual_seed(0), torch.npu.get_rng_state()
    twin = copy.deepcopy(generator)
    drawn = torch.rand(8, device="npu", generator=generator)
    assert torch.equal(torch.npu.get_rng_state(), before)
    assert torch.equal(drawn, torch.rand(8, device="npu", generator=twin))
    assert torch.equal(drawn, torch.rand(8, device="npu"))  # the tests seed with 0


def test_a_generator_must_be_on_the_device_that_it_serves():
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(1, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.rand(1, generator=torch.Generator("npu"))


def test_fork_rng_restores_the_state():
    with torch.random.fork_rng(devices=[0], device_type="npu"):
        inside = torch.rand(4, device="npu")
    assert torch.equal(inside, torch.rand(4, device="npu"))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_dropout_and_autocast(use_reentrant):
    assert DefaultDeviceType.get_device_type() == "npu"
    x, identity = ones(8, 8).requires_grad_(), torch.eye(8, device="npu")
    with torch.autocast("npu"):
        y = checkpoint(lambda x: F.dropout(x @ identity), x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert y.dtype == torch.float16
    assert torch.equal(x.grad, y.float())
