"""The stand-in for `sgl_kernel_npu`, called as SGLang calls it, against float64."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

from ops.harness import check
from torch_npu._stand_ins import extensions
from torch_npu.emulator import stand_ins


@pytest.fixture
def part(monkeypatch):
    """Imports a module of `sgl_kernel_npu.operators`, beside an SGLang."""
    monkeypatch.setitem(sys.modules, "sglang", ModuleType("sglang"))
    yield lambda name: importlib.import_module(f"sgl_kernel_npu.operators.{name}")
    for name in [name for name in sys.modules if name.startswith("sgl_kernel_npu")]:
        del sys.modules[name]


def test_it_is_not_offered_without_sglang():
    with pytest.raises(ModuleNotFoundError):
        import sgl_kernel_npu  # noqa: F401


def normalised(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


@pytest.mark.parametrize("normalises", [False, True])
def test_split_qkv_rmsnorm_rope(part, normalises):
    def reference(qkv, sin, cos, *sizes, eps=None, q_weight=None, k_weight=None):
        def turned(x, weight):
            x = x if weight is None else normalised(x, weight, eps)
            z = torch.complex(x[..., :8], x[..., 8:]) * torch.complex(cos, sin)[:, 0, :, :8]
            return torch.cat([z.real, z.imag], 2).flatten(1)

        q, k, v = qkv.view(3, 8, 16).split([4, 2, 2], 1)
        return turned(q, q_weight), turned(k, k_weight), v.flatten(1)

    angles = torch.randn(3, 1, 1, 8).repeat(1, 1, 1, 2)
    arguments = torch.randn(3, 128).half(), angles.sin().half(), angles.cos().half(), 64, 32, 16
    norms = {"eps": 0.1, "q_weight": torch.randn(16).half(), "k_weight": torch.randn(16).half()}
    split = part("norm").split_qkv_rmsnorm_rope
    check(split, reference, *arguments, terms=16, **norms if normalises else {})
    with pytest.raises(NotImplementedError, match="interleaved"):
        split(*(x.npu() for x in arguments[:3]), 64, 32, 16, is_neox_style=False)


def test_alloc_extend_indices(part):
    allocate, out = part("mem_cache").alloc_extend_indices, torch.zeros(10, dtype=torch.int32).npu()
    rows = [[0, 6, 4], [5, 9, 6], [-1, 13, 7], [9, 2, 7, 5, 8]]
    *lengths, pages = (torch.tensor(row).npu() for row in rows)
    allocate(*lengths, pages, 4, out, 16)
    assert out.tolist() == [36, 37, 38, 39, 8, 14, 15, 28, 20, 21]
    with pytest.raises(RuntimeError, match="too few free pages"):
        allocate(*lengths, pages[:3], 4, out, 16)
    with pytest.raises(RuntimeError, match="room for 8"):
        allocate(*lengths, pages, 4, out, 8)


def test_row_argmax_takes_the_first_of_a_tie(part):
    logits = torch.tensor([[1.0, 3.0, 3.0], [2.0, 0.0, torch.nan]]).npu()
    assert part("sample").row_argmax(logits).tolist() == [1, 2]


def test_functions_that_are_operators_of_torch_npu(part):
    def swiglu(x):
        return x[:, :16] * x[:, :16].sigmoid() * x[:, 16:]

    def add_rms_norm(x, residual, weight, eps):
        return normalised(x + residual, weight, eps), ..., x + residual

    x, residual, weight = (torch.randn(shape).half() for shape in ((3, 32), (3, 32), 32))
    check(part("activation").swiglu, swiglu, x)
    check(part("norm").add_rms_norm, add_rms_norm, x, residual, weight, 0.1, terms=32)
    assert "sgl_kernel_npu.operators.activation.swiglu" in stand_ins.used()


def test_what_it_lacks(part):
    registry, swiglu = part("utils.registry"), part("activation").swiglu
    absent = part("attention.gdn.gdn_utils").prepare_chunk_indices
    assert registry.get_impl(swiglu, "auto") is swiglu
    with pytest.raises(registry.UnsupportedGenerationError):
        registry.get_impl(absent, "auto")
    with pytest.raises(NotImplementedError, match=r"prepare_chunk_indices.*stand_ins\.module"):
        absent()
    with pytest.raises(ImportError):  # SGLang then takes another road
        from sgl_kernel_npu.operators.rope import fused_rope_qk_mqa  # noqa: F401


def test_a_user_adds_to_one_of_its_modules(part, monkeypatch):
    mine = ModuleType("my_rope")
    mine.rotary_mul = torch.mul
    monkeypatch.setitem(sys.modules, "my_rope", mine)
    monkeypatch.setattr(extensions, "_substitutes", dict(extensions._substitutes))
    stand_ins.module("sgl_kernel_npu.operators.rope", "my_rope")
    assert part("rope").rotary_mul is torch.mul
    assert part("utils.registry").get_impl(part("rope").mrope, "auto")
