"""The part of TorchAir that chooses a backend. The graph goes to the emulator's compiler."""

from collections.abc import Callable, Mapping
from typing import Any

__all__ = ["CompilerConfig", "get_npu_backend"]

_MODES = ("max-autotune", "reduce-overhead", "npugraph_ex")


class _Options:
    """A section of options that tune the vendor's compiler. Each may hold further ones."""

    def __getattr__(self, name: str) -> "_Options":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Options())


class CompilerConfig:
    """The options are kept, and change nothing here."""

    def __init__(self) -> None:
        self.mode = _MODES[0]
        self.aoe_config, self.debug, self.dump_config = _Options(), _Options(), _Options()
        self.experimental_config, self.fusion_config = _Options(), _Options()
        self.aclgraph_config, self.ge_config = _Options(), _Options()
        self.inference_config = _Options()


def get_npu_backend(
    *,
    compiler_config: CompilerConfig | None = None,
    custom_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """A backend for `torch.compile`."""
    if compiler_config is not None and compiler_config.mode not in _MODES:
        raise ValueError(f"mode is {compiler_config.mode!r}, but it must be one of {_MODES}.")
    if custom_decompositions:
        raise NotImplementedError("get_npu_backend: custom_decompositions is not implemented.")
    import torch._dynamo

    return torch._dynamo.lookup_backend("npu")
