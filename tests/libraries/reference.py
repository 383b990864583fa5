"""Runs a scenario on the CPU, in a process that has no emulator.

Libraries take their npu branches whenever torch_npu is importable, even for CPU tensors, so a
reference from the test's own process would share their bugs. A scenario is a function of a device
name, at the top level of a file in this folder. The other process imports that file, so none of
them may import torch_npu at the top, and this one may not import torch there either.
"""

import importlib
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor


def _hide_the_emulator():
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    sys.modules["torch_npu"] = None


def _run(file, name, arguments):
    import torch

    assert not hasattr(torch, "npu")
    torch.manual_seed(0)
    scenario = getattr(importlib.import_module(f"libraries.{file}"), name)
    return pickle.dumps(scenario("cpu", *arguments))  # by value, not through shared memory


class Reference(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _hide_the_emulator)

    def cpu(self, scenario, *arguments):
        file = scenario.__module__.rpartition(".")[2]
        return pickle.loads(self.submit(_run, file, scenario.__name__, arguments).result())

    def both(self, scenario, *arguments):
        """Return the results on npu and on the CPU, from the same seed."""
        import torch

        torch.manual_seed(0)
        return scenario("npu", *arguments), self.cpu(scenario, *arguments)
