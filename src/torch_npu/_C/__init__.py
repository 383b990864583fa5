"""What programs use directly of the vendor's extension module: options, graphs and hccl."""

from torch_npu._C import _distributed_c10d as _distributed_c10d
from torch_npu._core import native
from torch_npu.npu import npu_config
from torch_npu.npu._task_groups import _NPUTaskGroupHandle as _NPUTaskGroupHandle

# A tensor at the same address, which a graph's pool may hand out again. Other memory stays alive.
_weak_ref_tensor = native.pinned


def _npu_getOption(name: str) -> bytes | None:
    """None for an option that has not been set."""
    if name == "ALLOW_INTERNAL_FORMAT":
        return b"enable" if native.chip.allow_internal_format else b"disable"
    value = npu_config._options.get(name)
    return None if value is None else value.encode()


def _npu_setOption(options: dict[str, object]) -> None:
    npu_config.set_option(options)
