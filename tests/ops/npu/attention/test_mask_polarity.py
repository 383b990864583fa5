"""PyTorch's boolean masks mark the keys that are seen. The chip's mark those that are hidden."""

import warnings

import pytest
import torch

import chips
import torch_npu
from emulator.check.watching import assert_clean, only_finding
from ops.npu.serving import half, int32, triangle

BNSD = {"input_layout": "BNSD"}


def fusion(q, mask, mode):
    torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD", atten_mask=mask, sparse_mode=mode)  # here


def infer(q, mask, mode):
    options = BNSD | {"atten_mask": mask, "sparse_mode": mode}
    torch_npu.npu_fused_infer_attention_score(q, q, q, **options)  # here


def infer_v2(q, mask, mode):
    options = BNSD | {"atten_mask": mask, "sparse_mode": mode}
    torch_npu.npu_fused_infer_attention_score_v2(q, q, q, **options)  # here


def prompt(q, mask, mode):
    torch_npu.npu_prompt_flash_attention(q, q, q, **BNSD, atten_mask=mask, sparse_mode=mode)  # here


def atb(q, mask, mode):
    q, mask, out = q[0, 0], mask.half(), torch.empty_like(q[0, 0])
    torch_npu._npu_flash_attention_v3(q, q, q, mask, int32([len(q)]), 1, 1, 1, out=out)  # here


OPERATORS = {
    fusion: "npu::npu_fusion_attention",
    infer: "npu::npu_fused_infer_attention_score",
    infer_v2: "npu::npu_fused_infer_attention_score_v2",
    prompt: "npu::npu_prompt_flash_attention",
}
CASES = [(run, op, mode) for run, op in OPERATORS.items() for mode in range(5)]


@pytest.mark.parametrize(("run", "op", "mode"), [*CASES, (atb, "atb::_npu_flash_attention_v3", 3)])
def test_an_inverted_causal_mask_warns_and_is_a_finding(run, op, mode):
    q, mask = half(1, 1, 6, 32).npu(), triangle(6 if mode < 2 else 2048).npu()
    assert_clean(run, q, mask, mode)
    assert "mask" in only_finding(run, "unchecked-rule", op, q, ~mask, mode).message
    with pytest.warns(UserWarning, match="The chip would give wrong results"):
        run(q, ~mask, mode)
    with warnings.catch_warnings(action="error"):
        run(q, mask, mode)
        with chips.chip("generic"):
            run(q, ~mask, mode)


@pytest.mark.parametrize("run", [fusion, infer])
def test_an_inverted_mask_is_found_in_a_padded_batch(run):
    q, seen = half(2, 1, 6, 32).npu(), ~triangle(6).repeat(2, 1, 1, 1)
    seen[0, :, :, 4:] = False
    assert_clean(run, q, ~seen.npu(), 0)
    only_finding(run, "unchecked-rule", OPERATORS[run], q, seen.npu(), 0)


@pytest.mark.parametrize("run", [fusion, infer])
def test_a_mask_that_shows_the_present_and_the_future_is_no_finding(run):
    assert_clean(run, half(1, 1, 6, 32).npu(), triangle(6).T.npu(), 1)
