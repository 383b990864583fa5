"""Older operators, most of which PyTorch's own have replaced."""
