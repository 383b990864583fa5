"""Checkpoints."""

import io
import os
import pickle
import threading
from pathlib import Path
from typing import Any

import torch
from torch.serialization import DEFAULT_PROTOCOL, load

__all__ = ["load", "save_async"]


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """`torch.save`, with a thread that writes the file and that the process waits for at exit.

    The values are copied before this returns, so there is no backward of `model` to hold back.
    """
    if not _use_new_zipfile_serialization:
        raise RuntimeError("save_async needs _use_new_zipfile_serialization=True.")
    write = Path(f).write_bytes if isinstance(f, str | os.PathLike) else f.write
    copy = io.BytesIO()
    torch.save(obj, copy, pickle_module, pickle_protocol, True, _disable_byteorder_record)
    threading.Thread(target=write, args=[copy.getbuffer()], name="save_async", daemon=False).start()
