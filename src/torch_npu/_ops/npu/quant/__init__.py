"""Quantisation, and the products and layers that work on integers."""
