"""Graph capture, under the vendor's names."""

from torch_npu.npu._graph import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from torch_npu.npu._graphed_callables import make_graphed_callables
from torch_npu.npu._super_kernels import super_kernel_scope_begin, super_kernel_scope_end
from torch_npu.npu._task_groups import (
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "super_kernel_scope_begin",
    "super_kernel_scope_end",
]
