"""Where the bytes lie, and that reads and writes through any view find them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from launches import on_our_kernels
from torch_npu import Format, get_npu_format, npu_format_cast
from torch_npu._core import native

RANKS = {
    Format.NC1HWC0: (1, 4),
    Format.FRACTAL_Z: (1, 4),
    Format.FRACTAL_NZ: (2, 5),
    Format.FRACTAL_NZ_C0_8: (2, 3),
    Format.NDC1HWC0: (5, 5),
    Format.FRACTAL_Z_3D: (5, 5),
    Format.NDHWC: (5, 5),
}
DTYPES = [torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def blocks(size, block=16):
    return -(-size // block)


def physical(x, format):
    """The vendor's table of positions, written out with index arrays."""
    if format in (Format.NC1HWC0, Format.FRACTAL_Z) and x.dim() < 4:
        x = x.reshape(1, *x.shape, *[1] * (3 - x.dim()))
    index = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    if format in (Format.FRACTAL_NZ, Format.FRACTAL_NZ_C0_8):
        c0 = 8 if format == Format.FRACTAL_NZ_C0_8 else 32 if x.itemsize == 1 else 16
        (*batch, M, K), (*b, m, k) = x.shape, index
        shape, at = (
            (*batch, blocks(K, c0), blocks(M), 16, c0),
            (*b, k // c0, m // 16, m % 16, k % c0),
        )
    elif x.dim() == 4:
        (N, C, H, W), (n, c, h, w) = x.shape, index
        if format == Format.NC1HWC0:
            shape, at = (N, blocks(C), H, W, 16), (n, c // 16, h, w, c % 16)
        else:
            shape = (blocks(C) * H * W, blocks(N), 16, 16)
            at = ((c // 16 * H + h) * W + w, n // 16, n % 16, c % 16)
    else:
        (N, C, D, H, W), (n, c, d, h, w) = x.shape, index
        if format == Format.NDHWC:
            shape, at = (N, D, H, W, C), (n, d, h, w, c)
        elif format == Format.NDC1HWC0:
            shape, at = (N, D, blocks(C), H, W, 16), (n, d, c // 16, h, w, c % 16)
        else:
            shape = (D * blocks(C) * H * W, blocks(N), 16, 16)
            at = (((d * blocks(C) + c // 16) * H + h) * W + w, n // 16, n % 16, c % 16)
    return x.new_zeros(shape).index_put(at, x).flatten()


def assert_stored_as(tensor, values, format):
    expected = physical(values, format)
    assert get_npu_format(tensor) == format
    assert torch_npu.get_storage_size(tensor) == expected.numel()
    assert torch.equal(native.physical_bytes(tensor).cpu(), expected.view(torch.uint8))
    assert torch.equal(tensor.cpu(), values)


@st.composite
def tensors(draw):
    format = draw(st.sampled_from(sorted(RANKS)))
    low, high = RANKS[format]
    sizes = st.lists(st.sampled_from([1, 2, 3, 16, 19, 35]), min_size=low, max_size=high)
    shape = draw(sizes.filter(lambda shape: math.prod(shape) < 30_000))
    return torch.randint(1, 100, shape).to(draw(st.sampled_from(DTYPES))), format


def draw_view(draw, x):
    """A function that takes one random view of a tensor shaped like `x`."""
    kind = draw(st.sampled_from(["slice", "select", "permute", "flat", "bytes", "strided"]))
    if kind == "flat" and x.is_contiguous() and x.numel():
        start = draw(st.integers(0, x.numel() - 1))
        stop = draw(st.integers(start, x.numel()))
        return lambda t: t.view(-1)[start:stop]
    if kind == "bytes" and x.is_contiguous() and x.dim() and x.stride(-1) == 1:
        return lambda t: t.view(torch.uint8)
    if kind == "strided" and x.is_contiguous() and x.numel() >= 24:
        return lambda t: t.as_strided((2, 3), (1, x.numel() // 4))
    if kind == "permute":
        order = draw(st.permutations(range(x.dim())))
        return lambda t: t.permute(order)
    if not x.dim() or not x.numel():
        return lambda t: t
    dim = draw(st.integers(0, x.dim() - 1))
    start = draw(st.integers(0, x.shape[dim] - 1))
    if kind == "select":
        return lambda t: t.select(dim, start)
    part = slice(start, draw(st.integers(start, x.shape[dim])), draw(st.integers(1, 3)))
    return lambda t: t[(slice(None),) * dim + (part,)]


WRITES = {
    "add": lambda t: t.add_(1),
    "fill": lambda t: t.fill_(7),
    "copy": lambda t: t.copy_(torch.arange(t.numel()).view(t.shape) % 50),
    "out": lambda t: torch.add(t.flip(list(range(t.dim()))), 1, out=t),
    "masked": lambda t: t.masked_fill_(t == 7, 8),
}


@given(tensors())
def test_a_cast_puts_each_element_in_its_place(case):
    values, format = case
    assert_stored_as(npu_format_cast(values.npu(), format), values, format)


# Large enough for our own kernels, and for several uneven tiles along each dimension.
@pytest.mark.parametrize("dtype", DTYPES[:2] + DTYPES[3:5], ids=str)
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (Format.NC1HWC0, (2, 47, 67, 71)),
        (Format.NC1HWC0, (701, 40, 1, 1)),
        (Format.FRACTAL_Z, (131, 549, 1, 3)),
        (Format.FRACTAL_NZ, (2, 67, 4379)),
        (Format.FRACTAL_NZ_C0_8, (2309, 21)),
        (Format.NDHWC, (2, 37, 5, 9, 11)),
    ],
    ids=str,
)
def test_large_casts(format, shape, dtype):
    values = torch.randint(-100, 100, shape).to(dtype)
    with on_our_kernels("format transfer"):
        tensor = npu_format_cast(values.npu(), format)
    assert_stored_as(tensor, values, format)
    assert torch.equal(tensor[1:, 3:].cpu(), values[1:, 3:])


@settings(max_examples=300)
@given(tensors(), st.data())
def test_views_and_writes_agree_with_the_cpu(case, data):
    values, format = case
    tensor = npu_format_cast(values.npu(), format)
    expected, view = values, tensor
    for _ in range(data.draw(st.integers(1, 3))):
        take = draw_view(data.draw, expected)
        expected, view = take(expected), take(view)
    assert get_npu_format(view) == format
    assert torch.equal(view.cpu(), expected)

    write = WRITES[data.draw(st.sampled_from(sorted(WRITES)))]
    write(expected), write(view)
    stored = native.physical_bytes(tensor).cpu()
    assert torch.equal(stored, physical(values, format).view(torch.uint8))


@pytest.mark.parametrize("format", RANKS, ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64], ids=str)
def test_large_tensors_take_the_packing_kernel(format, dtype):
    shape = {3: (5, 150, 131), 4: (19, 35, 13, 17), 5: (17, 35, 3, 7, 33)}[RANKS[format][1]]
    values = torch.randint(1, 100, shape).to(dtype)
    assert_stored_as(npu_format_cast(values.npu(), format), values, format)


def test_every_pair_of_formats_converts():
    values = torch.randn(3, 17, 2, 5)
    for first, second in itertools.permutations([3, 4, 29], 2):
        converted = npu_format_cast(npu_format_cast(values.npu(), first), second)
        assert_stored_as(converted, values, Format(second))


def test_a_write_touches_only_its_own_part_of_the_storage():
    """Repacking more would make a loop over rows quadratic, and would restore this padding."""
    tensor = npu_format_cast(torch.ones(40, 20, dtype=torch.int8).npu(), Format.FRACTAL_NZ)
    raw = native.physical_bytes(tensor).view(48, 32)
    raw[:, 20:] = 9
    tensor[3] += 1
    assert raw[:, 20:].eq(9).all() and raw[3, :20].eq(2).all() and raw[4, :20].eq(1).all()


def test_two_views_of_one_storage_in_one_call():
    values = torch.randn(6, 20)
    tensor = npu_format_cast(values.npu(), Format.FRACTAL_NZ)
    for t in (values, tensor):
        torch.add(t[0], t[2], out=t[1])
    assert_stored_as(tensor, values, Format.FRACTAL_NZ)
    with pytest.raises(RuntimeError, match="single memory location"):
        tensor[1:].add_(tensor[:-1])


def test_padding_is_out_of_bounds():
    tensor = npu_format_cast(torch.ones(2, 3).npu(), Format.FRACTAL_NZ)
    assert tensor.untyped_storage().nbytes() == 24
    with pytest.raises(RuntimeError, match="out of bounds"):
        tensor.as_strided((7,), (1,))


def test_padding_is_zero_in_recycled_memory():
    values = torch.ones(1, 3, 100, 100)
    torch.full((16 * 100 * 100,), math.nan, device="npu")
    assert_stored_as(npu_format_cast(values.npu(), 3), values, Format.NC1HWC0)


@given(tensors())
def test_a_new_storage_has_zeros_wherever_there_is_padding(case):
    values, format = case
    padding = physical(torch.ones_like(values), format) == 0
    torch.full((padding.numel() * values.itemsize,), 255, dtype=torch.uint8, device="npu")
    tensor = torch_npu.empty_with_format(
        values.shape, dtype=values.dtype, device="npu", acl_format=format
    )
    assert not native.physical_bytes(tensor).cpu().view(-1, values.itemsize)[padding].any()
