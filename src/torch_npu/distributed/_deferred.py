"""Communication in a graph, or behind a stream that waits. Each call is one task of the stream.

The stream's later tasks come after it, so its handle has nothing left to wait for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_npu import npu
from torch_npu._core import native
from torch_npu._kernels import tasks
from torch_npu.distributed._messages import Message, Post


def collective(
    name: str, start: Callable[..., dist.Work], args: Sequence[Any], results: Sequence[Tensor]
) -> native.Completion:
    tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
    tasks.launch(f"hccl {name}", lambda *given: start(*given).wait(), args, tensors)
    return _finished(name, results)


def batch(
    post: Post, start: Callable[..., dist.Work], messages: Sequence[Message]
) -> native.Completion:
    routes = [message.route for message in messages]

    def exchange(*tensors: Tensor) -> None:
        # Sends go on by themselves, so that two ranks may each send before they receive.
        only_sends = all(sending for sending, _, _ in routes)
        accepted = [
            post.accept(sending, [tensor.clone() if only_sends else tensor], peer, tag)
            for (sending, peer, tag), tensor in zip(routes, tensors, strict=True)
        ]
        work = start(accepted, [])
        if not only_sends:
            work.wait()

    name, tensors = ", ".join(map(str, messages)), [message.given for message in messages]
    received = [message.given for message in messages if not message.sending]
    tasks.launch(f"hccl {name}", exchange, tensors, received)
    return _finished(name, tensors)


def catch_up() -> None:
    """For a call whose outcome is the host's. It comes after what its stream has put off."""
    if tasks.may_defer() and not npu.is_current_stream_capturing():
        npu.current_stream().synchronize()


def _finished(name: str, results: Sequence[Tensor]) -> native.Completion:
    work = native.Completion(f"hccl {name}", results, [])
    work._complete(None)
    return work
