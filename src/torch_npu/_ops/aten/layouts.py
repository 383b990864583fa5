"""Sparse, quantised and nested tensors."""

from torch_npu._chips.settings import settings
from torch_npu._core import native
from torch_npu._ops.bridge import bridge_at, family, operators_with_kernel
from torch_npu._ops.library import DEVICE_KEY, aten

# Views, queries, factories and copies between devices cannot go through aliases. They need not:
# PyTorch's kernels for them touch no data themselves, and so work on any device.
_SPARSE_REUSED = """
    _coalesced _dimI _dimV _indices _nnz _sparse_broadcast_to _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _values ccol_indices clone col_indices copy
    copy_sparse_to_sparse crow_indices dense_dim empty empty_like indices is_coalesced permute
    row_indices select sparse_dim unsqueeze values view_as_complex view_as_real
"""
_REUSED = {
    "Sparse": _SPARSE_REUSED,
    "SparseCsr": _SPARSE_REUSED,
    "Quantized": "_reshape_alias as_strided set squeeze unfold unsqueeze view",
    "NestedTensor": """
        _nested_tensor_size _nested_tensor_storage_offsets _nested_tensor_strides _to_copy alias
        chunk clone copy detach empty_like is_same_size narrow native_dropout ones_like select
        split_with_sizes squeeze transpose unbind unsqueeze values view
    """,
}
# The vendor has the sparse kernels that the CPU and CUDA share, and its own add, mul and coalesce.
_SPARSE_ABSENT = """
    _sparse_log_softmax _sparse_log_softmax_backward_data _sparse_mm_reduce_impl _sparse_softmax
    _sparse_softmax_backward_data _sparse_sparse_matmul _sparse_sum_backward addmm addmv bmm hspmm
    index_select mm mv sparse_sampled_addmm sspaddmm triangular_solve
"""
_HOST_ONLY = {"_pin_memory", "is_pinned"}


def register() -> None:
    """Call this after the routes are chosen."""
    for kind, names in _REUSED.items():
        key, reused = kind + DEVICE_KEY, set(names.split())
        absent = set(_SPARSE_ABSENT.split() if kind.startswith("Sparse") else ())
        for name in operators_with_kernel(kind + settings().engine.upper()) - _HOST_ONLY:
            if family(name) in reused:
                native.reuse_kernel(f"aten::{name}", key, f"{kind}CPU")
            else:
                bridge_at(key, name, absent_on_chip=family(name) in absent)
    aten.impl("max", lambda x: x.to_dense().max(), f"Sparse{DEVICE_KEY}")  # the vendor adds this
    native.reuse_kernel("aten::_nested_view_from_buffer", DEVICE_KEY, "CPU")
