"""`torch.compile` on the npu. Each part is installed when PyTorch imports what it extends."""

import importlib

from torch_npu._import_hooks import when_imported


def install() -> None:
    when_imported("torch._dynamo", lambda: _install("dynamo"))
    when_imported("torch._inductor.compile_fx", lambda: _install("inductor"))


def _install(part: str) -> None:
    importlib.import_module(f"{__name__}.{part}").install()
