"""TensorPipe's options, for npu devices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.rpc import TensorPipeRpcBackendOptions, constants

__all__ = ["NPUTensorPipeRpcBackendOptions"]


class NPUTensorPipeRpcBackendOptions(TensorPipeRpcBackendOptions):
    def __init__(
        self, *, num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        device_maps: dict[str, dict[Any, Any]] | None = None, devices: list[Any] | None = None,
        _transports: list[Any] | None = None, _channels: list[Any] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            num_worker_threads=num_worker_threads, rpc_timeout=rpc_timeout, init_method=init_method,
            device_maps=device_maps, _transports=_transports, _channels=_channels,
        )  # fmt: skip
        self.set_devices(devices or [])

    def set_devices(self, devices: Sequence[Any]) -> None:
        parsed = [
            torch.device("npu", d) if isinstance(d, int) else torch.device(d) for d in devices
        ]
        if any(device.type != "npu" for device in parsed):
            raise ValueError(f"set_devices takes npu devices, but got {parsed}.")
        self.devices = parsed
