"""The compiler's names. vllm-ascend reloads this module, so it defines none of them."""

# ruff: noqa: F401 (vllm-ascend looks up the underscored names here)

from npugraph_ex.core._concrete_graph import _NpuGraphConverter, _unpack_meta_list
from torchair.npu_fx_compiler import (
    _CompiledFxGraph,
    _NpuFxCompiler,
    compile_fx,
    get_compiler,
    get_npu_backend,
)

__all__ = ["compile_fx", "get_compiler", "get_npu_backend"]
