"""The calls in which language models spend their time, beside plain PyTorch doing the same job."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import torch_npu
from benchmarks.timing import Row, Run, best_times, check

HALF, BRAIN, FRACTAL_NZ = torch.float16, torch.bfloat16, 29
Contest = tuple[Run, list[Run]]  # ours, and the CPU's ways, the first of them in float32


def peers(function: Callable[..., Tensor], *tensors: Tensor) -> list[Run]:
    wide = (tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors)
    return [functools.partial(function, *wide), functools.partial(function, *tensors)]


def linear(rows: int, dtype: torch.dtype, acl_format: int = 2) -> Contest:
    x, weight = torch.randn(rows, 2048).to(dtype), (torch.randn(4096, 2048) / 45).to(dtype)
    stored = torch_npu.npu_format_cast(weight.npu(), acl_format)
    return functools.partial(functional.linear, x.npu(), stored), peers(
        functional.linear, x, weight
    )


def paged_decoding(blocks: int = 128) -> Contest:
    q, (k, v) = torch.randn(16, 8, 128).half(), torch.randn(2, blocks, 128, 2, 128).half()
    table = torch.randperm(128).view(16, 8).int()
    ours = functools.partial(
        torch_npu.npu_fused_infer_attention_score, q.npu(), k.flatten(2).npu(), v.flatten(2).npu(),
        input_layout="TND", scale=128**-0.5, num_heads=8, num_key_value_heads=2,
        block_table=table.npu(), block_size=128, actual_seq_lengths=list(range(1, 17)),
        actual_seq_lengths_kv=[1024] * 16,
    )  # fmt: skip

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k, v))
        return functional.scaled_dot_product_attention(q.view(16, 2, 4, 128), k, v).flatten(1, 2)

    return lambda: ours()[0], peers(plain, q, k, v)


def prefill() -> Contest:
    q, mask = torch.randn(1024, 8, 128).to(BRAIN), torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    ours = functools.partial(
        torch_npu.npu_fused_infer_attention_score, *[q.npu()] * 3, atten_mask=mask.npu(),
        sparse_mode=3, input_layout="TND", scale=128**-0.5, num_heads=8,
        actual_seq_lengths=[1024], actual_seq_lengths_kv=[1024],
    )  # fmt: skip

    def plain(q: Tensor) -> Tensor:
        heads = [q.transpose(0, 1)[None]] * 3
        return functional.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)

    return lambda: ours()[0], peers(plain, q)


def experts(count: int = 32, acl_format: int = 2) -> Contest:
    x, weights = torch.randn(256, 1024).to(BRAIN), (torch.randn(count, 1024, 768) / 32).to(BRAIN)
    ends = (torch.arange(1, count + 1) * 8).clamp(max=256)
    stored = torch_npu.npu_format_cast(weights.npu(), acl_format)
    ours = functools.partial(
        torch_npu.npu_grouped_matmul, [x.npu()], [stored], group_list=ends.npu(),
        split_item=3, group_type=0,
    )  # fmt: skip

    def plain(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ weight for rows, weight in zip(x.split(8), weights, strict=False)])

    return lambda: ours()[0], peers(plain, x, weights)


def int8_product() -> Contest:
    x, weight = (torch.randint(-8, 8, (rows, 2048), dtype=torch.int8) for rows in (64, 2048))
    scale, wide = torch.rand(2048) / 1000, (x.float(), weight.float())
    given = x.npu(), weight.npu(), scale.npu()
    ours = functools.partial(torch_npu.npu_quant_matmul, *given, output_dtype=BRAIN)
    return ours, [lambda: torch.mm(*wide) * scale, lambda: torch._int_mm(x, weight) * scale]


def int8_weights() -> Contest:
    x, weight = torch.randn(4, 2048).half(), torch.randint(-8, 8, (2048, 4096), dtype=torch.int8)
    scale = (torch.rand(4096) / 200).half()
    given = x.npu(), weight.npu(), scale.npu()
    ours = functools.partial(torch_npu.npu_weight_quant_batchmatmul, *given)
    return ours, peers(torch.mm, x, weight * scale)


def cache_write(blocks: int = 256) -> Contest:
    new, cache = torch.randn(8, 2, 128).half(), torch.zeros(blocks, 128, 2, 128).half()
    slots = torch.arange(8) * 99
    given = new.npu(), new.npu(), cache.npu(), cache.npu(), slots.int().npu()

    def ours() -> Tensor:
        torch_npu._npu_reshape_and_cache(*given)
        return given[2][0, 0]

    def plain(new: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys.flatten(0, 1)[slots] = values.flatten(0, 1)[slots] = new
        return keys[0, 0]

    return ours, peers(plain, new, cache, cache.clone())


def one_row_added(height: int = 8192) -> Contest:
    given = torch.zeros(height, 2048).to(BRAIN), torch.tensor([3]), torch.ones(1, 2048).to(BRAIN)

    def add(table: Tensor, where: Tensor, row: Tensor) -> Tensor:
        return table.index_add_(0, where, row)[3]

    return functools.partial(add, *(tensor.npu() for tensor in given)), peers(add, *given)


def rope_for_a_token() -> Contest:
    given = torch.randn(1, 1, 8, 128).half(), *torch.randn(2, 1, 1, 1, 128).half()

    def plain(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin

    ours = functools.partial(torch_npu.npu_rotary_mul, *(tensor.npu() for tensor in given))
    return ours, peers(plain, *given)


CASES: dict[str, Callable[[], Contest]] = {
    "linear, 1 row, float16": lambda: linear(1, HALF),
    "linear, 16 rows, float16": lambda: linear(16, HALF),
    "linear, 16 rows, bfloat16": lambda: linear(16, BRAIN),
    "linear, 16 rows, FRACTAL_NZ": lambda: linear(16, BRAIN, FRACTAL_NZ),
    "linear, 512 rows, float16": lambda: linear(512, HALF),
    "paged decoding": paged_decoding,
    "prefill": prefill,
    "32 experts": experts,
    "int8 product": int8_product,
    "int8 weights": int8_weights,
    "cache write": cache_write,
    "index_add_, 1 row": one_row_added,
    "rope, 1 token": rope_for_a_token,
}


def run() -> Iterator[Row]:
    """The CPU's time is that of its faster way."""
    for case, make in CASES.items():
        ours, (wide, narrow) = make()
        check(case, ours(), wide())
        seconds = best_times({"npu": ours, "wide": wide, "narrow": narrow}, 2, calls=3)
        yield Row(case, {"npu": seconds.pop("npu"), "cpu": min(seconds.values())})


