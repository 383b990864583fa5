"""Trainer, peft, accelerate and the fine-tuning example."""

import runpy
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, find_executable_batch_size
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from libraries.architectures import LENGTH, SMOL, VOCABULARY, batch_for, tiny
from libraries.checks import assert_as_accurate, assert_close, full

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"
STEPS = 6


def train(device, folder, options, model=None, resume=None):
    """Return the loss of each step."""
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
    }
    rows = torch.randint(3, VOCABULARY, (8, LENGTH), generator=torch.Generator().manual_seed(0))
    trainer = Trainer(
        model or tiny("llama", initializer_range=0.2),
        TrainingArguments(folder, **settings | options),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    trainer.train(resume)
    assert trainer.model.device.type == device
    assert trainer.model.is_gradient_checkpointing == ("activation_checkpointing" in options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("options", "only_on_npu"),
    [
        ({}, {}),
        ({"gradient_accumulation_steps": 2}, {"activation_checkpointing": True}),
        ({}, {"dataloader_num_workers": 2, "dataloader_pin_memory": True}),
        ({}, {"skip_memory_metrics": False, "torch_empty_cache_steps": 2}),
        ({}, {"optim": "adamw_torch_npu_fused"}),
    ],
    ids=["plain", "checkpointing", "pinned workers", "memory metrics", "fused optimizer"],
)
def test_trainer_follows_the_cpu(reference, tmp_path, options, only_on_npu):
    losses = train("npu", tmp_path, options | only_on_npu)
    assert len(losses) == STEPS
    assert_close(losses, reference.cpu(train, tmp_path, options))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_in_mixed_precision(reference, tmp_path, precision):
    model, seen = tiny("llama", initializer_range=0.2), set()
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    losses = train("npu", tmp_path, {precision: True, "activation_checkpointing": True}, model)
    assert seen == {torch.bfloat16 if precision == "bf16" else torch.float16}
    # The CPU has no fp16 training, so bf16 is the rival of both.
    rival, exact = (reference.cpu(train, tmp_path, options) for options in ({"bf16": True}, {}))
    assert_as_accurate(losses, rival, torch.tensor(exact))


def check_resuming(folder, make_model, options):
    options = options | {"save_strategy": "steps", "save_steps": STEPS // 2}
    whole, resumed = make_model(), make_model()
    losses = train("npu", folder / "whole", options, whole)
    halfway = str(folder / f"whole/checkpoint-{STEPS // 2}")
    assert train("npu", folder / "resumed", options, resumed, halfway) == losses
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"fp16": True, "activation_checkpointing": True}], ids=str)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, options):
    check_resuming(tmp_path, lambda: tiny("llama", attention_dropout=0.2), options)


def with_lora(checkpoint, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=full)], ids=["tiny", "smollm2"])
def test_a_resumed_lora_run_equals_an_uninterrupted_one(tmp_path, checkpoint, real):
    check_resuming(tmp_path, lambda: with_lora(SMOL if real else checkpoint, lora_dropout=0.2), {})


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_an_adapter_saves_loads_and_merges(tmp_path, checkpoint, use_dora):
    model = with_lora(checkpoint, use_dora=use_dora)
    train("npu", tmp_path, {}, model)
    model.eval().save_pretrained(tmp_path)
    tokens = batch_for("llama", "npu")["input_ids"]
    trained = model(tokens).logits
    base = AutoModelForCausalLM.from_pretrained(checkpoint, device_map="npu")
    assert (base(tokens).logits - trained).abs().max() > 0.01
    loaded = PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(loaded(tokens).logits, trained)
    assert_close(loaded.merge_and_unload()(tokens).logits, trained)


def run_example(device, arguments):
    return runpy.run_path(str(EXAMPLE))["main"](arguments)


def test_the_example_follows_the_cpu(reference, checkpoint, tmp_path, capsys):
    arguments = ["--model", checkpoint, "--steps", "6", "--output", str(tmp_path)]
    actual, expected = reference.both(run_example, arguments)
    assert "Trained on npu:0" in capsys.readouterr().out
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert_close(actual, expected)


@full
def test_the_example_follows_the_cpu_with_smollm2(reference):
    actual, expected = reference.both(run_example, [])
    gap = max(abs(a - b) for a, b in zip(actual, expected, strict=True))
    print(f"The loss goes from {actual[0]:.3f} to {actual[-1]:.3f}, within {gap:.1e} of the CPU's.")
    assert actual[-1] < actual[0] / 10
    assert_close(actual, expected, terms=576)  # the model's width


def accelerate_loop(device, folder):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert accelerator.device.type == device
    model = tiny("llama", initializer_range=0.2)
    loader = torch.utils.data.DataLoader(torch.randint(3, VOCABULARY, (8, LENGTH)), batch_size=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    def epoch():
        for rows in loader:
            with accelerator.accumulate(model):
                loss = model(rows, labels=rows).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            yield accelerator.gather_for_metrics(loss).item()

    first = list(epoch())
    accelerator.save_state(folder / device)
    second = list(epoch())
    accelerator.load_state(folder / device)
    assert list(epoch()) == second
    return first + second


def test_an_accelerate_loop_follows_the_cpu(reference, tmp_path):
    assert_close(*reference.both(accelerate_loop, tmp_path))


def test_accelerate_recognises_running_out_of_memory():
    @find_executable_batch_size(starting_batch_size=64)
    def allocate(batch_size):
        return len(torch.empty(batch_size, 2**20, dtype=torch.uint8, device="npu"))

    torch.npu.empty_cache()
    room = torch.npu.memory_reserved() + 48 * 2**20
    torch.npu.set_per_process_memory_fraction(room / torch.npu.mem_get_info()[1])
    try:
        assert 24 <= allocate() < 64
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)
