"""Importing this makes a CUDA script run on the npu, for the rest of the process.

Only the functions that the vendor's module covers are covered, so a script that would still reach
CUDA on the chip does so here too.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from torch_npu import npu, profiler
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._chips.settings import settings
from torch_npu._import_hooks import when_imported
from torch_npu.contrib import _translation as translation

__all__: list[str] = []

_FACTORIES = """
    arange as_tensor bartlett_window blackman_window empty empty_like empty_quantized empty_strided
    eye from_file frombuffer full full_like get_device_module hamming_window hann_window
    kaiser_window linspace load logspace normal ones ones_like rand rand_like randint randint_like
    randn randn_like randperm range scalar_tensor set_default_device sparse_compressed_tensor
    sparse_coo_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
"""
# For each module, the functions and methods that take a device.
_TAKING_DEVICES = {
    "torch": _FACTORIES
    + """
        Tensor.new_empty Tensor.new_empty_strided Tensor.new_full Tensor.new_ones Tensor.new_tensor
        Tensor.new_zeros Tensor.pin_memory Tensor.to UntypedStorage.__new__ autocast.__init__
        fft.fftfreq fft.rfftfreq nn.Module.to nn.Module.to_empty
        nn.parallel.DistributedDataParallel.__init__ utils._device.DeviceContext.__init__
        distributed.ProcessGroup._get_backend npu.device.__init__ npu.Stream.__new__
    """,
    "torch.distributed.device_mesh": "DeviceMesh.__init__ init_device_mesh",
    "torch.distributed.fsdp": "FullyShardedDataParallel.__init__",
    "torch.distributed.pipelining.stage": "PipelineStage.__init__ build_stage",
}
# These have an npu branch of their own, which they take only if CUDA is absent.
_SEEING_NO_CUDA = (
    "accelerate.",
    "peft.",
    "torch._inductor.",
    "torch._utils.",
    "transformers.",
    "trl.",
)


def _translate_devices(module: str, paths: str) -> None:
    for path in paths.split():
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, sys.modules[module])
        setattr(owner, name, translation.taking_devices(getattr(owner, name)))


def _replace_runtime() -> None:
    if settings().engine == "cuda":
        torch.cuda.init()  # its start-up calls the functions that are about to go
    for ours, theirs in (
        (npu, torch.cuda),
        (npu.amp, torch.cuda.amp),
        (npu.amp.autocast_mode, torch.cuda.amp.autocast_mode),
        (npu.amp.grad_scaler, torch.cuda.amp.grad_scaler),
        (npu.memory, torch.cuda.memory),
        (npu.random, torch.cuda.random),
    ):
        for name in ours.__all__:
            if not isinstance(member := getattr(ours, name), type(torch)):
                setattr(theirs, name, _replacement(member, getattr(theirs, name, None)))
    cuda: Any = torch.cuda
    cuda.CUDAGraph, cuda.DoubleTensor = npu.NPUGraph, npu.FloatTensor
    for name in "_record_memory_history", "_snapshot", "_dump_snapshot":
        setattr(cuda.memory, name, getattr(npu.memory, name))
    cuda.is_available = _is_available
    npu._lazy_call(lambda: setattr(cuda, "default_generators", npu.default_generators))


def _replacement(member: Any, original: Any) -> Any:
    if isinstance(member, type) or not callable(member):
        return member
    translated = translation.taking_devices(member)

    @functools.wraps(member)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (original if translation.is_engine_code() else translated)(*args, **kwargs)

    return call if original and settings().engine == "cuda" else translated


def _is_available() -> bool:
    return npu.is_available() and not f"{translation.caller()}.".startswith(_SEEING_NO_CUDA)


_is_available._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _replace_tensor_methods() -> None:
    tensor: Any = torch.Tensor
    module: Any = torch.nn.Module

    def is_cuda(self: Any) -> bool:
        return self.device.type in ("npu", "cuda")

    def cuda(self: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        return self.npu(translation.device(device), non_blocking, **options)

    tensor.cuda, module.cuda = cuda, translation.taking_devices(module.npu)
    tensor.is_cuda = torch.storage.TypedStorage.is_cuda = property(is_cuda)  # type: ignore[method-assign, assignment]
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods += [tensor.to, cuda]  # type: ignore[attr-defined]


def _replace_grad_scaler() -> None:
    """Its device is "cuda" by default."""
    initialise = torch.amp.GradScaler.__init__

    @functools.wraps(initialise)
    def on_npu(self: Any, device: str = "npu", *args: Any, **kwargs: Any) -> None:
        initialise(self, translation.device(device), *args, **kwargs)

    torch.amp.GradScaler.__init__ = on_npu  # type: ignore[method-assign]


def _replace_collectives() -> None:
    dist: Any = torch.distributed
    for name, position in ("init_process_group", 0), ("new_group", 2):
        translated = translation.taking_backend(getattr(dist, name), position)
        for module in dist, dist.distributed_c10d:
            setattr(module, name, translated)
    dist.is_nccl_available = dist.is_hccl_available
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupHCCL
    dist.Backend.default_device_backend_map.pop("cuda", None)


def _replace_profiler() -> None:
    def profile(*, experimental_config: Any = None, **options: Any) -> profiler.profile:
        if not isinstance(experimental_config, profiler._ExperimentalConfig | None):
            warnings.warn("transfer_to_npu dropped CUDA's experimental_config.", stacklevel=2)
            experimental_config = None
        return profiler.profile(experimental_config=experimental_config, **options)

    theirs: Any = torch.profiler
    theirs.profile, theirs.schedule = profile, profiler.schedule
    theirs.tensorboard_trace_handler = profiler.tensorboard_trace_handler


def _disable_scripting() -> None:
    """TorchScript cannot compile a call to a wrapped function."""

    def unchanged(obj: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
        return obj

    torch.jit.script = torch.jit.script_method = unchanged  # type: ignore[assignment]


def _disable_triton() -> None:
    """The compiler would ask the npu, which now answers for CUDA, for a compute capability."""
    probes: Any = sys.modules["torch.utils._triton"]
    probes.has_triton_package = functools.cache(lambda: False)


def _transfer() -> None:
    warnings.warn(
        "transfer_to_npu: torch.cuda, Tensor.cuda, 'cuda' devices and nccl now mean the npu's. "
        "torch.cuda.DoubleTensor is float32, and torch.jit.script returns its argument.",
        ImportWarning,
        stacklevel=2,
    )
    torch.utils._device._device_constructors()  # caches the real factories, which modes see
    _replace_runtime()
    for module, paths in _TAKING_DEVICES.items():
        when_imported(module, functools.partial(_translate_devices, module, paths))
    for name in "Generator", "Event":
        setattr(torch, name, translation.constructor_taking_devices(getattr(torch, name)))
    _replace_tensor_methods()
    _replace_grad_scaler()
    _replace_collectives()
    _replace_profiler()
    _disable_scripting()
    when_imported("torch.utils._triton", _disable_triton)


_transfer()
