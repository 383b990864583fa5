"""`npu-emulator build`: fills the kernel cache, by making the calls that programs commonly make."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_npu
from torch_npu._build.cache import cache_folder
from torch_npu._chips.settings import settings
from torch_npu._formats.layouts import Format, ranks_held
from torch_npu.emulator._text import printable

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_MATRIX, _IMAGES, _VOLUMES = (192, 160), (4, 32, 16, 16), (2, 32, 4, 8, 8)
_RAGGED = ((150, 170), (30, 40, 7, 7), (12, 40, 3, 5, 5))
_PRIVATE = ("FRACTAL_NZ", "NC1HWC0", "FRACTAL_Z", "NDC1HWC0", "FRACTAL_Z_3D")


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.rand(shape).to("npu", dtype).requires_grad_()


def _family_results(dtype: torch.dtype) -> Iterator[Tensor]:
    matrix, images = _random(_MATRIX, dtype), _random(_IMAGES, dtype)
    for x in (matrix, matrix.chunk(2, -1)[0], images):
        yield F.silu(x)
        yield F.silu(x.clone(), inplace=True)
        yield F.threshold(x, 0.5, 0.0)
        yield F.relu(x)
        for channels in (1, x.shape[1]):
            yield F.prelu(x, _random((channels,), dtype))
    target = matrix.detach().round()
    for weight, reduction in itertools.product((None, target), ("mean", "sum", "none")):
        yield F.binary_cross_entropy(matrix, target, weight, reduction=reduction)
    for align_corners in (False, True):
        yield F.affine_grid(_random((4, 2, 3), dtype), list(_IMAGES), align_corners)


def _layer_results(dtype: torch.dtype) -> Iterator[Tensor]:
    x, weight, bias = _random((256, 256), dtype), _random((256, 256), dtype), _random((256,), dtype)
    yield F.linear(x, weight)
    yield F.linear(x, weight, bias)
    yield x.log_softmax(-1)
    with torch.no_grad():
        F.linear(x[:1], weight)
        torch.ops.npu.npu_add_rms_norm(x, weight, bias)
    yield torch.ops.npu.npu_rms_norm(x, bias)[0]
    yield torch.ops.npu.npu_swiglu(x)
    yield torch.ops.npu.npu_cross_entropy_loss(x, torch.arange(256, device="npu"))[0]
    angles = _random((1, 32, 1, 128), dtype)
    yield torch.ops.npu.npu_rotary_mul(x.view(2, 32, 8, 128), angles, angles)
    images = x.view(1, 64, 32, 32)
    yield F.max_pool2d(images, 3, 2, 1)
    yield F.max_pool2d(images, 2)
    yield torch.nn.BatchNorm2d(128, device="npu", dtype=dtype)(x.view(2, 128, 16, 16))
    for stride in (1, 2):
        yield F.conv2d(x.view(4, 256, 8, 8), _random((128, 256, 3, 3), dtype), None, stride, 1)


def _cast_formats(dtype: torch.dtype) -> None:
    for shape, name in itertools.product((_MATRIX, _IMAGES, _VOLUMES, *_RAGGED), _PRIVATE):
        if len(shape) in ranks_held(Format[name]):
            plain = torch.zeros(shape, dtype=dtype, device="npu")
            torch_npu.npu_format_cast(plain, Format[name]).cpu()


def main() -> None:
    for dtype in _DTYPES:
        if dtype == torch.bfloat16 and not settings().chip.has_bfloat16:
            continue
        if dtype.is_floating_point:
            for result in itertools.chain(_family_results(dtype), _layer_results(dtype)):
                result.backward(torch.ones_like(result))
        _cast_formats(dtype)
    print(printable(f"The device and its common kernels are compiled, in {cache_folder()}."))


if __name__ == "__main__":
    main()
