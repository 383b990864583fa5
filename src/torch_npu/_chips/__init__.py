"""Chips, their limits and the user's settings, as data."""
