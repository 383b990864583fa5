"""Adds the cores in the folder NPU_EMULATOR_PREBUILT to a wheel. `make wheel` sets that."""

import os
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrebuiltCores(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if folder := os.environ.get("NPU_EMULATOR_PREBUILT"):
            cores = {
                str(c): f"torch_npu/_core/prebuilt/{c.name}" for c in Path(folder).glob("*.so")
            }
            if not cores:
                raise FileNotFoundError(f"NPU_EMULATOR_PREBUILT is {folder!r}, which has no core.")
            build_data["force_include"] |= cores
            build_data.update(pure_python=False, infer_tag=True)
