"""The harness that test suites written for Ascend import.

Importing it points PyTorch's ``instantiate_device_type_tests`` at the npu alone, unless the
environment already makes a choice.
"""

import os

__all__: list[str] = []

os.environ.setdefault("PYTORCH_TESTING_DEVICE_FOR_CUSTOM", "privateuse1")
os.environ.setdefault("PYTORCH_TESTING_DEVICE_EXCEPT_FOR", "cuda,cpu")
