"""`swift sft` on two devices, against one CPU with twice the batch."""

import pytest

from integrations.jobs import CHECK, FUSED_LAYERS, STEPS, assert_same_losses, run


@pytest.fixture(scope="module")
def command(model, data):
    return f"""
        swift sft --model {model} --model_type qwen3 --template qwen3 --check_model false
        --dataset {data}/chats/train.jsonl --dataloader_num_workers 0 --lora_dropout 0
        --torch_dtype float32 --bf16 false --fp16 false --learning_rate 1e-3 --max_steps {STEPS}
        --output_dir out --add_version false --logging_steps 1 --report_to none
        --gradient_accumulation_steps 1 --per_device_train_batch_size
    """


def test_lora_sft(tmp_path, command):
    job = run("npu", tmp_path / "npu", f"{command} 2", NPROC_PER_NODE="2")
    expected = run("cpu", tmp_path / "cpu", f"{command} 4 --use_cpu true")
    assert job.operators() >= FUSED_LAYERS
    assert_same_losses(job.logged(), expected.logged())


def test_check_has_no_false_alarm(tmp_path, command):
    assert run("npu", tmp_path, f"{CHECK} {command} 2", NPROC_PER_NODE="2").findings() == set()
