"""Rewrites of a graph by the program's own patterns."""

from torchair.patterns import pattern_pass_manager

__all__ = ["pattern_pass_manager"]
