"""Finding faults: synchronisations that a program did not mean, and what only a card can tell."""

from torch_npu._chips.hardware_only import hardware_only
from torch_npu._core import native

_SYNC_MODES = ("default", "warn", "error")
_DUMPS = "CANN dumps the data of the chip's own kernels, in formats of its own."


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Choose what happens when the host waits for a stream: "default" (0), "warn" or "error".

    That is a blocking copy to or from the host, `Stream.synchronize`, or an operator whose result
    the host needs, such as `item` or `nonzero`. A wait for an event or a whole device is exempt.
    """
    if debug_mode in _SYNC_MODES:
        debug_mode = _SYNC_MODES.index(debug_mode)
    if not isinstance(debug_mode, int) or not 0 <= debug_mode < len(_SYNC_MODES):
        choices = "`default`, `warn`, `error`" if isinstance(debug_mode, str) else "0,1,2"
        raise RuntimeError(
            f"invalid value of debug_mode, expected one of {choices}, but got {debug_mode!r}."
        )
    native.set_sync_debug_mode(debug_mode)


def get_sync_debug_mode() -> int:
    return native.sync_debug_mode()


init_dump = hardware_only("torch_npu.npu.init_dump", _DUMPS)
set_dump = hardware_only("torch_npu.npu.set_dump", _DUMPS)
finalize_dump = hardware_only("torch_npu.npu.finalize_dump", _DUMPS)
stress_detect = hardware_only(
    "torch_npu.npu.stress_detect", "It loads the chip's cores or links, to find faulty ones."
)
