"""What depends on the processor is as accurate on each kind that this machine can act as."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from launches import cpu_engine_only
from ops.harness import leaves
from torch_npu._kernels.processor import KINDS, VARIABLE, processor
from torch_npu.emulator.testing import assert_matches_cpu

aten = torch.ops.aten
ROUTINES = "routines", "attention", "weights"
# A kind, what the machine needs for it, and the settings that hold ATen and oneDNN to it.
LESSER = {
    "x86-64": ("sse2", "default", "SSE41"),
    "avx2": ("avx2", "avx2", "AVX2"),
    "avx512": ("avx512vl", "avx512", "AVX512_CORE"),
}
# The function, its inputs' shapes, and the length of its longest sum, gradients included.
PRODUCTS = {
    "mm": (torch.mm, [(130, 256), (256, 133)], 256),
    "small mm": (torch.mm, [(3, 300), (300, 4)], 300),
    "linear of two rows": (F.linear, [(2, 256), (96, 256), (96,)], 256),
    "linear": (F.linear, [(40, 256), (96, 256), (96,)], 256),
    "bmm": (torch.bmm, [(3, 20, 200), (3, 200, 24)], 200),
    "baddbmm": (torch.baddbmm, [(3, 20, 24), (3, 20, 200), (3, 200, 24)], 200),
    "addbmm": (torch.addbmm, [(20, 24), (30, 20, 16), (30, 16, 24)], 480),
    "conv2d": (F.conv2d, [(2, 32, 12, 12), (64, 32, 3, 3), (64,)], 576),
    "small conv2d": (F.conv2d, [(1, 3, 9, 9), (4, 3, 3, 3), (4,)], 49),
    "conv_transpose2d": (F.conv_transpose2d, [(2, 8, 6, 6), (8, 4, 3, 3), (4,)], 128),
    "conv3d": (F.conv3d, [(2, 4, 5, 5, 5), (4, 4, 3, 3, 3)], 108),
    "slow_conv_transpose2d": (
        lambda x, weight: aten.slow_conv_transpose2d(x, weight, [3, 3]),
        [(2, 8, 6, 6), (8, 4, 3, 3)],
        72,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_rounded_once(name):
    function, shapes, terms = PRODUCTS[name]
    assert_matches_cpu(function, *leaves(*shapes), terms=terms)


@pytest.mark.parametrize("tokens", [9, 130])
def test_attention_is_rounded_once(tokens):
    inputs = leaves(*[(2, 2, tokens, 16)] * 3)
    assert_matches_cpu(F.scaled_dot_product_attention, *inputs, terms=tokens, gradients=False)


def test_our_own_kernels():
    assert_matches_cpu(F.silu, *leaves((3, 1000)))
    assert_matches_cpu(F.prelu, *leaves((2, 5, 300), (5,)), terms=600)


def run_as(kind, *options, **variables):
    files = __file__, *(Path(__file__).with_name(f"test_{name}.py") for name in ROUTINES)
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "not lesser and not drawn"]
    variables = os.environ | variables | {VARIABLE: kind}
    run = subprocess.run([*command, *options], env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize("kind", LESSER)
def test_all_that_holds_on_a_lesser_processor(kind):
    feature, capability, instructions = LESSER[kind]
    if feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this machine cannot run {kind} code")
    run_as(kind, ATEN_CPU_CAPABILITY=capability, ONEDNN_MAX_CPU_ISA=instructions)


@cpu_engine_only
def test_all_that_holds_on_a_lesser_processor_holds_on_arm():
    assert re.search(r"^[1-9]\d* NEON kernels ran [1-9]", run_as("neon", "-p", "neon"), re.M)


def test_the_named_kind_is_the_one_in_use():
    named = os.environ.get(VARIABLE)
    assert processor() == KINDS[named] if named else processor().target is None
