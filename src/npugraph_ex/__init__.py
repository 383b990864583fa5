"""The vendor's lighter backend, for the emulated npu: TorchAir's compiler with flat options."""

from npugraph_ex import inference, scope
from npugraph_ex.configs.compiler_config import CompilerConfig
from npugraph_ex.npu_fx_compiler import compile_fx, get_compiler, get_npu_backend
from torch_npu._import_hooks import also_import_as as _also_import_as
from torchair import logger, ops, patterns, register_replacement

__all__ = [
    "CompilerConfig",
    "compile_fx",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "logger",
    "ops",
    "patterns",
    "register_replacement",
    "scope",
]

_also_import_as(__name__, {ops: "ops", patterns: "patterns"})
_also_import_as(f"{__name__}.patterns", {patterns.pattern_pass_manager: "pattern_pass_manager"})
