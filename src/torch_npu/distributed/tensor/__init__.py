"""Additions to `torch.distributed.tensor`."""
