"""`vllm_ascend.vllm_ascend_C`: importing it registers `torch.ops._C_ascend`.

Everything here is written from vllm-ascend's Python callers and tests, never from its `csrc`. So
the schemas' argument names are the callers' keywords, or else our own, and the kernels' limits on
dtypes and sizes are not known.
"""

from torch_npu._stand_ins.vllm_ascend import (  # noqa: F401
    embedding,
    experts,
    host,
    lora,
    norms,
    routing,
)
from torch_npu._stand_ins.vllm_ascend.sleep import (
    init_module,
    python_create_and_map,
    python_unmap_and_release,
)

__all__ = ["init_module", "python_create_and_map", "python_unmap_and_release"]
