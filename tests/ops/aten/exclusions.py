"""The cases of the sweeps that must fail, each with its reason."""


def _cases(reason, operators, variants):
    return {f"{name}-{variant}": reason for name in operators.split() for variant in variants}


_HALF = ["float16", "float16-private", "bfloat16", "bfloat16-private"]
_RULES = ["rules"]

OPERATORS = {
    **_cases(
        "PyTorch's composite refuses half precision on any device but CUDA's",
        """fft.fft fft.fft2 fft.fftn fft.hfft fft.hfft2 fft.hfftn fft.rfft fft.rfft2 fft.rfftn
        fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.ihfft2 fft.ihfftn fft.irfft fft.irfft2
        fft.irfftn""",
        _HALF,
    ),
    **_cases(
        "the CPU reference reads a strided last dimension as if it were dense, and gives garbage",
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
        _RULES,
    ),
    **_cases(
        "a private entry to an NVIDIA library",
        "torch.ops.aten._flash_attention_forward torch.ops.aten._efficient_attention_forward",
        _HALF,
    ),
    **_cases(
        "a private entry to an NVIDIA library",
        "torch.ops.aten._efficient_attention_forward",
        ["float32", "float32-private", "rules"],
    ),
    **_cases(
        "one operator whose Python kernel rounds between its steps, on any device",
        """nn.functional.linear_cross_entropy.chunked
        nn.functional.linear_cross_entropy.chunked_none""",
        _HALF,
    ),
    **_cases(
        "the sample itself asks for channels_last or float64, which the chip refuses",
        "bfloat16 bool byte cdouble cfloat chalf char double float half int long short to",
        _RULES,
    ),
    **_cases(
        "Python code that casts with Tensor.to, so the chip gives it float32 too",
        """masked.amax masked.amin masked.argmax masked.argmin masked.logaddexp masked.logsumexp
        masked.prod masked.std masked.var nn.functional.linear_cross_entropy.chunked
        nn.functional.linear_cross_entropy.chunked_none""",
        _RULES,
    ),
    **_cases("the chip has no such sparse kernel", "sparse.mm.reduce sparse.sampled_addmm", _RULES),
}
MODULES = {}
