"""A tiny model and a data set of one batch, so that the order of the samples does not matter."""

import json

import numpy
import pytest

pytest.register_assert_rewrite("integrations.jobs", "integrations.serving")

FACTS = [
    ("What colour is the sky?", "It is blue.", "Green, mostly."),
    ("Name a fruit.", "A ripe pear", "A brick."),
    ("Count to three, please.", "1, 2 and 3.", "Seven, then nine."),
    ("Who barks?", "The dog can", "Fish."),
]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TOKENIZER = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "pad_token": "<|endoftext|>",
    "eos_token": "<|im_end|>",
    "chat_template": CHATML,
}
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "float32",
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
OUTER = {"model.embed_tokens": (260, 64), "model.norm": 64, "lm_head": (260, 64)}
LAYER = {
    "input_layernorm": 64,
    "self_attn.q_proj": (256, 64),
    "self_attn.k_proj": (128, 64),
    "self_attn.v_proj": (128, 64),
    "self_attn.q_norm": 64,
    "self_attn.k_norm": 64,
    "self_attn.o_proj": (64, 256),
    "post_attention_layernorm": 64,
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A folder with a random Qwen3 of two layers, and a tokenizer with a token for each byte."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("model")
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|spare|>"]  # two ranks split 260
    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shapes = OUTER | {f"model.layers.{i}.{name}": LAYER[name] for i in range(2) for name in LAYER}
    random = numpy.random.default_rng(0)
    weights = {
        f"{name}.weight": random.normal("norm" in name, 0.1, shape).astype("float32")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with `train.jsonl` in each of `chats`, `prompts` and `pairs`."""

    def said(role, content):
        return {"role": role, "content": content}

    folder = tmp_path_factory.mktemp("data")
    sets = {
        "chats": [{"messages": [said("user", q), said("assistant", a)]} for q, a, _ in FACTS],
        "prompts": [{"prompt": [said("user", q)]} for q, _, _ in FACTS],
        "pairs": [{"instruction": q, "chosen": a, "rejected": b} for q, a, b in FACTS],
    }
    for name, rows in sets.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    return folder
