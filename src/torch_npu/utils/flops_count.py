"""Counts the floating-point operations of matrix products, convolutions and attention on an npu."""

import math
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_AS_PYTORCH = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_GATHERING = "npu_all_gather_base_mm"
_REDUCING = ("npu_mm_all_reduce_base", "npu_mm_reduce_scatter_base")


class _Tally(TorchDispatchMode):
    running = paused = False
    recorded = traversed = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0].device.type == "npu":
            flops = _flops(func, args, kwargs, result)
            self.traversed += flops
            self.recorded += 0 if self.paused else flops
        return result


_tally = _Tally()


class FlopsCounter:
    """All instances share one count, of the thread that called `start` and its backward passes."""

    def start(self) -> None:
        if not _tally.running:
            _tally.__enter__()
            _tally.running = True

    def stop(self) -> None:
        """Stop counting, and go back to zero."""
        if _tally.running:
            _tally.__exit__(None, None, None)
        _tally.running = _tally.paused = False
        _tally.recorded = _tally.traversed = 0

    def pause(self) -> None:
        """What follows is recomputation."""
        _tally.paused = True

    def resume(self) -> None:
        _tally.paused = False

    def get_flops(self) -> list[int]:
        """The count without recomputation, and with it."""
        return [_tally.recorded, _tally.traversed]


def _flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name = func.overloadpacket.__name__
    call = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    call |= kwargs
    if name in _AS_PYTORCH:
        return flop_registry[func.overloadpacket](*args, out_val=result)
    if name in ("mv", "dot"):
        return 2 * args[0].numel()
    if name == _GATHERING:
        return 2 * result[0].numel() * args[0].shape[-1]
    if name in _REDUCING:
        return 2 * args[0].numel() * result.shape[-1]
    if name.startswith((_FLASH, "npu_fusion_attention")):
        return _attention(call) * (2 if "_grad" in name or "_backward" in name else 1)
    return 0


def _attention(call: dict[str, Any]) -> int:
    """As the vendor counts it: half of the two full products, whatever the mask.

    It takes packed sequences to have their mean length.
    """
    query, key, value = (call[name] for name in ("query", "key", "value"))
    layout = call.get("input_layout", "BNSD").upper()
    if layout == "TND":
        batch = len(call["actual_seq_qlen"])
        rows, keys = batch * (len(query) // batch) * math.prod(query.shape[1:]), len(key) // batch
    else:
        rows, keys = query.numel(), key.shape[layout.index("S")]
    return keys * (rows + rows * value.shape[-1] // max(key.shape[-1], 1))
