"""`trl sft` and `trl grpo` on two devices, against one CPU with twice the batch."""

import json
import shutil

import pytest

from integrations.jobs import CHECK, PROGRAMS, STEPS, assert_same_losses, run

LAUNCH = "--nproc_per_node 2 --master_addr 127.0.0.1 --master_port $PORT"
TWO_RANKS = LAUNCH + """ --model_init_kwargs '{"device_map": null}'"""
COMMON = f"""
    --output_dir out --max_steps {STEPS} --logging_steps 1 --learning_rate 1e-3 --report_to none
    --dtype float32 --bf16 false
"""


@pytest.fixture(scope="module")
def sft(model, data):
    return f"trl sft --model_name_or_path {model} --dataset_name {data}/chats {COMMON}"


@pytest.fixture(scope="module")
def expected(tmp_path_factory, sft):
    command = f"{sft} --use_cpu --per_device_train_batch_size 4"
    return run("cpu", tmp_path_factory.mktemp("cpu"), command).logged()


def sft_options(offloading):
    return f"""
        --per_device_train_batch_size 2 --activation_offloading {offloading}
        --activation_checkpointing {not offloading}
    """


@pytest.mark.parametrize("offloading", [False, True])
def test_sft(tmp_path, sft, expected, offloading):
    job = run("npu", tmp_path, f"{sft} {TWO_RANKS} {sft_options(offloading)}")
    assert job.notes(0)["peak"] and job.notes(1)["peak"]
    assert_same_losses(job.logged(), expected)


@pytest.fixture(scope="module")
def grpo(model, data):
    """With two updates for each batch of samples, and a KL term, the loss is not always zero."""
    return f"""
        trl grpo --model_name_or_path {model} --dataset_name {data}/prompts {COMMON}
        --reward_funcs grpo_rewards.low_tokens --num_generations 4 --max_completion_length 8
        --num_iterations 2 --beta 0.1 --per_device_train_batch_size
    """


def test_grpo(tmp_path, grpo):
    job = run("npu", tmp_path / "npu", f"{grpo} 4 {TWO_RANKS}", PROGRAMS)
    expected = run("cpu", tmp_path / "cpu", f"{grpo} 8 --use_cpu", PROGRAMS)
    assert job.notes(0)["peak"] and job.notes(1)["peak"]
    assert job.logged("reward") == pytest.approx(expected.logged("reward"), abs=1e-5)
    assert_same_losses(job.logged(), expected.logged())


@pytest.mark.parametrize("offloading", [False, True])
def test_check_has_no_false_alarm(tmp_path, sft, offloading):
    job = run("npu", tmp_path, f"{CHECK} {sft} {TWO_RANKS} {sft_options(offloading)}")
    assert job.findings() == set()


def test_check_has_no_false_alarm_in_grpo(tmp_path, grpo):
    """TRL orders its samples by an int64 key, which the chip does sort on its AI CPU."""
    job = run("npu", tmp_path, f"{CHECK} {grpo} 4 {TWO_RANKS}", PROGRAMS, succeeds=False)
    assert job.read("findings.json")["program_exit_status"] == 0
    assert job.findings() == {("fallback", "aten::argsort")}


def test_library_spreads_each_ranks_model_over_all_devices(tmp_path, model, grpo):
    """It turns `device_map="auto"` off for several GPUs, but not for several NPUs."""
    deeper = shutil.copytree(model, tmp_path / "model")  # two layers would stay on one device
    config = json.loads((model / "config.json").read_text())
    (deeper / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 8}))
    command = f"{grpo} 4 {LAUNCH} --model_name_or_path {deeper}"
    job = run("npu", tmp_path, command, PROGRAMS, succeeds=False)
    assert "loaded with `device_map='auto'` in any distributed mode" in job.output
