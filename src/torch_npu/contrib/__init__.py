"""Modules and functions that the vendor offers on top of its operators."""