def part_used(call: Callable[[Tensor, Tensor, Tensor], object], columns: int) -> Run:
    table, values = (torch.ones(64, n, dtype=BRAIN, device="npu") for n in (columns, 64))
    return functools.partial(call, table, torch.arange(64, device="npu"), values)


PARTS: dict[str, Callable[[Tensor, Tensor, Tensor], object]] = {
    "scatter_add_": lambda x, i, values: x.scatter_add_(1, i[:, None], values),
    "index_put_": lambda x, i, values: x.index_put_((i, i), values[0], accumulate=True),
    "index_add_ of columns": lambda x, i, values: x.index_add_(1, i, values),
    "nll_loss": lambda x, i, values: functional.nll_loss(x, i),
}


def untouched() -> Iterator[Row]:
    """The same work in a tensor of ten times the size. A ratio of 1 means that the rest is free."""
    cases: dict[str, tuple[Callable[[int], Run], int]] = {
        "paged decoding": (lambda size: paged_decoding(size)[0], 128),
        "experts": (lambda size: experts(size)[0], 32),
        "experts in FRACTAL_NZ": (lambda size: experts(size, FRACTAL_NZ)[0], 32),
        "cache write": (lambda size: cache_write(size)[0], 256),
        "one row added": (lambda size: one_row_added(size)[0], 8192),
    }
    cases |= {name: (functools.partial(part_used, call), 32003) for name, call in PARTS.items()}
    for name, (make, size) in cases.items():
        contenders = {"npu": make(10 * size), "a tenth of the size": make(size)}
        yield Row(name, best_times(contenders, calls=3))
