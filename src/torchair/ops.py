"""Operators that are meant for graphs."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._higher_order_ops import effects

from torch_npu import npu
from torch_npu._kernels import tasks
from torchair import _markers

__all__ = [
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_print",
    "record",
    "wait",
]


def record() -> Tensor:
    """A token for all the work on this stream so far."""
    return torch.ops.air.record()


def wait(tensors: Sequence[Tensor]) -> None:
    """Makes this stream wait for the work behind these tensors or tokens."""
    torch.ops.air.wait(tensors)


def npu_print(*args: Any, summarize_size: int = 3, tensor_detail: bool = False) -> None:
    """Prints each time that the graph runs, and does not break it.

    `summarize_size` is how many elements to show at each end of a dimension, or -1 for all.
    """
    if summarize_size <= 0 and summarize_size != -1:
        raise ValueError(f"summarize_size must be positive or -1, but is {summarize_size}.")
    tensors, texts = [], [""]  # the texts lie around the tensors
    for position, arg in enumerate(args):
        texts[-1] += " " if position else ""
        if isinstance(arg, Tensor):
            tensors.append(arg.detach())
            texts.append("")
        else:
            texts[-1] += str(arg)
    if not tensors:
        raise ValueError("npu_print needs at least one tensor among its arguments.")
    torch.ops.air.print(tensors, texts, summarize_size, tensor_detail)


def _print(tensors: list[Tensor], texts: list[str], edge: int, detail: bool) -> None:
    line = texts[0]
    for tensor, text in zip(tensors, texts[1:], strict=True):
        host = tensor.cpu()
        values = (host.float() if host.dtype == torch.bfloat16 else host).numpy()
        shown = np.array2string(values, threshold=sys.maxsize if edge < 0 else 0, edgeitems=edge)
        if detail:
            shown = f"tensor({shown}, shape={list(host.shape)}, dtype={host.dtype})"
        line += shown + text
    print(line)


def _launch_print(*args: Any) -> None:
    """A capture tries each kernel out, and that must print nothing."""
    is_trial = npu.is_current_stream_capturing()
    tasks.launch("npu_print", lambda *given: None if is_trial else _print(*given), args, [])
    is_trial = False


effects._register_effectful_op(
    _markers.define(
        "air",
        "print(Tensor[] tensors, str[] texts, int summarize_size, bool tensor_detail) -> ()",
        _launch_print,
    ).default,
    effects._EffectType.ORDERED,
)


def _with_lengths_in_tensors(name: str) -> Callable[..., Any]:
    """The attention operator of that name, taking its `actual_*` lengths as npu tensors."""
    attend = getattr(torch.ops.npu, name).default
    schema, pattern = (
        str(attend._schema).removeprefix("npu::"),
        r"(?:SymInt|int)\[\]\? (actual_\w+)",
    )
    lengths = re.findall(pattern, schema)

    def read(args: Sequence[Tensor], options: dict[str, Any]) -> Any:
        given = {key: options[key].tolist() for key in lengths if options.get(key) is not None}
        return attend(*args, **options | given)

    def kernel(*args: Tensor, **options: Any) -> Any:
        return tasks.launch(name, read, (args, options), [], has_results=True)

    def fake(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        """No shape depends on the lengths, so any valid ones will do."""
        tokens = options.get("input_layout", "").partition("_")[0].find("T")
        for length in lengths:
            if options.get(length) is not None:
                is_paged = "kv" in length and options.get("block_table") is not None
                packed = key if "kv" in length else query
                end = 1 if tokens < 0 or is_paged else packed.shape[tokens]
                options[length] = [end] * len(options[length])
        return attend(query, key, value, **options)

    operator: Callable[..., Any]
    operator = _markers.define("air", re.sub(pattern, r"Tensor? \1", schema), kernel, fake)
    return operator


npu_fused_infer_attention_score = _with_lengths_in_tensors("npu_fused_infer_attention_score")
npu_fused_infer_attention_score_v2 = _with_lengths_in_tensors("npu_fused_infer_attention_score_v2")
