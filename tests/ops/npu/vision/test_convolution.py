import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from ops.harness import FLOATS, check, check_registration, to_npu


def direct(x, weight, bias, *sizes):
    return (F.conv2d if x.dim() == 4 else F.conv3d)(x, weight, bias, *sizes)


def transposed(x, weight, bias, padding, output_padding, stride, dilation, groups):
    function = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    return function(x, weight, bias, stride, padding, output_padding, groups, dilation)


def arguments(reference, dims, dtype=torch.float32, grad=False):
    shapes = (2, 4, *[6, 5, 4][:dims]), (4, 2, *[2, 3, 2][:dims]), (4,)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=grad) for shape in shapes]
    stride, padding, dilation = [2, 1, 1][:dims], [1, 0, 1][:dims], [1, 2, 1][:dims]
    if reference is direct:
        return *tensors, stride, padding, dilation, 2
    return *tensors, padding, [1, 0, 0][:dims], stride, dilation, 2


@pytest.mark.parametrize(
    ("name", "reference", "dims", "grad"),
    [
        ("npu_conv2d", direct, 2, False),
        ("npu_conv3d", direct, 3, False),
        ("npu_conv_transpose2d", transposed, 2, False),
        ("npu_convolution", direct, 2, True),
        ("npu_convolution", direct, 3, True),
        ("npu_convolution_transpose", transposed, 2, True),
        ("npu_convolution_transpose", transposed, 3, True),
    ],
)
def test_convolutions(name, reference, dims, grad):
    for dtype in FLOATS:
        args = arguments(reference, dims, dtype, grad)
        once = dtype == torch.float32 and not (grad and dims == 3) and (grad or "static")
        check(getattr(torch_npu, name), reference, *args, terms=100, opcheck=once)


@pytest.mark.parametrize(
    ("name", "forward", "dims"),
    [
        ("npu_conv2d_backward", direct, 2),
        ("npu_conv3d_backward", direct, 3),
        ("npu_conv_transpose2d_backward", transposed, 2),
        ("npu_conv_transpose3d_backward", transposed, 3),
    ],
)
def test_backward_operators(name, forward, dims):
    def reference(x, grad, weight, *rest):
        _, pull = torch.func.vjp(lambda w, b: forward(x, w, b, *rest[:-1]), weight, x.new_zeros(4))
        return None, *pull(grad)

    x, weight, bias, *sizes = arguments(forward, dims)
    grad = torch.randn_like(forward(x, weight, bias, *sizes))
    check(
        getattr(torch_npu, name), reference, x, grad, weight, *sizes, [False, True, True], terms=99
    )
    check_registration(getattr(torch_npu, name), x, grad, weight, *sizes, [True] * 3, static=True)


def test_a_convolution_needs_a_size_for_each_dimension():
    x, weight, bias, *_ = to_npu(arguments(direct, 2))
    with pytest.raises(RuntimeError, match=r"npu_conv2d: stride is \[1\], but it needs 2"):
        torch_npu.npu_conv2d(x, weight, bias, [1], [0, 0], [1, 1], 2)
    with pytest.raises(RuntimeError, match=r"npu_conv3d: input has shape .* 5 dimensions"):
        torch_npu.npu_conv3d(x, weight, bias, [1] * 3, [0] * 3, [1] * 3, 2)


@pytest.mark.parametrize("name", ["stride", "dilation", "groups"])
def test_a_size_of_zero_is_named(name):
    x, weight, bias, *_ = to_npu(arguments(direct, 2))
    sizes = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "groups": 2}
    grad = torch_npu.npu_conv2d(x, weight, bias, **sizes)
    sizes[name] = 0 if name == "groups" else [1, 0]
    with pytest.raises(RuntimeError, match=f"npu_conv2d: {name} is "):
        torch_npu.npu_conv2d(x, weight, bias, **sizes)
    with pytest.raises(RuntimeError, match=f"npu_conv2d_backward: {name} is "):
        torch_npu.npu_conv2d_backward(x, grad, weight, **sizes, output_mask=[True] * 3)


def test_a_gradient_must_have_the_results_shape():
    x, weight, _, *sizes = to_npu(arguments(direct, 3))
    with pytest.raises(RuntimeError, match=r"grad has shape .* must be \(2, 4, 4, 1, 5\)"):
        torch_npu.npu_conv3d_backward(x, x, weight, *sizes, [True] * 3)


def deformable(
    x, weight, offset, bias, kernel, stride, padding, dilation, groups, parts, modulated
):
    """One `grid_sample` for each tap of each group."""
    batch, channels, height, width = x.shape
    rows, columns = offset.shape[2:]
    offset = offset.reshape(batch, -1, parts, *kernel, rows, columns)
    samples = x.new_zeros(batch, channels, rows * kernel[0], columns * kernel[1])
    for part, i, j in itertools.product(range(parts), range(kernel[0]), range(kernel[1])):
        own = slice(part * channels // parts, (part + 1) * channels // parts)
        shift = offset[:, :, part, i, j]
        across = torch.arange(columns) * stride[3] - padding[2] + j * dilation[3] + shift[:, 0]
        down = torch.arange(rows)[:, None] * stride[2] - padding[0] + i * dilation[2] + shift[:, 1]
        grid = torch.stack([across / (width - 1), down / (height - 1)], dim=-1) * 2 - 1
        values = F.grid_sample(x[:, own], grid, align_corners=True)
        samples[:, own, i :: kernel[0], j :: kernel[1]] = values * (
            shift[:, 2:] if modulated else 1
        )
    return F.conv2d(samples, weight, bias, kernel, groups=groups), samples


@pytest.mark.parametrize("modulated", [True, False])
def test_deformable_convolution(modulated):
    kernel, planes = [2, 3], 3 if modulated else 2
    shapes = (2, 6, 6, 7), (4, 3, *kernel), (2, planes * 3 * math.prod(kernel), 3, 6), (4,)
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    window = kernel, [1, 1, 2, 1], [1, 0, 2, 1], [1, 1, 1, 2], 2, 3, modulated
    check(
        torch_npu.npu_deformable_conv2d, deformable, *tensors, *window, terms=50, opcheck=modulated
    )

    x, weight, offset, _ = to_npu([tensor.detach().half() for tensor in tensors])
    assert (
        torch_npu.npu_deformable_conv2d(x, weight, offset, None, *window)[0].dtype == torch.float32
    )
    with pytest.raises(RuntimeError, match=r"offset has shape \(2, \d+, 2, 6\)"):
        torch_npu.npu_deformable_conv2d(x, weight, offset[:, :, :2], None, *window)
    with pytest.raises(RuntimeError, match=r"kernel_size is \[0, 3\], but it needs 2 positive"):
        torch_npu.npu_deformable_conv2d(x, weight, offset, None, [0, 3], *window[1:])
