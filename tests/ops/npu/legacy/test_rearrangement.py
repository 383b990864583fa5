import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from ops.harness import check, check_registration

# The operator, its arguments after a (2, 3, 4) tensor, and the same in NumPy.
CASES = [
    ("npu_broadcast", [[5, 2, 3, 4]], lambda a: np.tile(a, (5, 1, 1, 1))),
    ("npu_reshape", [[6, 4]], lambda a: a.reshape(6, 4)),
    ("npu_transpose", [[2, 0, -2]], lambda a: np.moveaxis(a, 2, 0)),
    ("npu_slice", [[1, 0, 1], [1, 2, 3]], lambda a: a[1:, :2, 1:]),
    ("npu_indexing", [[0, -1], [2, 0], [1, -2]], lambda a: a[:, -1:0:-2]),
    ("npu_stride_copy", [[2, 3], [1, 4], 2], lambda a: a.flat[[[2, 6, 10], [3, 7, 11]]]),
    ("npu_sort_v2", [1, True], lambda a: np.sort(a, 1)[:, ::-1]),
    ("npu_pad", [[1, 0, 0, 2, 3]], lambda a: np.pad(a, [(1, 0), (0, 2), (3, 0)])),
    ("reverse", [[0, 2]], lambda a: a[::-1, :, ::-1]),
]


@pytest.mark.parametrize(("name", "args", "in_numpy"), CASES, ids=[case[0] for case in CASES])
def test_copies(name, args, in_numpy):
    operator, x = getattr(torch_npu, name), torch.randn(2, 3, 4)
    expected = torch.from_numpy(in_numpy(x.double().numpy()).copy())
    assert check(operator, lambda *_: expected, x, *args, opcheck=True).is_contiguous()
    if "out" in operator.overloads():
        out = torch.empty(0, device="npu")
        assert operator(x.npu(), *args, out=out) is out
        assert torch.equal(out.cpu().double(), expected)


def test_an_out_tensor():
    x = torch.randn(3, 3)
    check_registration(torch_npu.npu_transpose.out, x, [1, 0], out=torch.zeros(3, 3))
    same = x.npu()
    assert torch.equal(torch_npu.npu_transpose(same, [1, 0], out=same).cpu(), x.T)
    with pytest.raises(RuntimeError, match=r"out has dtype torch\.int32"):
        torch_npu.npu_transpose(same, [1, 0], out=same.int())


@pytest.mark.parametrize("first", [True, False])
def test_confusion_transpose(first):
    def reference(x, perm, shape, first):
        return x.permute(perm).reshape(shape) if first else x.reshape(shape).permute(perm)

    x = torch.randn(2, 3, 4, requires_grad=True)
    check(
        torch_npu.npu_confusion_transpose, reference, x, [1, 2, 0], [4, 2, 3], first, opcheck=first
    )


bounds = st.none() | st.integers(-6, 6)
entries = (
    st.none()
    | st.integers(-3, 2)
    | st.builds(slice, bounds, bounds, st.sampled_from([1, 2, -1, -3]))
)


@settings(max_examples=100)
@given(st.lists(entries, max_size=3), st.integers(0, 4))
def test_indexing_is_a_numpy_subscript(subscript, ellipsis):
    if ellipsis <= len(subscript):
        subscript.insert(ellipsis, ...)
    spans = [
        e if isinstance(e, slice) else slice(e if type(e) is int else 0, 0, 1) for e in subscript
    ]
    flags = [
        (span.start is None, span.stop is None, entry is ..., entry is None, type(entry) is int)
        for span, entry in zip(spans, subscript, strict=True)
    ]
    masks = [sum(row[kind] << i for i, row in enumerate(flags)) for kind in range(5)]
    lists = ([getattr(span, part) or 0 for span in spans] for part in ("start", "stop", "step"))
    x = torch.arange(60).reshape(3, 4, 5)
    result = torch_npu.npu_indexing(x.npu(), *lists, *masks)
    assert np.array_equal(result.cpu().numpy(), x.numpy()[tuple(subscript)])


def test_stride_copy_reads_the_whole_storage_of_a_view():
    x = torch.randn(40, 20)
    row = torch_npu.npu_format_cast(x.npu(), 29)[0]
    assert torch.equal(torch_npu.npu_stride_copy(row, [40], [20], 3).cpu(), x[:, 3])


def test_stride_add():
    def reference(a, b, *_):
        return torch.cat([a[:, 16:] + b[:, :20], b[:, 20:32]], dim=1)

    args = torch.randn(2, 36, 2, 3), torch.randn(2, 48, 2, 3), 1, 0, 2
    check(torch_npu.npu_stride_add, reference, *args, opcheck=True)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("npu_slice", [[0, 2], [2, 2]], r"offsets\[1\] is 2 and size\[1\] is 2"),
        ("npu_transpose", [[0, 0]], r"perm is \[0, 0\]"),
        ("npu_pad", [[-1, 0]], r"paddings is \[-1, 0\]"),
        ("npu_indexing", [[0], [1], [0]], r"strides is \[0\]"),
    ],
)
def test_refusals(name, args, message):
    with pytest.raises(RuntimeError, match=f"{name}: {message}"):
        getattr(torch_npu, name)(torch.ones(2, 3).npu(), *args)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("keepdim", [True, False])
def test_extrema(name, keepdim):
    def reference(x, dim, keepdim):
        return tuple(getattr(x, prefix + name)(dim, keepdim) for prefix in ("a", "arg"))

    x = torch.randn(3, 4, 5, requires_grad=True)
    _, indices = check(
        getattr(torch_npu, f"npu_{name}"), reference, x, -2, keepdim, opcheck=keepdim
    )
    assert indices.dtype == torch.int32


@pytest.mark.filterwarnings("error")
def test_a_reshape_that_skips_the_copy_warns_unless_it_is_in_place():
    x = torch.arange(6.0).npu()
    with pytest.warns(UserWarning, match="can_refresh=False .* wrong results"):
        assert torch_npu.npu_reshape(x, [2, 3], True).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert torch_npu.npu_reshape(x, [3, 2], True, out=x).tolist() == [[0, 1], [2, 3], [4, 5]]
