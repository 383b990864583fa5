"""Attention: one core, and a thin front end for each of the vendor's families."""
