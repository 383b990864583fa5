"""The parts of `torch.npu.memory`."""
