import functools

import pytest
import torch

import chips
import torch_npu
from ops.harness import FLOATS, to_npu
from ops.npu.serving import (
    evens_first,
    expect,
    half,
    refuses,
    turned,
)
from torch_npu.emulator.testing import assert_close


def by_complex_product(x, rows, head_size, halves):
    heads, size = x.double().reshape(len(x), -1, head_size).clone(), rows.shape[1]
    a, b = (
        (slice(size // 2), slice(size // 2, size))
        if halves
        else (slice(0, size, 2), slice(1, size, 2))
    )
    z = torch.complex(heads[..., a], heads[..., b]) * torch.complex(
        *rows.double()[:, None].chunk(2, -1)
    )
    heads[..., a], heads[..., b] = z.real, z.imag
    return heads.view(x.shape)


@pytest.mark.parametrize("rows", [(2, 3), (5,)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_apply_rotary_pos_emb_works_in_place(rows, dtype):
    q, k, cos, sin = (half(*rows, heads, 64, dtype=dtype) for heads in (4, 2, 1, 1))
    results = {"query": turned(q, cos, sin), "key": turned(k, cos, sin)}
    expect(
        torch_npu.npu_apply_rotary_pos_emb, list(results.values()), query=q, key=k, cos=cos,
        sin=sin, layout="BSND" if len(rows) == 2 else "TND", writes=results,
        opcheck=(rows, dtype) == ((5,), torch.float16),
    )  # fmt: skip


def test_writes_that_the_schema_hides_survive_compilation_and_private_formats():
    def rotated_query(q, k, cos, sin):
        torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin)
        return q + 0

    inputs = [half(2, 3, 1, 64) for _ in range(4)]
    expected = turned(inputs[0], *inputs[2:])
    assert_close(
        torch.compile(rotated_query, backend="aot_eager", fullgraph=True)(*to_npu(inputs)), expected
    )
    assert_close(rotated_query(*(torch_npu.npu_format_cast(x.npu(), 29) for x in inputs)), expected)


def test_only_the_generic_chip_has_quarter_mode():
    q, k, cos, sin = (half(1, 2, 1, 64) for _ in range(4))
    options = {"query": q, "key": k, "cos": cos, "sin": sin, "rotary_mode": "quarter"}
    refuses(torch_npu.npu_apply_rotary_pos_emb, "rotary_mode is 'quarter'", **options)
    results = {
        name: turned(*(x.unflatten(-1, (2, 32)) for x in (options[name], cos, sin))).flatten(-2)
        for name in ("query", "key")
    }
    with chips.chip("generic"):
        expect(
            torch_npu.npu_apply_rotary_pos_emb, list(results.values()), **options, writes=results
        )


def test_only_the_310p_rotates_neighbours_in_place():
    q, k, rows = half(3, 2, 64), half(3, 1, 64), half(3, 64)
    cos, sin = (part.repeat_interleave(2, 1)[:, None] for part in rows.chunk(2, 1))
    options = {"query": q, "key": k, "cos": cos, "sin": sin, "layout": "TND"}
    operator = functools.partial(torch_npu.npu_apply_rotary_pos_emb, rotary_mode="interleave")
    refuses(operator, "rotary_mode is 'interleave'", **options)
    with chips.chip("Ascend310P3"):
        for result, x in zip(operator(**to_npu(options)), (q, k), strict=True):
            assert_close(result, by_complex_product(x, rows, 64, halves=False))


def test_interleave_rope():
    x, cos, sin = half(2, 3, 5, 64), half(2, 1, 5, 64), half(2, 1, 5, 64)
    expect(
        torch_npu.npu_interleave_rope, turned(evens_first(x), cos, sin), x, cos, sin, opcheck=True
    )
    refuses(
        torch_npu.npu_interleave_rope,
        "last size of x is 32",
        x[..., :32],
        cos[..., :32],
        sin[..., :32],
    )


@pytest.mark.parametrize("rotary_mode", ["half", "interleave"])
@pytest.mark.parametrize("cache_mode", [None, "default", "interleave"])
def test_mrope(rotary_mode, cache_mode):
    q, k, table, positions = half(5, 384), half(5, 192), half(9, 128), torch.randint(9, (3, 5))
    options = {"rotary_mode": rotary_mode}
    rows = table[positions[0]].view(5, 2, 64)
    if cache_mode is None:
        positions = positions[0]
    else:
        options |= {"mrope_section": [24, 20, 20], "cache_mode": cache_mode}
        parts = (
            [slice(24, 44), slice(44, 64)]
            if cache_mode == "default"
            else [slice(1, 60, 3), slice(2, 60, 3)]
        )
        for axis, part in enumerate(parts, 1):
            rows[..., part] = table[positions[axis]].view(5, 2, 64)[..., part]
    results = [by_complex_product(x, rows.flatten(1), 192, rotary_mode == "half") for x in (q, k)]
    once = rotary_mode == cache_mode
    expect(torch_npu.npu_mrope, results, positions, q, k, table, 192, **options, opcheck=once)
    refuses(torch_npu.npu_mrope, "positions holds", positions + 9, q, k, table, 192, **options)


@pytest.mark.parametrize("halves", [False, True])
def test_atb_rope(halves):
    q, k, table, positions = half(6, 128), half(6, 1, 64), half(9, 64), torch.randint(9, (2, 3))
    rows = table[positions.flatten()]
    writes = {
        "query": by_complex_product(q, rows, 64, halves),
        "key": by_complex_product(k, rows, 64, halves),
    }
    expect(
        torch_npu._npu_rotary_embedding, None, positions, query=q, key=k, head_size=64,
        cos_sin_cache=table, is_neox_style=halves, writes=writes, opcheck=halves,
    )  # fmt: skip
