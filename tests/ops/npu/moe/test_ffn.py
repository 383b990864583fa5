import pytest
import torch
from torch.nn import functional

from ops.harness import HALVES, check, to_npu
from ops.npu.quantised import integers, packed_scales, refused, scales
from torch_npu import npu_ffn
from torch_npu.emulator.testing import assert_close

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "fastgelu": lambda y: functional.silu(1.702 * y) / 1.702,
    "geglu": lambda y: y[..., :6] * functional.gelu(y[..., 6:]),
    "swiglu": lambda y: y[..., :6] * functional.silu(y[..., 6:]),
    "reglu": lambda y: y[..., :6] * functional.relu(y[..., 6:]),
}
OWNERS = [0, 0, 2, 2, 2]


def normal(dtype, *shapes):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def linear(x, weights):
    return torch.einsum("ti,tio->to", x.double(), weights[OWNERS].double())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_one_expert(activation):
    def reference(x, weight1, weight2, activation, bias1, bias2, **_):
        return ACTIVATIONS[activation](x @ weight1 + bias1) @ weight2 + bias2

    width = 12 if activation.endswith("glu") else 6
    *arguments, bias1, bias2 = normal(torch.float16, (2, 3, 4), (4, width), (6, 4), (width,), (4,))
    options = {"bias1": bias1, "bias2": bias2, "inner_precise": 1, "opcheck": activation == "geglu"}
    check(npu_ffn, reference, *arguments, activation, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "groups", [{"expert_tokens": [2, 0, 3]}, {"expert_tokens_index": [2, 2, 5]}]
)
@pytest.mark.parametrize("quantised", [False, True])
def test_several_experts(dtype, groups, quantised):
    def reference(x, weight1, weight2, _, **options):
        if quantised:
            weight1, weight2 = (
                (weight + options[f"antiquant_offset{i}"][:, None])
                * options[f"antiquant_scale{i}"][:, None]
                for i, weight in ((1, weight1), (2, weight2))
            )
        return linear(functional.silu(linear(x, weight1)), weight2)

    x, *weights = normal(dtype, (5, 4), (3, 4, 6), (3, 6, 4))
    options = dict(groups)
    if quantised:
        weights = [integers(*weight.shape) for weight in weights]
        for i, width in ((1, 6), (2, 4)):
            options[f"antiquant_scale{i}"] = scales(3, width, dtype=dtype, size=0.01)
            options[f"antiquant_offset{i}"] = torch.randn(3, width, dtype=dtype)
    assert check(npu_ffn, reference, x, *weights, "silu", **options).dtype == dtype


@pytest.mark.parametrize("dtype", HALVES)
def test_int8(dtype):
    x, weight1, weight2, bias1 = (
        integers(5, 4),
        integers(3, 4, 6),
        integers(3, 6, 4),
        integers(3, 6).int(),
    )
    # Powers of two keep the hidden values exact, so that both sides round them alike.
    first, scale = 2.0 ** -torch.randint(8, 10, (3, 6)), 2.0 ** torch.randint(2, (3,))
    second, offset = scales(3, 4, size=0.01), torch.tensor([0.25, 0, -3])
    stored = packed_scales if dtype == torch.float16 else torch.Tensor.bfloat16
    options = {"deq_scale1": stored(first), "deq_scale2": stored(second), "bias1": bias1}
    options |= {"scale": scale, "offset": offset, "expert_tokens": [2, 0, 3], "output_dtype": dtype}
    y = npu_ffn(*to_npu((x, weight1, weight2)), "relu", **to_npu(options))
    hidden = ((linear(x, weight1) + bias1[OWNERS]) * first[OWNERS]).relu()
    hidden = (hidden * scale[OWNERS, None] + offset[OWNERS, None]).round().clamp(-128, 127)
    assert y.dtype == dtype
    assert_close(y, linear(hidden, weight2) * second[OWNERS])


def test_bad_arguments():
    x, first, second = normal(torch.float16, (5, 4), (3, 4, 6), (3, 6, 4))
    refused("activation is 'tanh'", npu_ffn, x, first[0], second[0], "tanh")
    refused("weight1 has shape (3, 4, 6)", npu_ffn, x, first, second, "relu")
    refused("must cover all rows", npu_ffn, x, first, second, "relu", expert_tokens=[1, 1, 1])
    refused("weight2 must have 4 columns", npu_ffn, x, first[0], second[0, :, :3], "relu")
    refused("inner_precise=1", npu_ffn, x, first[0], second[0, :3], "swiglu")
    refused("x has dtype float32", npu_ffn, x.float(), first[0].float(), second[0].float(), "relu")
    refused("an int8 x needs scale", npu_ffn, x.char(), first[0].char(), second[0].char(), "relu")
