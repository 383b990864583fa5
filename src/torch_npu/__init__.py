"""An emulated Ascend NPU for PyTorch."""
