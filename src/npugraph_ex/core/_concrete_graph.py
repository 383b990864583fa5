"""What vllm-ascend imports in order to patch the vendor's converter."""

from torch_npu._chips.hardware_only import hardware_only

_REASON = "It converts a graph for the chip's compiler."

ValuePack, _NpuGraphConverter, _is_symlist, _unpack_meta_list = (
    hardware_only(f"npugraph_ex.core._concrete_graph.{name}", _REASON)
    for name in ("ValuePack", "_NpuGraphConverter", "_is_symlist", "_unpack_meta_list")
)
