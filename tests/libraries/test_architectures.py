"""Loss and gradients of tiny random models, against the CPU."""

import pytest
import torch

from libraries.architectures import ARCHITECTURES, loss_and_gradients
from libraries.checks import assert_close, assert_gradients_close, full

QUICK = "llama gpt2 qwen3_moe mamba2 bert t5 resnet swin wav2vec2 whisper".split()  # noqa: SIM905

# These add a learned bias to the attention scores. When torch_npu is present, transformers' sdpa
# turns every additive mask into a boolean one, so only their eager attention is right.
LOSES_ITS_BIAS = {
    "beit": "relative_position_bias_table",
    "doge": "self_attn.A",
    "swin": "relative_position_bias_table",
}


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else full) for name in names]


@pytest.mark.parametrize("name", cases(ARCHITECTURES))
def test_loss_and_gradients_agree_with_the_cpu(reference, name):
    changes = {"attn_implementation": "eager"} if name in LOSES_ITS_BIAS else {}
    actual, expected = reference.both(loss_and_gradients, name, changes)
    assert expected[0].isfinite()
    assert_close(actual[0], expected[0])
    assert_gradients_close(actual[1], expected[1])


@full
def test_a_compiled_llama_agrees_with_the_cpu(reference):
    actual = loss_and_gradients("npu", "llama", compiled=True)
    expected = reference.cpu(loss_and_gradients, "llama")
    assert_close(actual[0], expected[0])
    assert_gradients_close(actual[1], expected[1])


@pytest.mark.parametrize("name", cases(LOSES_ITS_BIAS))
def test_library_bug_sdpa_loses_an_attention_bias(reference, name):
    (loss, gradients), (right_loss, right_gradients) = reference.both(loss_and_gradients, name)
    assert abs(loss.item() - right_loss.item()) > 1e-5
    assert any(key.endswith(LOSES_ITS_BIAS[name]) for key in right_gradients.keys() - gradients)

    # The device is not the cause: in this process, CPU tensors get the same wrong answer.
    torch.manual_seed(0)
    loss_beside, gradients_beside = loss_and_gradients("cpu", name)
    assert_close(loss, loss_beside)
    assert_gradients_close(gradients, gradients_beside)
