"""Python that a stream runs when it comes to it, which in a graph is at each replay."""

import collections
import datetime
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._core import native
from torch_npu.npu._effects import effect
from torch_npu.npu.streams import _checked, current_stream

_file_numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def _launch_host_func(op_stream: torch.Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    """Call `fn(user_data)` after the stream's earlier work, and before its later work."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, but got {fn!r}.")

    def call() -> None:
        fn(user_data)

    native.call_on_host(_checked(op_stream), call)


def _subscribe_report(op_stream: torch.Stream) -> None:
    """On a card, this gives the stream's host functions a thread. Here they need none."""
    _checked(op_stream)


_launch_host_func_pending = _launch_host_func
_unsubscribe_report = _subscribe_report


def _with_values(tensors: Sequence[Tensor], use: Callable[[list[Tensor]], object]) -> None:
    """Call `use` on host copies of the tensors, as they are when their stream comes here."""
    if not tensors:
        raise ValueError("input must hold at least one tensor.")
    if len({tensor.device for tensor in tensors}) > 1:
        raise ValueError("All tensors of input must be on the same device.")
    if tensors[0].is_cpu:
        use(list(tensors))
        return
    kept = [native.pinned(tensor) for tensor in tensors]
    stream = current_stream(tensors[0].device)
    _launch_host_func(stream, lambda _: use([tensor.cpu().contiguous() for tensor in kept]), None)


@effect("print_npugraph_tensor(Tensor input, *, str? tensor_name=None) -> ()")
def _print(input: Tensor, *, tensor_name: str | None = None) -> None:
    label = "" if tensor_name is None else f"{tensor_name}="
    kind = f"shape={tuple(input.shape)}, dtype={input.dtype}"
    _with_values([input], lambda values: print(f"{label}{values[0]!s}, {kind}", flush=True))


_SAVING = "*, str? save_path=None, bool overwrite=False) -> ()"


@effect(f"save_npugraph_tensor(Tensor input, {_SAVING}")
def _save(input: Tensor, *, save_path: str | None = None, overwrite: bool = False) -> None:
    path = _file_for(input.device, save_path, overwrite)
    _with_values([input], lambda values: torch.save(values[0], path))


@effect(f"save_npugraph_tensor.tensor_list(Tensor[] input, {_SAVING}")
def _save_all(
    input: list[Tensor], *, save_path: str | None = None, overwrite: bool = False
) -> None:
    path = _file_for(input[0].device, save_path, overwrite) if input else ""
    _with_values(input, functools.partial(torch.save, f=path))


def save_npugraph_tensor(
    input: Tensor | Sequence[Tensor], *, save_path: str | None = None, overwrite: bool = False
) -> None:
    """`torch.save` the values that `input` has at this point of its stream, or of each replay."""
    # PyTorch would print the tensors while it chose an overload, which a capture refuses.
    overloads = torch.ops.npu.save_npugraph_tensor
    save = overloads.default if isinstance(input, Tensor) else overloads.tensor_list
    save(input, save_path=save_path, overwrite=overwrite)


def _file_for(device: torch.device, wanted: str | None, overwrite: bool) -> str:
    """`x.pt` becomes `x_device_0_3.pt` in the fourth call, or `x_device_0.pt` with `overwrite`."""
    if wanted is None:
        wanted = f"tensor_{datetime.datetime.now():%Y%m%d_%H%M%S_%f}"
    if not os.path.basename(wanted):
        raise ValueError(f"save_path must include a file name, but is {wanted!r}.")
    stem, suffix = os.path.splitext(wanted)
    stem += "" if device.type == "cpu" else f"_device_{device.index}"
    suffix = suffix or ".pt"
    return stem + ("" if overwrite else f"_{next(_file_numbers[stem + suffix])}") + suffix
