"""The flat options, which `torch.compile` also takes as `options`."""

from torchair.configs.compiler_config import FlatConfig as CompilerConfig
from torchair.configs.compiler_config import _process_kwargs_options

__all__ = ["CompilerConfig", "_process_kwargs_options"]
