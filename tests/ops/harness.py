"""Checks a fused operator against a reference. Import it as `from ops.harness import ...`."""

import logging
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import chips
from torch_npu.emulator.testing import assert_close

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)


def leaves(*shapes, dtype=torch.float32):
    """Normal random tensors that require a gradient."""
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def to_npu(values):
    return pytree.tree_map_only(torch.Tensor, lambda t: _leaf(t, t.detach().to("npu")), values)


def check(operator, reference, *args, terms=1, opcheck=False, **kwargs):
    """Assert that `operator` on the npu agrees with `reference` on the CPU; return its results.

    Give CPU tensors in the dtypes under test. Both get the same arguments, but the reference gets
    floating tensors as float64. It returns every result, with `...` for one not to compare.
    Writes to arguments are compared too, and so are the gradients of those that require one.
    Floating results must have a floating argument's dtype or float32, so assert on what is
    returned where that says too little. `opcheck` costs about 0.3 s: ask once for each operator.
    `opcheck="static"` traces with fixed sizes, which is much faster for a long recomputed gradient.
    """
    ours = to_npu((args, kwargs))
    theirs = pytree.tree_map_only(torch.Tensor, _to_float64, (args, kwargs))
    results = operator(*ours[0], **ours[1])
    expected = reference(*theirs[0], **theirs[1])
    pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(expected), strict=True)
    pairs = [(got, wanted) for got, wanted in pairs if wanted is not ...]
    inputs = list(zip(_tensors(ours), _tensors(theirs), strict=True))
    dtypes = {torch.float32, *(got.dtype for got, _ in inputs)}
    for i, (got, wanted) in enumerate(pairs):
        if isinstance(wanted, torch.Tensor):
            assert got.device.type == "npu"
            assert not got.is_floating_point() or got.dtype in dtypes or not inputs
            _compare(f"result {i}", got, wanted, terms)
        else:
            assert got == wanted
    for i, (got, wanted) in enumerate(inputs):
        _compare(f"tensor argument {i} after the call", got, wanted, terms)
    _check_gradients(pairs, [pair for pair in inputs if pair[0].requires_grad], terms)
    if opcheck:
        check_registration(operator, *args, static=opcheck == "static", **kwargs)
    return results


def check_rounded_and_exact(operator, reference, *args, opcheck=True, **kwargs):
    """For operators that take only half precision, and whose gradients start from rounded results.

    Give float32 tensors. Results are checked in float16, and gradients in float32, which takes the
    generic chip.
    """

    def halve(tensor):
        return tensor.detach().half() if tensor.is_floating_point() else tensor

    rounded = pytree.tree_map_only(torch.Tensor, halve, (args, kwargs))
    check(operator, reference, *rounded[0], **rounded[1])
    with chips.chip("generic"):
        check(operator, reference, *args, opcheck=opcheck, **kwargs)


def check_registration(operator, *args, static=False, **kwargs):
    """`torch.library.opcheck` on npu copies of the arguments."""
    args, kwargs = to_npu((args, kwargs))
    if isinstance(operator, torch._ops.OpOverloadPacket):
        name = torch._C._jit_resolve_packet(operator._qualified_op_name, *args, **kwargs)
        operator = getattr(operator, name)
    # PyTorch's autograd test refuses every device but its own, so the same is asked here.
    if any(tensor.requires_grad for tensor in _tensors((args, kwargs))):
        keys = ("Autograd", "CompositeImplicitAutograd")
        assert any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), k) for k in keys)
    tests = (
        "test_schema",
        "test_faketensor",
        f"test_aot_dispatch_{'static' if static else 'dynamic'}",
    )
    # pytest's handler on this logger would make PyTorch print every graph: a quarter of the time.
    with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        torch.library.opcheck(operator, args, kwargs, test_utils=tests)


def _check_gradients(pairs, inputs, terms):
    if not inputs:
        return
    pairs = [(got, wanted) for got, wanted in pairs if getattr(got, "requires_grad", False)]
    assert pairs, "no result requires a gradient"
    seeds = [torch.randn(got.shape).to(got.dtype) for got, _ in pairs]
    found = [
        torch.autograd.grad(
            [pair[side] for pair in pairs],
            [leaf[side] for leaf in inputs],
            [seed.to(pair[side]) for seed, pair in zip(seeds, pairs, strict=True)],
            materialize_grads=True,
        )
        for side in (0, 1)
    ]
    for i, (got, wanted) in enumerate(zip(*found, strict=True)):
        _compare(f"gradient {i}", got, wanted, terms)


def _compare(subject, got, wanted, terms):
    try:
        assert_close(got.detach(), wanted.detach(), terms=terms)
    except AssertionError as error:
        raise AssertionError(f"{subject}: {error}") from None


def _tensors(values):
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _to_float64(tensor):
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return _leaf(tensor, tensor.detach().to(dtype, copy=True))


def _leaf(model, copy):
    return copy.requires_grad_(model.requires_grad)
