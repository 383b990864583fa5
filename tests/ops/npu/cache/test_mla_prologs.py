"""The chip takes only DeepSeek's large sizes, so most of these run on the generic one."""

import pytest
import torch

import chips
import torch_npu
from ops.harness import to_npu
from ops.npu.serving import (
    bfloat,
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

SLOTS = [17, 0, 31, 5]


@pytest.fixture
def generic():
    with chips.chip("generic"):
        yield


def by_row(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return saturate(x / scale), scale


def prolog_inputs(weights=0, hidden=48, query_rank=40, size=8, rank=32, rope=32):
    given = {
        "token_x": bfloat(4, hidden),
        "weight_dq": bfloat(hidden, query_rank) / hidden**0.5,
        "weight_uq_qr": bfloat(query_rank, 2 * (size + rope)) / query_rank**0.5,
        "weight_uk": bfloat(2, size, rank) / size**0.5,
        "weight_dkv_kr": bfloat(hidden, rank + rope) / hidden**0.5,
        "rmsnorm_gamma_cq": bfloat(query_rank),
        "rmsnorm_gamma_ckv": bfloat(rank),
        "rope_sin": bfloat(4, rope),
        "rope_cos": bfloat(4, rope),
        "kv_cache": bfloat(2, 16, 1, rank),
        "kr_cache": bfloat(2, 16, 1, rope),
        "cache_index": torch.tensor(SLOTS),
    }
    for name in [[], ["uq_qr"], ["uq_qr", "dq", "dkv_kr"]][weights]:
        shape = given[f"weight_{name}"].shape
        given |= {
            f"weight_{name}": int8(*shape),
            f"dequant_scale_w_{name}": torch.rand(1, shape[1]) / 300,
        }
    if weights:
        given["smooth_scales_cq"] = torch.rand(1, query_rank) + 0.5
    if weights == 2:
        given |= {"token_x": int8(4, hidden), "dequant_scale_x": torch.rand(4, 1) / 50}
    return given


def prolog(given, query_factor=1, key_factor=1):
    """Query, its rope part, key, its rope part, and the normalised query with its scales."""

    def weight(name):
        return given[f"weight_{name}"].double() * given.get(f"dequant_scale_w_{name}", 1)

    x = given["token_x"].double() * given.get("dequant_scale_x", 1)
    tables, (_, size, rank) = (given["rope_cos"], given["rope_sin"]), given["weight_uk"].shape
    latent = rms(x @ weight("dq"), given["rmsnorm_gamma_cq"], 1e-5) * query_factor
    norm = latent, torch.empty(0)
    if "smooth_scales_cq" in given:
        norm = by_row(latent * given["smooth_scales_cq"])
        latent = norm[0] * norm[1]
    q, k = (latent @ weight("uq_qr")).view(4, 2, -1), x @ weight("dkv_kr")
    return (
        torch.einsum("tnd,ndr->tnr", q[..., :size], weight("uk")),
        turned(evens_first(q[..., size:]), *(table[:, None] for table in tables)),
        rms(k[:, :rank], given["rmsnorm_gamma_ckv"], 1e-5) * key_factor,
        turned(evens_first(k[:, rank:]), *tables),
        *norm,
    )


def written(given, key, rope, slots=SLOTS):
    parts = {"kv_cache": key, "kr_cache": rope}
    return {name: with_tokens(given[name], slots, x) for name, x in parts.items()}


def test_the_chip_wants_nz_weights():
    given = prolog_inputs(hidden=1024, query_rank=1536, size=128, rank=512, rope=64)
    query, rope, *keys = prolog(given)[:4]
    refuses(torch_npu.npu_mla_prolog_v3, "weight_dq must be in the FRACTAL_NZ format", **given)
    arguments = to_npu(given)
    for name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        arguments[name] = torch_npu.npu_format_cast(arguments[name], 29)
    found = torch_npu.npu_mla_prolog(**arguments)
    for got, wanted in zip(found, [query, rope, *written(given, *keys).values()], strict=True):
        assert_close(got, wanted, terms=1536)
    assert found[2] is arguments["kv_cache"]


@pytest.mark.parametrize("weights", [0, 1, 2])
def test_prolog_v3(generic, weights):
    given = prolog_inputs(weights)
    query, rope, key, key_rope, *norm = prolog(given, 2, 3)
    results, writes = [query, rope, torch.empty(0), *norm], written(given, key, key_rope)
    given |= {
        "weight_quant_mode": weights,
        "qc_qr_scale": 2,
        "kc_scale": 3,
        "query_norm_flag": True,
    }
    given |= {"opcheck": weights == 2, "terms": 48}
    expect(torch_npu.npu_mla_prolog_v3, results, **given, writes=writes)
    given["opcheck"] = given["opcheck"] and "static"
    expect(torch_npu.npu_mla_prolog_v3_functional, [*results, *writes.values()], **given)


@pytest.mark.parametrize("mode", ["PA_NZ", "PA_BLK_BSND", "TND"])
def test_prolog_cache_modes(generic, mode):
    given = prolog_inputs()
    query, rope, *keys = prolog(given)[:4]
    writes = written(given, *keys, SLOTS if mode == "PA_NZ" else [16, 17, 18, 0])
    if mode == "PA_NZ":
        given |= {name: nz_order(given[name]).view(given[name].shape) for name in writes}
        writes = {name: nz_order(cache) for name, cache in writes.items()}
    elif mode == "TND":
        writes = dict(zip(writes, keys, strict=True))
        given |= {name: bfloat(4, 1, 32) for name in writes} | {"cache_index": None}
    else:
        given |= {"cache_index": torch.tensor([1, 0]), "actual_seq_len": int32([3, 4])}
    results = [query, rope, *[torch.empty(0)] * 3]
    expect(torch_npu.npu_mla_prolog_v3, results, **given, cache_mode=mode, writes=writes, terms=48)


def test_prolog_with_caches_quantised_by_channel(generic):
    given, scales = prolog_inputs(1), torch.rand(2, 1, 32) * 30
    given |= {"kv_cache": int8(2, 16, 1, 32), "kr_cache": int8(2, 16, 1, 32)}
    query, rope, key, key_rope = prolog(given)[:4]
    writes = written(given, saturate(key * scales[0]), saturate(key_rope * scales[1]))
    expect(
        torch_npu.npu_mla_prolog, [query, rope, *writes.values()], **given, writes=writes,
        quant_scale_ckv=scales[0], quant_scale_ckr=scales[1], terms=48, opcheck="static",
    )  # fmt: skip


def test_prolog_with_an_int8_query(generic):
    given = prolog_inputs(2) | {"kv_cache": int8(2, 16, 1, 32)}
    query, rope, key, key_rope = prolog(given)[:4]
    query, scales = by_row(query)
    writes = written(given, saturate(key * 20), key_rope)
    expect(
        torch_npu.npu_mla_prolog_v2, [query, rope * 20 / scales, *writes.values(), scales], **given,
        quant_scale_ckv=torch.full((1, 32), 20.0), writes=writes, opcheck="static",
    )  # fmt: skip


def test_prolog_with_keys_quantised_by_tile(generic):
    given = prolog_inputs(1) | {"kv_cache": int8(2, 16, 1, 32 + 64 + 8)}
    key, key_rope = prolog(given)[2:4]
    arguments = to_npu(given)
    torch_npu.npu_mla_prolog_v3(
        **arguments, weight_quant_mode=1, kv_cache_quant_mode=3, ckvkr_repo_mode=1,
        quant_scale_repo_mode=1, tile_size=16, k_nope_clip_alpha=torch.ones(1).npu(),
    )  # fmt: skip
    stored, rope, scales = arguments["kv_cache"].cpu().view(32, -1)[SLOTS].split([32, 64, 8], 1)
    values, wanted_scales = by_row(key.view(4, 2, 16))
    assert_close(stored, values.flatten(1))
    assert_close(rope.view(torch.bfloat16), key_rope)
    assert_close(scales.view(torch.float32), wanted_scales[..., 0])


def test_prolog_refusals(generic):
    given, operator = prolog_inputs(), torch_npu.npu_mla_prolog_v3
    refuses(operator, "weight_uq_qr must be int8", **given, weight_quant_mode=1)
    refuses(
        operator, "weight_quant_mode=3", error=NotImplementedError, **given, weight_quant_mode=3
    )


@pytest.mark.parametrize("static", [False, True])
def test_atb_preprocess(generic, static):
    given = {"input": half(4, 64), "gamma2": half(32), "cos": half(4, 16), "sin": half(4, 16)}
    given |= {"wuk": half(2, 8, 32), "slotmapping": int32(SLOTS)}

    def layer(x, i, name, outputs):
        gamma, beta, weight = half(x.shape[1]), half(x.shape[1]), int8(outputs, x.shape[1])
        descale, x = torch.rand(outputs) / 500, rms(x, gamma, 1e-5) + beta
        given.update({f"gamma{i}": gamma, f"beta{i}": beta, name: weight, f"descale{i}": descale})
        if not static:
            steps, scale = by_row(x)
            return steps * scale @ weight.double().T * descale
        scale, offset, bias = torch.tensor([0.05]).half(), int8(1, bound=9), int8(outputs).int()
        given[f"descale{i}"] = (descale / 16).view(torch.int32).long()
        given.update({f"quant_scale{i}": scale, f"quant_offset{i}": offset, f"bias{i}": bias})
        given[name] = nz_order(weight[None])
        return (saturate(x / scale + offset).double() @ weight.double().T + bias) * descale / 16

    key, key_rope, latent = layer(given["input"], 0, "wdqkv", 80).split([32, 16, 32], 1)
    q = layer(latent, 1, "wuq", 48).view(4, 2, 24)
    query = torch.einsum("tnd,ndr->tnr", q[..., :8], given["wuk"].double())
    query_rope = turned(q[..., 8:], given["cos"][:, None], given["sin"][:, None])
    key, key_rope = rms(key, given["gamma2"], 1e-5), turned(key_rope, given["cos"], given["sin"])
    before, order = [half(2, 16, 1, 32), half(2, 16, 1, 16)], lambda cache: cache
    if static:
        given |= {"quant_mode": "per_tensor_quant_asymm", "cache_mode": "int8_nzcache"}
        given |= {"ctkv_scale": half(1).fill_(1 / 32), "q_nope_scale": half(2) * 9}
        query, key = saturate(query * given["q_nope_scale"][:, None]), saturate(key * 32)
        before[0], order = int8(2, 16, 1, 32), nz_order
    after = [order(with_tokens(c, SLOTS, x)) for c, x in zip(before, (key, key_rope), strict=True)]
    given |= {"kv_cache": order(before[0]), "kv_cache_rope": order(before[1])}
    writes = {
        "q_out0": query,
        "kv_cache_out0": after[0],
        "q_out1": query_rope,
        "kv_cache_out1": after[1],
    }
    operator, options = torch_npu.atb.npu_mla_preprocess, {"terms": 64, "opcheck": static}
    found = expect(operator, list(writes.values()), **given, **options)
    options["opcheck"] = static and "static"
    given |= {"q_out0": torch.zeros_like(found[0], device="cpu"), "q_out1": half(4, 2, 16)}
    given |= {"kv_cache_out0": given["kv_cache"], "kv_cache_out1": given["kv_cache_rope"]}
    expect(operator, list(writes.values()), **given, **options, writes=writes)
