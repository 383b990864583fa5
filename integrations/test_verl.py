"""verl's SFT trainer on two devices, against plain PyTorch on the CPU."""

import json

import pandas
import pytest

from integrations.jobs import (
    CHECK,
    FUSED_LAYERS,
    STEPS,
    TORCHRUN,
    assert_same_losses,
    run,
    train_plainly,
)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, model, data):
    return train_plainly(tmp_path_factory.mktemp("cpu"), model, data / "chats/train.jsonl")


@pytest.fixture(params=["fsdp", "fsdp2"])
def command(request, tmp_path, model, data):
    pandas.read_json(data / "chats/train.jsonl", lines=True).to_parquet(tmp_path / "chats.parquet")
    return f"""
        {TORCHRUN} -m verl.trainer.sft_trainer model.path={model} engine.strategy={request.param}
        +engine.mixed_precision.param_dtype=fp32 optim.lr=1e-3 optim.weight_decay=0.1
        data.train_files=chats.parquet data.train_batch_size=4 data.num_workers=0
        trainer.total_epochs={STEPS} trainer.default_local_dir=out trainer.logger=[file]
    """


def test_sft(tmp_path, command, expected):
    job = run("npu", tmp_path, command, VERL_FILE_LOGGER_PATH="log.jsonl")
    assert job.operators() >= {"npu_fusion_attention", *FUSED_LAYERS}
    assert len(list(tmp_path.glob(f"out/global_step_{STEPS}/model_*_rank_*.pt"))) == 2
    log = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert_same_losses([entry["data"]["train/loss"] for entry in log], expected)


def test_check_has_no_false_alarm(tmp_path, command):
    job = run("npu", tmp_path, f"{CHECK} {command}", VERL_FILE_LOGGER_PATH="log.jsonl")
    assert job.findings() == set()
