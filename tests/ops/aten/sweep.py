"""What the sweeps over PyTorch's operator and module databases share."""

import math
import os
import zlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import torch_npu
from torch_npu import Format
from torch_npu.emulator.testing import assert_close

FULL = os.environ.get("FULL_SWEEP") == "1"
HALF_TYPES = (torch.float16, torch.bfloat16)


def cases(candidates, exclusions, one_in):
    """Parameters for a fixed share of `{name: values}`. An excluded case must fail."""
    for name, values in candidates.items():
        if reason := exclusions.get(name):
            yield pytest.param(*values, id=name, marks=pytest.mark.xfail(reason=reason))
        elif FULL or zlib.crc32(name.encode()) % one_in == 0:
            yield pytest.param(*values, id=name)


def spread(items, count):
    """Up to `count` items, from the first to the last."""
    items = list(items)
    if len(items) <= count:
        return items
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def private_format(shape):
    if len(shape) in (1, 4):
        return (Format.NC1HWC0, Format.FRACTAL_Z)[sum(shape) % 2]
    return Format.NDC1HWC0 if len(shape) == 5 else Format.FRACTAL_NZ


def copy_to(value, device, private=False):
    """Copy a tensor with its whole storage, so that its strides and offset survive."""
    if isinstance(value, (str, torch.device)) and str(value) == "cpu":
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    value = value.resolve_conj()
    whole = value.new_empty(0).set_(value.untyped_storage())
    if whole.numel() == value.numel():
        whole = whole.view(value.shape)
    whole = whole.to(device, copy=True)
    if private and whole.dim() and whole.numel():
        whole = torch_npu.npu_format_cast(whole, private_format(whole.shape))
    view = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.detach().requires_grad_(value.requires_grad)


def dense(tensor):
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.to_dense()


def gradients(outputs, inputs):
    """The gradients of the inputs, for fixed random gradients of the outputs."""
    sources = [t for t in tensors_in(inputs) if t.requires_grad]
    ends = [dense(t) for t in tensors_in(outputs) if t.requires_grad]
    if not (sources and ends):
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(t.shape, generator=generator).to(t.device, t.dtype) for t in ends]
    return list(torch.autograd.grad(ends, sources, seeds, allow_unused=True))


def assert_same(actual, expected, values=True, terms=1):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert type(got) is type(wanted)
            assert not values or got == wanted or (got != got and wanted != wanted)
            continue
        assert got.device.type == "npu"
        assert (got.dtype, got.layout) == (wanted.dtype, wanted.layout)
        if values:
            assert_close(dense(got.detach()).cpu(), dense(wanted.detach()), terms=terms)
        else:
            assert dense(got).shape == dense(wanted).shape


def _widened(value, dtype):
    if isinstance(value, torch.Tensor):
        value = copy_to(value.detach(), "cpu") if value.is_cpu else value.cpu()
        return value.to(_widened(value.dtype, dtype))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return dtype
    if isinstance(value, torch.dtype) and value.is_complex:
        return dtype.to_complex()
    return torch.device("cpu") if isinstance(value, torch.device) else value


class RoundsOnce(TorchDispatchMode):
    """Checks each half-precision kernel against float64 on the very inputs that it was given.

    A composite rounds between its kernels on any device, so its end result has no such bound.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        has_no_reference = (
            operator.is_view
            or {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(operator.tags)
            or "empty" in name
            or "as_strided" in name
            or "zerotensor" in name
        )
        if has_no_reference and "attention" not in name:
            return operator(*args, **kwargs)
        # Over a single element, this gradient cancels to zero only as closely as float32 allows.
        cancels = name == "native_layer_norm_backward" and math.prod(args[2]) == 1
        dtype = torch.float32 if cancels else torch.float64
        wide_args, wide_kwargs = tree_map(lambda value: _widened(value, dtype), (args, kwargs))
        actual = operator(*args, **kwargs)
        if any(t.dtype in HALF_TYPES for t in tensors_in(actual)):
            terms = max((t.numel() for t in tensors_in(args)), default=1)
            expected = operator(*wide_args, **wide_kwargs)
            for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
                if isinstance(got, torch.Tensor) and got.dtype in HALF_TYPES:
                    if name == "_prelu_kernel_backward":  # the chip sums the weight's gradient
                        wanted = wanted.sum_to_size(got.shape)
                    self.compare(operator, dense(got.cpu()), dense(wanted), terms)
        return actual

    def compare(self, operator, actual, expected, terms):
        try:
            assert_close(actual, expected, terms=terms)
        except AssertionError as error:
            raise AssertionError(f"{operator}: {error}") from None
