"""Operators that span several cards."""
