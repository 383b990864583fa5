import pytest
import torch
from torch.nn import functional

import torch_npu
from ops.harness import FLOATS, HALVES, check, to_npu
from ops.npu.quantised import (
    Rounded,
    by_row,
    check_quantised,
    constant,
    integers,
    pack,
    packed_scales,
    refused,
    scales,
)
from torch_npu import npu_grouped_matmul
from torch_npu.emulator.testing import assert_close

# Three experts with 2, 0 and 4 rows, and one row to spare.
GROUP_LISTS = [torch.tensor(v) for v in ([2, 2, 6], [2, 0, 4], [[0, 2], [2, 4], [1, 0]])]
BY_ROWS = {"split_item": 2, "group_type": 0, "group_list": GROUP_LISTS[0]}


def per_expert(x, weight, bias=None):
    rows = [
        x[row].double() @ weight[e].double() + (0 if bias is None else bias[e])
        for row, e in enumerate([0, 0, 2, 2, 2, 2])
    ]
    return torch.stack([*rows, 0 * rows[0]])


def run(*args, **options):
    args, options = to_npu((args, BY_ROWS | options))
    (y,) = npu_grouped_matmul(*args, **options)
    return y


def bias_for(dtype, *shape):
    return torch.randn(shape, dtype=torch.float32 if dtype == torch.bfloat16 else dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", range(3))
@pytest.mark.parametrize("stacked", [True, False])
def test_groups_of_rows(dtype, kind, stacked):
    x, weight, bias = (
        torch.randn(7, 8, dtype=dtype),
        torch.randn(3, 5, 8, dtype=dtype).mT,
        bias_for(dtype, 3, 5),
    )
    weights, biases = ([t] if stacked else list(t) for t in (weight, bias))
    options = BY_ROWS | {"bias": biases, "group_list": GROUP_LISTS[kind], "group_list_type": kind}
    once = dtype == torch.float32 and kind == 1 and stacked
    expected = constant(per_expert(x, weight, bias))
    assert (
        check(npu_grouped_matmul, expected, [x], weights, **options, opcheck=once)[0].dtype == dtype
    )


def test_separate_inputs():
    def reference(x, weight, split_item=0, **_):
        results = [left @ right for left, right in zip(x, weight, strict=True)]
        return [torch.cat(results)] if split_item else results

    x, weight = [torch.randn(2, 3, 4), torch.randn(1, 2, 6)], [torch.randn(4, 5), torch.randn(6, 2)]
    check(npu_grouped_matmul, reference, x, weight, group_type=-1)
    x, weight = [x[0][0], x[1][0]], [weight[0], torch.randn(6, 5)]
    for group_list in (None, torch.tensor([3, 5])):
        check(npu_grouped_matmul, reference, x, weight, **BY_ROWS | {"group_list": group_list})
    refused(
        "gives [2, 3] rows, but x has [3, 2]",
        npu_grouped_matmul,
        x,
        weight,
        **BY_ROWS | {"group_list": torch.tensor([2, 5])},
    )


@pytest.mark.parametrize("split_item", [0, 3])
def test_a_list_as_the_group_list(split_item):
    x, weight = torch.randn(6, 8).half(), torch.randn(3, 8, 5).half()
    whole = per_expert(x, weight)[:6]
    expected = constant(*([whole] if split_item else whole.split([2, 0, 4])))
    options = {"group_list": [2, 2, 6], "split_item": split_item, "opcheck": not split_item}
    check(npu_grouped_matmul, expected, [x], list(weight), **options)


@pytest.mark.parametrize("dtype", HALVES)
def test_groups_along_k_give_the_gradient_of_the_weights(dtype):
    x, grad = torch.randn(7, 8, dtype=dtype), torch.randn(7, 5, dtype=dtype)
    weight = torch.zeros(3, 8, 5, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(per_expert(x, weight), weight, grad.double())
    once = dtype == torch.float16
    check(
        npu_grouped_matmul,
        constant(expected),
        [x.T],
        [grad],
        **BY_ROWS | {"group_type": 2},
        opcheck=once,
    )
    shares = list(grad[:6].split([2, 0, 4]))
    check(npu_grouped_matmul, constant(*expected), [x[:6].T], shares, group_type=2)

    def add(total, *_):
        return total + expected.view(total.shape)

    arguments = x, grad, GROUP_LISTS[0]
    check(torch_npu.npu_grouped_matmul_add, add, torch.randn(24, 5), *arguments, opcheck=once)
    in_place = torch_npu.npu_grouped_matmul_add_
    check(in_place, lambda t, *_: t.copy_(add(t)), torch.randn(3, 8, 5), *arguments, opcheck=once)


ACTIVATIONS = {
    0: lambda y: y,
    1: lambda y: y.clamp(min=0),
    2: lambda y: functional.gelu(y, approximate="tanh"),
    4: lambda y: y / (1 + (-1.702 * y).exp()),
    5: functional.silu,
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("act_type", ACTIVATIONS)
def test_int8_with_floating_results(dtype, act_type):
    x, weight, bias = integers(7, 8), integers(3, 8, 5), integers(3, 5).int()
    scale, rows = (
        scales(3, 5, dtype=dtype if dtype == torch.bfloat16 else torch.float32, size=1e-4),
        scales(7),
    )
    y = run(
        [x],
        [weight],
        bias=[bias],
        scale=[scale],
        per_token_scale=[rows],
        act_type=act_type,
        output_dtype=dtype,
    )
    values = per_expert(x, weight * scale[:, None].double(), bias * scale.double()) * rows[:, None]
    assert y.dtype == dtype
    assert_close(y, ACTIVATIONS[act_type](values))


def test_int8_with_integer_results():
    x, weight, scale = integers(7, 8), integers(3, 8, 5), scales(3, 5, size=0.005)
    assert_close(run([x], [weight], output_dtype=torch.int32), per_expert(x, weight).long())
    expected = constant(Rounded(per_expert(x, weight * scale[:, None].double())))
    check_quantised(
        npu_grouped_matmul,
        expected,
        [x],
        [weight],
        scale=[packed_scales(scale)],
        **BY_ROWS,
        opcheck=True,
    )


def int4_weights(groups=2):
    """Weights, their packed scales, what they stand for, and the matrix that assists the chip."""
    weight, scale = integers(3, 32, 64, bits=4), scales(3, groups, 64, size=0.01)
    real = weight * scale.double().repeat_interleave(32 // groups, 1)
    return weight, packed_scales(scale), real, 8 * real.sum(1).float()


def test_int4_weights():
    weight, scale, real, assist = int4_weights()
    x, rows = integers(7, 32, bits=4), scales(7)
    options = {"scale": [scale], "per_token_scale": [rows], "output_dtype": torch.float16}
    assert_close(run([pack(x)], [pack(weight)], **options), per_expert(x, real) * rows[:, None])

    x, offset = integers(7, 32), torch.randn(3, 1, 64) / 100
    y = run([x], [pack(weight)], bias=[assist], offset=[offset], **options)
    assert_close(y, per_expert(x, real + offset) * rows[:, None], terms=32)
    refused(
        "need bias: 8 * (weight * scale)",
        npu_grouped_matmul,
        [x],
        [pack(weight)],
        **options,
        **BY_ROWS,
    )


def test_int4_weights_as_a_view_of_nz_bytes():
    weight, scale, real, assist = int4_weights()
    packed = torch_npu.npu_format_cast(pack(weight).view(torch.int8).npu(), 29).view(torch.int32)
    x = integers(7, 32)
    options = to_npu(BY_ROWS | {"scale": [scale], "bias": [assist]})
    (y,) = npu_grouped_matmul([x.npu()], [packed], **options, output_dtype=torch.bfloat16)
    assert_close(y, per_expert(x, real), terms=32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("groups", [None, 1, 4])
def test_floating_inputs_with_integer_weights(dtype, groups):
    x, weight, bias = (
        torch.randn(7, 16, dtype=dtype),
        integers(3, 16, 8, bits=4),
        bias_for(dtype, 3, 8),
    )
    scale, offset = torch.randn((2, 3, groups, 8) if groups else (2, 3, 8), dtype=dtype)
    spread = [
        t.double().view(3, -1, 8).repeat_interleave(16 // (groups or 1), 1) for t in (scale, offset)
    ]
    y = run(
        [x],
        [pack(weight) if groups else weight],
        bias=[bias],
        antiquant_scale=[scale],
        antiquant_offset=[offset],
    )
    assert_close(y, per_expert(x, (weight + spread[1]) * spread[0], bias), terms=16)


def test_bad_arguments():
    x, weight = torch.ones(7, 8).bfloat16(), torch.ones(3, 8, 5).bfloat16()

    def fails(message, x=x, weight=weight, **options):
        refused(message, npu_grouped_matmul, [x], [weight], **BY_ROWS | options)

    fails("Requires manual passing group_type", group_type=None)
    fails("group_type is 1", group_type=1)
    fails("split_item must be", split_item=0)
    fails("group_list has dtype int32", group_list=GROUP_LISTS[0].int())
    fails("group_list has shape (2,), but it must be (3,)", group_list=GROUP_LISTS[0][:2])
    fails("must hold running totals", group_list=GROUP_LISTS[1])
    fails("covers 10 rows, but there are only 7", group_list_type=1)
    fails("bias has dtype bfloat16, but it must be float32", bias=[weight[:, 0]])
    fails("weight has dtype float16", weight=weight.half())
    fails("holds 5 rows, but the input has 8", weight=weight.mT)
    fails("x must not be a transposed view", x=x.T.contiguous().T)
    fails("x must be a transposed view", weight=weight[0], group_type=2)
    fails("scale has no use", scale=[torch.ones(3, 5)])
    fails("need antiquant_scale", weight=weight.char())
    fails("act_type needs int8", act_type=1)
    fails("activation_input is reserved", activation_input=[x])
    fails("x_dtype, which is for the Ascend 950's types", x_dtype=0, error=NotImplementedError)
    fails("tuning_config[1]=1 is not implemented", tuning_config=[0, 1], error=NotImplementedError)
    pairs = torch.tensor([[0, 1], [3, 3]])
    fails("the first column of group_list holds 3", group_list=pairs, group_list_type=2)
    fails(
        "has dtype float32",
        x.char(),
        weight.char(),
        scale=[torch.ones(3, 5)],
        output_dtype=torch.bfloat16,
    )
    with pytest.raises(RuntimeError, match="same device"):
        npu_grouped_matmul([x.npu()], [weight.npu()], **BY_ROWS)


def gated(values, smooth_scale=1):
    gate, linear = values.chunk(2, 1)
    return by_row(functional.silu(gate) * linear * smooth_scale)


def blocked(weight):
    """NZ order, as a 5-D tensor."""
    experts, k, n = weight.shape
    width = 32 // weight.itemsize
    return weight.view(experts, k // 16, 16, n // width, width).movedim(3, 1).contiguous()


ARRANGEMENTS = {
    "NZ": lambda w: torch_npu.npu_format_cast(w, 29),
    "a 5-D view of NZ": lambda w: torch_npu.npu_format_cast(w, 29).view(blocked(w).shape),
    "blocked by hand": blocked,
    "blocked by hand, then cast": lambda w: torch_npu.npu_format_cast(blocked(w), 29),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_swiglu_quant_takes_nz_weights_in_every_form(arrange):
    def first(x, weight, scale, rows, ends):
        return torch_npu.npu_grouped_matmul_swiglu_quant(x, arrange(weight), ends, scale, rows)[:2]

    def second(x, weight, scale, *others):
        return torch_npu.npu_grouped_matmul_swiglu_quant_v2(x, [arrange(weight)], [scale], *others)

    def reference(x, weight, scale, rows, _):
        return gated(per_expert(x, weight * scale[:, None]) * rows[:, None])

    arguments = integers(7, 32), integers(3, 32, 64), scales(3, 64, size=1e-4), scales(7)
    for operator in (first, second):
        check_quantised(operator, reference, *arguments, GROUP_LISTS[0])


def test_swiglu_quant_with_int4_weights():
    first, second = (
        torch_npu.npu_grouped_matmul_swiglu_quant,
        torch_npu.npu_grouped_matmul_swiglu_quant_v2,
    )
    weight, scale, real, assist = int4_weights()
    x, rows = integers(7, 32), scales(7, size=0.1)
    expected = gated(per_expert(x, real) * rows[:, None])
    arguments = x, blocked(pack(weight)), GROUP_LISTS[0], scale, rows
    check_quantised(
        first, constant(*expected, torch.tensor(0.0)), *arguments, bias=assist, opcheck=True
    )
    options = {"weight_assist_matrix": [assist], "dequant_mode": 1, "group_list_type": 1}
    check_quantised(
        second,
        constant(*expected),
        x,
        [pack(weight)],
        [scale],
        rows,
        GROUP_LISTS[1],
        **options,
        opcheck=True,
    )

    weight, scale, real, _ = int4_weights(groups=1)
    x, smooth = integers(7, 32, bits=4), scales(3, 32)
    expected = gated(per_expert(x, real) * rows[:, None], smooth[[0, 0, 2, 2, 2, 2, 0]])
    arguments = [scale[:, 0]], rows, GROUP_LISTS[0]
    check_quantised(
        second, constant(*expected), pack(x), [pack(weight)], *arguments, smooth_scale=smooth
    )
    refused("it must be FRACTAL_NZ", second, x, [weight], *arguments)


@pytest.mark.parametrize("bits", [8, 4])
def test_finalize_routing(bits):
    weight, scale, real, assist = int4_weights(groups=1)
    x, rows, logit = integers(7, 32), scales(7, size=0.01), torch.rand(7)
    shared, tokens = torch.randn(2, 64).bfloat16(), torch.tensor([3, 0, 1, 3, 0, 2, -1])
    options = {"pertoken_scale": rows, "logit": logit, "row_index": tokens, "output_bs": 4}
    options |= {"shared_input": shared, "shared_input_weight": 0.5, "shared_input_offset": 1}
    expected = functional.pad(0.5 * shared.double(), (0, 0, 1, 1))
    for token, row in zip(
        tokens, per_expert(x, real) * rows[:, None] * logit[:, None], strict=True
    ):
        expected[token] += row
    operator = torch_npu.npu_grouped_matmul_finalize_routing
    if bits == 4:
        options |= {"scale": scale, "bias": assist, "opcheck": True}
        check(operator, constant(expected), x, pack(weight), GROUP_LISTS[1], **options)
        return
    options["scale"] = scale[:, 0].int().view(torch.float32)
    check(
        lambda x, w, *a, **o: operator(x, ARRANGEMENTS["NZ"](w), *a, **o),
        constant(expected),
        x,
        weight,
        GROUP_LISTS[1],
        **options,
    )
    refused("it must be FRACTAL_NZ", operator, x, weight, GROUP_LISTS[1], **options)
