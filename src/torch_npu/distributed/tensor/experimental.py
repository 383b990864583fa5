"""Context parallelism: each rank holds a share of every sequence."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, experimental

__all__ = ["context_parallel"]


@contextlib.contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: list[Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[Tensor] | None = None,
) -> Iterator[None]:
    """Shard the buffers in place, and let `F.scaled_dot_product_attention` see all ranks' keys.

    PyTorch shards them, but its ring of attention has only CUDA's kernels. So we gather the keys.
    """
    if not buffers or len(buffers) != len(buffer_seq_dims or ()):
        raise ValueError("context_parallel needs buffers, and one of buffer_seq_dims for each.")
    dims = list(buffer_seq_dims or ())
    # Sharded like the rest, it tells which tokens this rank has.
    positions = torch.arange(buffers[0].shape[dims[0]], device=buffers[0].device)
    attend = F.scaled_dot_product_attention
    with experimental.context_parallel(
        mesh,
        buffers=[*buffers, positions],
        buffer_seq_dims=[*dims, 0],
        no_restore_buffers={*(no_restore_buffers or ()), positions},
    ):
        causal = positions.unsqueeze(1) >= _gather(mesh, positions, 0)
        ring = F.scaled_dot_product_attention
        F.scaled_dot_product_attention = functools.partial(_attend, attend, mesh, causal)
        try:
            yield
        finally:
            F.scaled_dot_product_attention = ring


def _gather(mesh: DeviceMesh, share: Tensor, dim: int) -> Tensor:
    whole = DTensor.from_local(share.contiguous(), mesh, [Shard(dim)])
    return whole.full_tensor(grad_placements=[Partial()])


def _attend(
    attend: Callable[..., Tensor], mesh: DeviceMesh, causal: Tensor,
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    if attn_mask is not None:
        raise NotImplementedError("Attention under context_parallel takes no attn_mask.")
    key, value = (_gather(mesh, x, x.dim() - 2) for x in (key, value))
    return attend(query, key, value, causal if is_causal else None, dropout_p, **options)
