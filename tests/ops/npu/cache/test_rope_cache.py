import pytest
import torch

import torch_npu
from ops.harness import check_registration, to_npu
from ops.npu.serving import (
    evens_first,
    expect,
    half,
    int8,
    int32,
    nz_order,
    refuses,
    rms,
    saturate,
    turned,
    with_tokens,
)
from torch_npu.emulator.testing import assert_close


@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
@pytest.mark.parametrize("quantised", [False, True])
def test_kv_rmsnorm_rope_cache(mode, quantised):
    kv, gamma, cos, sin = half(2, 1, 3, 576), half(512), half(2, 1, 3, 64), half(2, 1, 3, 64)
    parts = [turned(evens_first(kv[..., 512:]), cos, sin), rms(kv[..., :512], gamma, 1e-5)]
    slots, index = [5, -1, 0, 7, 2, 3], None
    if mode == "Norm":
        slots, index = [1, -1, 0, 7, 4, 6], torch.tensor([[1, -1, 0], [3, 0, 2]])
    elif "BLK" in mode:
        slots, index = [4, 5, -1, 0, 1, 6], torch.tensor([4, -1, 0, 6])
    scales = (
        {"k_rope_scale": torch.rand(64) * 9, "c_kv_scale": torch.rand(512) * 9} if quantised else {}
    )
    stored = (
        [saturate(x * s) for x, s in zip(parts, scales.values(), strict=True)]
        if quantised
        else parts
    )
    blocks = (2, 4) if mode == "Norm" else (4, 2)
    caches, writes = {}, {}
    for name, tokens in zip(("k_cache", "ckv_cache"), stored, strict=True):
        before = (int8 if quantised else half)(*blocks, 1, tokens.shape[-1])
        after = with_tokens(before, slots, tokens.flatten(0, 2))
        order = nz_order if "NZ" in mode else lambda cache: cache
        shape = before.transpose(1, 2).shape if mode == "Norm" else before.shape
        caches[name], writes[name] = order(before).view(shape), order(after).view(shape)
    inputs = kv, gamma, cos, sin, torch.tensor(slots) if index is None else index
    options = {**caches, **scales, "cache_mode": mode, "is_output_kv": True}
    options["opcheck"] = mode == "PA_NZ" and quantised
    name = "npu_kv_rmsnorm_rope_cache"
    expect(getattr(torch_npu, name), [*writes.values(), *parts], *inputs, **options, writes=writes)
    options["opcheck"] = options["opcheck"] and "static"
    expect(getattr(torch_npu, f"{name}_v2"), parts, *inputs, **options, writes=writes)
    expect(
        getattr(torch_npu, f"{name}_v2_functional"), [*parts, *writes.values()], *inputs, **options
    )


def test_kv_rmsnorm_rope_cache_with_separate_values():
    kv, v, gamma, cos, sin = (
        half(1, 1, 2, 192),
        half(1, 1, 2, 128),
        half(192),
        *half(2, 1, 1, 2, 64),
    )
    key = rms(kv, gamma, 1e-5)
    key[..., :64] = turned(evens_first(key[..., :64]), cos, sin)
    caches = to_npu([half(1, 2, 1, 192), half(1, 2, 1, 128)])
    inputs = to_npu([kv, gamma, cos, sin, torch.tensor([0, 1])])
    found = torch_npu.npu_kv_rmsnorm_rope_cache(*inputs, *caches, v=v.npu(), cache_mode="PA")
    assert found[0] is caches[0]
    assert_close(caches[0], key.transpose(1, 2))
    assert_close(caches[1], v.transpose(1, 2))


def test_qkv_rms_norm_rope_cache():
    qkv, gammas, (cos, sin) = half(6, 4, 32), half(2, 32), half(2, 6, 1, 32)
    q, k = (
        turned(rms(x, g, 1e-6), cos, sin)
        for x, g in zip((qkv[:, :2], qkv[:, 2:3]), gammas, strict=True)
    )
    slots, scale, offset = (
        torch.tensor([3, 0, -1, 6, 7, 1]),
        torch.rand(1, 32) / 9,
        torch.randn(1, 32),
    )
    k_cache, v_cache = int8(2, 4, 1, 32), half(2, 4, 1, 32)
    writes = {
        "q_out": q.flatten(1),
        "k_cache": nz_order(with_tokens(k_cache, slots, saturate(k / scale + offset))),
        "v_cache": nz_order(with_tokens(v_cache, slots, qkv[:, 3])),
    }
    inputs = qkv.flatten(1), *gammas, cos[:, 0], sin[:, 0], slots
    options = {
        "q_out": half(6, 64), "k_cache": nz_order(k_cache), "v_cache": nz_order(v_cache),
        "qkv_size": [2, 3, 4, 32], "head_nums": [2, 1, 1], "k_scale": scale, "k_offset": offset,
        "is_output_qkv": True, "opcheck": True,
    }  # fmt: skip
    results = [q.flatten(1), k.flatten(1), qkv[:, 3]]
    expect(torch_npu.npu_qkv_rms_norm_rope_cache, results, *inputs, **options, writes=writes)
    options["opcheck"] = "static"
    functional = torch_npu.npu_qkv_rms_norm_rope_cache_functional
    expect(functional, [*results, *writes.values()], *inputs, **options)
    options |= {"is_output_qkv": False, "opcheck": False}
    expect(functional, [None, None, None, *writes.values()], *inputs, **options)


@pytest.mark.parametrize("from_int32", [False, True])
def test_rope_quant_kvcache(from_int32):
    x = real = half(2, 2, 256)
    (cos, sin), scales, offsets = half(2, 2, 2, 1, 64), torch.rand(2, 64) / 9, torch.randn(2, 64)
    slots, options = [1, 2, 3, 4], {"indices": int32([1, 0])}
    if from_int32:
        x, bias = int8(2, 2, 256).int(), int8(256).int()
        weight_scale, activation_scale = torch.rand(256) / 50, torch.rand(4)
        real = (x + bias).double() * weight_scale * activation_scale.view(2, 2, 1)
        slots = [5, 0, 2, 3]
        options = {"indices": int32(slots), "cache_mode": "page", "bias": bias}
        options |= {"weight_scale": weight_scale, "activation_scale": activation_scale}
    q, k, v = real.double().view(2, 2, 4, 64).split([2, 1, 1], 2)
    q, k = turned(q, cos, sin), turned(k, cos, sin)
    writes = {}
    for letter, tokens, scale, offset in zip("kv", (k, v), scales, offsets, strict=True):
        cache = int8(2, 3, 1, 64)
        options |= {f"{letter}_cache": cache, f"scale_{letter}": scale, f"offset_{letter}": offset}
        writes[f"{letter}_cache"] = with_tokens(
            cache, slots, saturate(tokens / scale + offset).flatten(0, 1)
        )
    operator = getattr(torch_npu, f"npu_{'dequant_' * from_int32}rope_quant_kvcache")
    options["size_splits"] = [128, 64, 64]
    expect(
        operator, [q, k, v, *writes.values()], x, cos, sin, **options, kv_output=True, writes=writes
    )
    check_registration(operator, x, cos, sin, **options)


@pytest.mark.parametrize("suffix", ["", "_functional"])
def test_the_ascend_950s_cache_types_are_refused(suffix):
    operator = getattr(torch_npu, f"npu_kv_rmsnorm_rope_cache_v2{suffix}")
    tensors = [half(1) for _ in range(7)]
    refuses(operator, "k_cache_dtype", *tensors, k_cache_dtype=290, error=NotImplementedError)
