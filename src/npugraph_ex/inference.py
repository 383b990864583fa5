"""Compiling for inference."""

from torchair.inference import cache_compile, readable_cache

__all__ = ["cache_compile", "readable_cache"]
