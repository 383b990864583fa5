"""Causal `npu_fusion_attention`. As a script, its memory: python -m benchmarks.attention"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import torch_npu
from benchmarks.timing import DTYPES, Row, best_times, check, dtype_name, megabytes, passes

HEADS, WIDTH = 8, 128


def causal(mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    options = {"atten_mask": mask, "sparse_mode": 3, "scale": WIDTH**-0.5}
    return torch_npu.npu_fusion_attention(q, k, v, HEADS, "BNSD", **options)[0]


def compressed_mask() -> Tensor:
    return torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu_(1)


def run() -> Iterator[Row]:
    flash = functools.partial(scaled_dot_product_attention, is_causal=True)
    for dtype in DTYPES:
        inputs = [torch.randn(1, HEADS, 2048, WIDTH).to(dtype).requires_grad_() for _ in "qkv"]
        ours = passes(functools.partial(causal, compressed_mask()), inputs, "npu")
        peer = passes(flash, [tensor.float() for tensor in inputs], "cpu")
        for name in ours:
            case = f"2,048 tokens {dtype_name(dtype)} {name}"
            check(case, ours[name](), peer[name]())
            yield Row(case, best_times({"npu": ours[name], "float32 flash": peer[name]}, 20))


def main() -> None:
    shape, mask = (1, HEADS, 8192, WIDTH), compressed_mask()
    *inputs, grad = (torch.randn(shape, dtype=torch.float16, device="npu") for _ in "qkvg")
    before = megabytes("VmRSS")
    causal(mask, *(tensor.requires_grad_() for tensor in inputs)).backward(grad)
    print(f"8,192 tokens, both passes: {megabytes('VmHWM') - before:.0f} MB above the inputs")


if __name__ == "__main__":
    main()
