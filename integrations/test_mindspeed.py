"""Megatron's GPT under MindSpeed on two devices, against plain PyTorch on the CPU."""

import os
from pathlib import Path

import pytest

from integrations.jobs import CHECK, PROGRAMS, TORCHRUN, assert_same_losses, run, train_plainly

SPLITS = ["tensor", "pipeline", "data"]


@pytest.fixture(scope="module")
def expected(tmp_path_factory, model):
    return train_plainly(tmp_path_factory.mktemp("cpu"), model)


def train(folder, model, split, under=""):
    command = f"""
        {under} {TORCHRUN} {PROGRAMS}/train_megatron.py {model} {split}
        --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --transformer-impl local
    """
    checkouts = [Path(os.environ[name]).resolve() for name in ("MINDSPEED", "MEGATRON")]
    return run("npu", folder, command, *checkouts, CUDA_DEVICE_MAX_CONNECTIONS="1")


@pytest.mark.parametrize("split", SPLITS)
def test_training_follows_the_cpu(tmp_path, model, expected, split):
    job = train(tmp_path, model, split)
    assert job.operators() >= {"npu_fusion_attention", "npu_rms_norm", "npu_swiglu"}
    assert_same_losses(job.read("losses.json"), expected)


@pytest.mark.parametrize("split", SPLITS)
def test_check_has_no_false_alarm(tmp_path, model, split):
    assert train(tmp_path, model, split, under=CHECK).findings() == set()
