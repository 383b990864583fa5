"""What vllm-ascend imports."""


def _register_atb_extensions() -> None:
    """The vendor's loads ATB's operators. Ours are registered by `import torch_npu`."""
