"""Operators: which ones cross the bridge and how, and those that we implement."""
