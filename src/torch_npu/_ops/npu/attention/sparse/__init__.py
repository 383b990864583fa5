"""Attention to chosen keys, and the operators that choose them."""
