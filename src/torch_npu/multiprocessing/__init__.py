"""Sending npu tensors and events to other processes."""
