import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import chips
from torch_npu._chips.settings import settings
from torch_npu._ops.aten import attention
from torch_npu.emulator.testing import assert_close, assert_matches_cpu

cpu_engine = pytest.mark.skipif(settings().engine != "cpu", reason="names the CPU's kernels")


def heads(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@cpu_engine
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_takes_the_flash_kernel(dtype):
    q = torch.randn(2, 4, 16, 8, dtype=dtype, device="npu", requires_grad=True)
    result = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert "Flash" in result.grad_fn.name()
    assert result.dtype == dtype
    assert result.grad_fn._saved_logsumexp.dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.7}])
def test_grouped_attention_matches_the_cpu(options):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    inputs = heads((2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8))
    assert_matches_cpu(attend, *inputs, dtypes=[torch.float32], formats=[None, 29], terms=72)
    assert_matches_cpu(attend, *inputs, terms=72, gradients=False)


@pytest.mark.parametrize("tokens", [256, 301])
def test_the_gradient_of_a_short_causal_sequence(tokens):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)

    inputs = heads((2, 4, tokens, 64), (2, 2, tokens, 64), (2, 2, tokens, 64))
    assert_matches_cpu(attend, *inputs, dtypes=[torch.float32], terms=2 * tokens)


def test_a_float32_mask_goes_with_half_precision_heads():
    q, mask = torch.randn(1, 2, 5, 8).half(), torch.randn(5, 5)
    expected = F.scaled_dot_product_attention(*[q.double()] * 3, mask.double())
    with chips.chip("generic"):
        assert_close(F.scaled_dot_product_attention(*[q.npu()] * 3, mask.npu()), expected)


def test_a_learned_mask_gets_its_gradient():
    inputs = heads(*[(1, 2, 5, 8)] * 3, (1, 2, 5, 5))
    assert_matches_cpu(F.scaled_dot_product_attention, *inputs, dtypes=[torch.float32], terms=40)


def test_the_math_kernel_can_be_chosen():
    q = torch.randn(1, 2, 5, 8, device="npu")
    with sdpa_kernel(SDPBackend.MATH):
        assert torch._fused_sdp_choice(q, q, q) == SDPBackend.MATH.value


def test_attention_dropout_follows_the_device_seed():
    q = torch.randn(1, 2, 5, 8, device="npu")
    results = []
    for seed in (1, 1, 2):
        torch.npu.manual_seed(seed)
        results.append(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5))
    assert results[0].equal(results[1])
    assert not results[0].equal(results[2])


def test_attention_on_fake_tensors():
    with FakeTensorMode():
        q = torch.empty(1, 2, 5, 8, device="npu")
        result = F.scaled_dot_product_attention(q, q, q)
    assert (result.shape, result.device) == (q.shape, q.device)


def test_flash_attention_for_a_gpu_engine_pads_the_heads_and_keeps_their_scale():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._scaled_dot_product_flash_attention.default:
                self.call = args[0].shape[-1], kwargs["scale"]
            return operator(*args, **kwargs)

    q = torch.empty(1, 2, 5, 4, dtype=torch.float16, device="meta")
    with Recorder() as recorder:
        output, _ = attention._gpu_flash_attention(q, q, q)
    assert (output.shape, recorder.call) == (q.shape, (8, 0.5))


def test_an_encoder_with_a_padding_mask_takes_its_nested_path():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).eval()
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    with torch.no_grad():
        expected = encoder.double()(x.double(), src_key_padding_mask=padding)
        actual = encoder.float().npu()(x.npu(), src_key_padding_mask=padding.npu())
    assert_close(actual, expected, terms=16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_repeated_call_gives_what_the_first_gave(dtype):
    """Python judges only the first. The vendor needs no `enable_gqa`."""
    q, k = torch.randn(2, 5, 4, 8).to(dtype).transpose(1, 2), torch.randn(2, 2, 7, 8).to(dtype)
    expected = F.scaled_dot_product_attention(q.double(), *[k.double()] * 2, enable_gqa=True)
    given = q.npu().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_(), k.npu(), k.npu()
    first, second = (F.scaled_dot_product_attention(*given) for _ in range(2))
    assert_close(second, expected, terms=8)
    assert torch.equal(first, second) and second.is_contiguous()
    assert torch.equal(*(torch.autograd.grad(y, given[0], first)[0] for y in (first, second)))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="attn_mask should be none"):
            F.scaled_dot_product_attention(*given, torch.ones(5, 7).bool().npu(), is_causal=True)
