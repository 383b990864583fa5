import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from libraries.architectures import SMOL, batch_for, tiny
from libraries.checks import FusedCalls, assert_as_accurate, assert_close, full, gradients


def generate(device, checkpoint, options, **loading):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, device_map=device, **loading)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    prompts = ["one two one two"] if "prompt_lookup_num_tokens" in options else ["A cat", "Hi"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    return model.generate(**batch, min_new_tokens=8, max_new_tokens=8, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=str,
)
def test_generate_gives_the_tokens_of_the_cpu(reference, checkpoint, options):
    tokens = generate("npu", checkpoint, options)
    assert tokens.device.type == "npu"
    assert tokens.tolist() == reference.cpu(generate, checkpoint, options).tolist()


def test_library_bug_the_offloaded_cache_asks_for_a_cuda_stream(checkpoint):
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"(?i)cuda|nvidia"):
        generate("npu", checkpoint, {"cache_implementation": "offloaded"})


def test_sampling_follows_the_seed(checkpoint):
    def sample(seed):
        torch.manual_seed(seed)
        return generate("npu", checkpoint, {"do_sample": True, "top_k": 20, "top_p": 0.9}).tolist()

    assert sample(1) == sample(1) != sample(2)


def complete(device, checkpoint):
    generator = pipeline("text-generation", checkpoint)
    assert generator.model.device.type == device
    return generator("A cat", max_new_tokens=8, do_sample=False)


def test_a_pipeline_finds_the_device(reference, checkpoint):
    actual, expected = reference.both(complete, checkpoint)
    assert actual == expected


def logits(device, checkpoint, options):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, **{"device_map": device} | options)
    with torch.no_grad():
        result = model(torch.arange(3, 15, device=device)[None]).logits
    return result, set(getattr(model, "hf_device_map", {}).values())


@pytest.mark.parametrize("elsewhere", [1, "cpu", "disk"])
def test_a_model_spreads_beyond_one_device(reference, checkpoint, tmp_path, elsewhere):
    memory = {0: 60_000} | {1: {1: "1MB"}, "cpu": {"cpu": "1MB"}, "disk": {"cpu": 0}}[elsewhere]
    options = {"device_map": "auto", "max_memory": memory, "offload_folder": tmp_path}
    actual, places = logits("npu", checkpoint, options)
    assert places == {0, elsewhere}
    assert_close(actual, reference.cpu(logits, checkpoint, {})[0])


def attend(device, name, attention, dtype, layout):
    """Return the logits of real tokens, and all gradients, each as one vector."""
    model = tiny(name, initializer_range=0.2).to(device, dtype)
    model.set_attn_implementation(attention)
    batch = batch_for(name, device)
    real = batch["attention_mask"].bool()
    if layout != "padded":
        del batch["attention_mask"]
    if layout == "packed":
        batch = {key: value[:1] for key, value in batch.items()}
        positions = torch.tensor([[*range(5), *range(7)]], device=device)
        batch |= {"position_ids": positions, "use_cache": False}
        real = real[:1]
    output = model(**batch)
    output.loss.backward()
    flat = torch.cat([gradient.flatten() for gradient in gradients(model).values()])
    return output.logits.detach()[real], flat


def check_flash_attention(reference, name, dtype, layout):
    with FusedCalls() as calls:
        actual = attend("npu", name, "flash_attention_2", dtype, layout)
    assert "npu_fusion_attention" in calls.names
    rival = reference.cpu(attend, name, "eager", dtype, layout)
    exact = reference.cpu(attend, name, "eager", torch.float64, layout)
    for results in zip(actual, rival, exact, strict=True):
        assert_as_accurate(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["whole", "padded", "packed"])
def test_flash_attention_agrees_with_eager_attention(reference, dtype, layout):
    check_flash_attention(reference, "llama", dtype, layout)


def test_flash_attention_in_an_encoder(reference):
    check_flash_attention(reference, "bert", torch.float16, "padded")


def test_generate_with_flash_attention(reference, checkpoint):
    options = {"dtype": torch.float16, "attn_implementation": "flash_attention_2"}
    tokens = generate("npu", checkpoint, {}, **options)
    assert tokens.tolist() == reference.cpu(generate, checkpoint, {}).tolist()


def test_library_bug_flash_attention_drops_the_sliding_window():
    def run(attention, **changes):
        torch.manual_seed(0)
        model = tiny("mistral", initializer_range=0.2, **changes).to("npu", torch.float16)
        model.set_attn_implementation(attention)
        return model(torch.arange(3, 15, device="npu")[None]).logits

    assert (run("eager") - run("eager", sliding_window=None)).abs().max() > 0.5
    assert torch.equal(run("flash_attention_2"), run("flash_attention_2", sliding_window=None))


def chat(device):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, device_map=device)
    question = [{"role": "user", "content": "Explain how a rainbow forms."}]
    batch = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**batch.to(device), max_new_tokens=32, do_sample=False)
    assert tokens.device.type == device
    return tokens[0, batch["input_ids"].shape[1] :].tolist()


@full
def test_smollm2_gives_the_greedy_tokens_of_the_cpu(reference):
    actual, expected = reference.both(chat)
    assert len(actual) == 32
    assert actual == expected
