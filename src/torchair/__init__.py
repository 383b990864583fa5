"""TorchAir, the vendor's graph mode, for the emulated npu. This is not Huawei's software."""

from torchair import experimental, ge, inference, llm_datadist, ops, scope
from torchair.configs.compiler_config import CompilerConfig
from torchair.core.utils import logger
from torchair.experimental.inference import npu_format_cast_via_cpu, use_internal_format_weight
from torchair.ge import dynamo_export, register_fx_node_ge_converter
from torchair.npu_fx_compiler import get_compiler, get_npu_backend
from torchair.patterns.pattern_pass_manager import register_replacement

__all__ = [
    "CompilerConfig",
    "dynamo_export",
    "experimental",
    "ge",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "llm_datadist",
    "logger",
    "npu_format_cast_via_cpu",
    "ops",
    "patch_for_hcom",
    "register_fx_node_ge_converter",
    "register_replacement",
    "scope",
    "use_internal_format_weight",
]


def patch_for_hcom() -> None:
    """Lets torch 2.1 trace collectives. Every torch that the emulator supports does so already."""
