"""Tiny random transformers models, and a batch for each."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig

from libraries.checks import gradients

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, BATCH, LENGTH, PADDING, CLASSES = 64, 2, 12, 3, 2


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# A configuration takes those of these sizes that it has.
_SIZES = {
    **_each(VOCABULARY, "vocab_size decoder_vocab_size"),
    **_each(32, "hidden_size d_model embedding_size pooler_hidden_size attention_hidden_size"),
    **_each(64, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim"),
    **_each(16, "moe_intermediate_size shared_expert_intermediate_size"),
    **_each(2, "num_hidden_layers num_decoder_layers encoder_layers decoder_layers"),
    **_each(4, "num_attention_heads encoder_attention_heads decoder_attention_heads"),
    **_each(2, "num_key_value_heads num_experts_per_tok"),
    **_each(4, "num_experts num_local_experts n_routed_experts"),
    **_each(8, "head_dim d_kv patch_size"),
    **_each(32, "image_size"),
    **_each(64, "max_position_embeddings"),
    **_each(0, "pad_token_id decoder_start_token_id"),
    **_each(1, "bos_token_id"),
    **_each(2, "eos_token_id"),
}
_WINDOW = {"sliding_window": 4}
_LATENT = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    **_each(1, "n_group topk_group"),
    **_each(8, "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"),
}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
_WINDOWS = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
_WAVEFORM = {
    "conv_dim": (16, 16),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def _tokens(length=LENGTH):
    return torch.randint(3, VOCABULARY, (BATCH, length))


def text():
    """The second row is padded."""
    ids, mask = _tokens(), torch.ones(BATCH, LENGTH, dtype=torch.long)
    ids[1, -PADDING:] = mask[1, -PADDING:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32), "labels": torch.arange(BATCH) % CLASSES}


def _waveforms():
    return {"input_values": torch.randn(BATCH, 160), "labels": _tokens(4)}


def _spectrograms():
    return {"input_features": torch.randn(BATCH, 16, 16), "labels": _tokens(4)}


def _plain(names):
    return _each({}, names)


# Each family has an auto class, a batch, and its model types with their further settings.
FAMILIES = {
    "dense": (
        "CausalLM",
        text,
        {
            **_plain("llama qwen2 qwen3 gemma phi phi3 olmo2 granite cohere stablelm starcoder2"),
            **_plain("gpt2 gpt_neox gpt_bigcode bloom mpt falcon doge"),
            **_each(_WINDOW, "mistral gemma3_text"),
            "gemma2": {**_WINDOW, "attn_implementation": "eager"},
            "gptj": {"rotary_dim": 4},
            "opt": {"word_embed_proj_dim": 32},
        },
    ),
    "mixture of experts": (
        "CausalLM",
        text,
        {
            **_plain("mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe"),
            "gpt_oss": _WINDOW,
            "deepseek_v3": _LATENT,
        },
    ),
    "state-space and recurrent": (
        "CausalLM",
        text,
        {
            **_plain("mamba falcon_mamba"),
            "rwkv": {"use_cache": False},
            "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
            "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
            "bamba": {**_MAMBA_2, "attn_layer_indices": [1]},
            "qwen3_next": {
                "layer_types": ["linear_attention", "full_attention"],
                **_each(8, "linear_key_head_dim linear_value_head_dim"),
                **_each(2, "linear_num_key_heads linear_num_value_heads"),
            },
        },
    ),
    "encoder": (
        "MaskedLM",
        text,
        {
            **_plain("bert roberta distilbert albert electra modernbert mpnet"),
            "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        },
    ),
    "encoder-decoder": (
        "Seq2SeqLM",
        text,
        {"t5": {"decoder_start_token_id": 0}, **_plain("mt5 bart marian pegasus m2m_100")},
    ),
    "vision": (
        "ImageClassification",
        _images,
        {
            **_plain("vit dinov2"),
            "deit": {"architectures": ["DeiTForImageClassification"]},
            "beit": {"use_relative_position_bias": True},
            "data2vec-vision": {"use_relative_position_bias": True},
            **_each(_STAGES, "resnet convnext"),
            **_each({**_WINDOWS, "patch_size": 4}, "swin swinv2"),
            "mobilenet_v2": {"depth_multiplier": 0.25},
        },
    ),
    "audio": ("CTC", _waveforms, _each(_WAVEFORM, "wav2vec2 hubert wavlm wav2vec2-conformer")),
    "speech to text": (
        "SpeechSeq2Seq",
        _spectrograms,
        {
            "whisper": {"num_mel_bins": 16, "max_source_positions": 8},
            "speech_to_text": {"input_feat_per_channel": 16, "conv_channels": 16},
        },
    ),
}
ARCHITECTURES = {
    name: (getattr(transformers, f"AutoModelFor{head}"), batch, settings)
    for head, batch, members in FAMILIES.values()
    for name, settings in members.items()
}


def tiny(name, **changes):
    """Return a model on the CPU, with dropout off."""
    auto_class, _, settings = ARCHITECTURES[name]
    usual = AutoConfig.for_model(name)
    sizes = {
        usual.attribute_map.get(key, key): value
        for key, value in _SIZES.items()
        if hasattr(usual, key) and not isinstance(getattr(type(usual), key, None), property)
    }
    return auto_class.from_config(AutoConfig.for_model(name, **sizes | settings | changes)).eval()


def batch_for(name, device):
    return {key: value.to(device) for key, value in ARCHITECTURES[name][1]().items()}


def loss_and_gradients(device, name, changes=None, compiled=False):
    model = tiny(name, **changes or {})
    for parameter in model.parameters():  # or biases of zero and gains of one would hide faults
        parameter.data += 0.05 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train()
    model.to(device)
    if compiled:
        model.compile(fullgraph=True)
    loss = model(**batch_for(name, device)).loss
    loss.backward()
    return loss.detach(), gradients(model)


def save_tiny_llama(folder):
    """Its tokenizer has a token for each common character."""
    symbols = ["<pad>", "<s>", "</s>", *string.ascii_letters, *" .,?:!'-\n"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message.content }}:{% endfor %}",
    ).save_pretrained(folder)
    torch.manual_seed(0)
    tiny("llama", initializer_range=0.2).save_pretrained(folder)
