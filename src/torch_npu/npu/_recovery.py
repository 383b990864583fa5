"""The steps by which a job recovers from a fault: stop the device, restart it, reload its data."""

import torch

from torch_npu._core import native
from torch_npu._formats import storage
from torch_npu.npu._devices import existing_index
from torch_npu.npu._state import _lazy_init

Storage = torch.UntypedStorage | torch.TypedStorage


def stop_device(device_id: int) -> int:
    """Drop the work that waits. Until `restart_device`, using the device raises "FORCE STOP".

    Returns 0, the driver's code for success.
    """
    _lazy_init()
    native.set_stopped(existing_index(device_id), True)
    native.drop_backlogs()
    return 0


def check_uce_in_memory(device_id: int) -> int:
    """0, the code for no uncorrectable error: one in the host's memory would end the process."""
    _lazy_init()
    existing_index(device_id)
    return 0


def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> None:
    """With `rebuild_all_resources`, each tensor on it is refused until `copy_` has filled it."""
    _lazy_init()
    index = existing_index(device_id)
    if rebuild_all_resources and not disable_tensor_unsafe_check:
        mark_all_npu_tensor_unsafe(index)
        set_npu_tensor_unsafe_check_flag(True)
    native.set_stopped(index, False)


def mark_all_npu_tensor_unsafe(device: int) -> None:
    native.mark_all_unsafe(existing_index(device))


def set_npu_tensor_unsafe_check_flag(flag: bool) -> None:
    """Whether operators refuse unsafe tensors."""
    native.refuse_unsafe(flag)


def get_npu_tensor_unsafe_check_flag() -> bool:
    return native.refuses_unsafe()


def check_npu_tensor_is_safe(tensor_obj: torch.Tensor) -> bool:
    return not native.is_unsafe(_tensor(tensor_obj))


def update_npu_tensor_to_safe(tensor_obj: torch.Tensor) -> None:
    native.mark_safe(_tensor(tensor_obj))


def check_npu_storage_is_safe(storage_obj: Storage) -> bool:
    return check_npu_tensor_is_safe(_tensor_on(storage_obj))


def update_npu_storage_to_safe(storage_obj: Storage) -> None:
    update_npu_tensor_to_safe(_tensor_on(storage_obj))


def _tensor(given: object) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise RuntimeError(f"Expected a tensor, but got {type(given).__name__}.")
    return given


def _tensor_on(given: object) -> torch.Tensor:
    if not isinstance(given, Storage):
        raise RuntimeError(f"Expected a storage, but got {type(given).__name__}.")
    untyped = given if isinstance(given, torch.UntypedStorage) else given._untyped_storage
    return storage.whole(untyped, (0,), 1)
