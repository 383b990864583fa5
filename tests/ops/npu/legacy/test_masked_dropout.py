import numpy as np
import pytest
import torch

import chips
import torch_npu
from ops.harness import FLOATS, check, check_registration


def from_bits(mask, like):
    bits = np.unpackbits(mask.cpu().numpy(), count=like.numel(), bitorder="little")
    return torch.from_numpy(bits).reshape(like.shape)


def from_bytes(mask, like):
    return mask.cpu().flatten()[: like.numel()].reshape(like.shape)


def remembering(operator):
    """The operator, and a list that gets its results, so that a reference can use the mask."""
    results = []
    return lambda *args: results.extend(operator(*args)) or tuple(results), results


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_given_mask(dtype):
    def reference(x, mask, p):
        return x * from_bits(mask, x) / (1 - p), mask

    args = torch.randn(5, 7, dtype=dtype, requires_grad=True), torch.randint(256, (16,)).byte(), 0.3
    check(torch_npu.npu_dropout_do_mask, reference, *args, opcheck=dtype == torch.float32)
    with pytest.raises(RuntimeError, match="mask is too short"):
        torch_npu.npu_dropout_do_mask(args[0].npu(), args[1][:4].npu(), 0.3)


@pytest.mark.parametrize(
    ("name", "read", "size"),
    [("_npu_dropout", from_bits, 512), ("_dropout_with_byte_mask", from_bytes, 4000)],
)
def test_a_drawn_mask(name, read, size):
    x, dropout = torch.randn(40, 100, requires_grad=True), getattr(torch_npu, name)
    operator, results = remembering(dropout)
    _, mask = check(operator, lambda x, p: (x * read(results[1], x) / (1 - p), ...), x, 0.25)
    assert mask.numel() == size
    assert read(mask, x).float().mean() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(dropout(x.npu(), 0.25)[1], mask)
    assert not dropout(x.npu(), 1.0)[0].any()
    check_registration(dropout, x, 0.0)
    with pytest.raises(RuntimeError, match=r"probability is 1\.5"):
        dropout(x.npu(), 1.5)


def test_byte_mask_dropout_drops_only_in_training():
    x = torch.ones(100).npu()
    assert torch.equal(torch_npu.dropout_with_byte_mask(x, 0.5, False), x)
    assert torch_npu.dropout_with_byte_mask(x, 0.5, True).unique().tolist() == [0, 2]
    check_registration(torch_npu.dropout_with_byte_mask, x, 0.5, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dropout_with_add_softmax(dtype):
    def reference(x, addend, alpha, p, dim):
        weights = torch.softmax(alpha * x + addend, dim)
        return ..., weights, weights * from_bytes(results[0], x) / (1 - p)

    pair = [torch.randn(2, 3, 4, 5, dtype=dtype, requires_grad=True) for _ in range(2)]
    operator, results = remembering(torch_npu.npu_dropout_with_add_softmax)
    with chips.chip("generic"):
        check(operator, reference, *pair, 0.5, 0.3, -1)
        if dtype == torch.float32:
            # opcheck cannot differentiate an operator whose first result is an integer.
            constants = [tensor.detach() for tensor in pair]
            check_registration(torch_npu.npu_dropout_with_add_softmax, *constants, 0.5, 0.0, -1)
    with pytest.raises(RuntimeError, match="first two sizes of self is 6"):
        operator(pair[0].npu(), pair[1].npu(), 0.5, 0.3, -1)


def test_random_choice():
    x = torch.rand(6, 7) < 0.5
    true = {tuple(place) for place in x.nonzero().tolist()}

    def choose(count, *seeds):
        places, valid = torch_npu.npu_random_choice_with_mask(x.npu(), count, *seeds)
        assert (places.shape, places.dtype) == ((count, 2), torch.int32)
        return [tuple(place) for place in places[valid].tolist()]

    assert sorted(choose(50)) == sorted(true)
    assert len(set(choose(5)) & true) == 5
    assert choose(9) != choose(9)
    assert choose(9, 1, 2) == choose(9, 1, 2) != choose(9, 2, 1)
    check_registration(torch_npu.npu_random_choice_with_mask, x, 5, 1)


@pytest.mark.parametrize(("positives", "kept"), [(30, 5), (2, 2)])
def test_sub_sample(positives, kept):
    labels = torch.tensor([1] * positives + [0] * 40 + [-1] * 5).int().npu()
    result = torch_npu.npu_sub_sample(labels, 20, 0.25)
    assert ((result == 1).sum(), (result == 0).sum()) == (kept, 20 - kept)
    assert ((result == labels) | (result == -1)).all()
    assert not torch.equal(result, torch_npu.npu_sub_sample(labels, 20, 0.25))
    check_registration(torch_npu.npu_sub_sample, labels, 200, 0.5)


def test_exponential_noise():
    def draw(**options):
        return torch_npu.npu_sim_exponential_(torch.empty(20_000).npu(), 4.0, **options)

    host_state, noise = torch.get_rng_state(), draw()
    assert noise.mean().item() == pytest.approx(0.25, rel=0.03)
    assert (noise > 0.5).float().mean().item() == pytest.approx(np.exp(-2), rel=0.06)
    assert torch.equal(torch.get_rng_state(), host_state)
    seeded = [draw(generator=torch.Generator("npu").manual_seed(1)) for _ in range(2)]
    assert torch.equal(*seeded) and not torch.equal(noise, draw())
    check_registration(torch_npu.npu_sim_exponential_, torch.ones(3), torch.inf)
