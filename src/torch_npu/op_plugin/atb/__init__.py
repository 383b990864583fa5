"""The loader of the transformer library. Its operators are in `torch_npu.atb`."""
