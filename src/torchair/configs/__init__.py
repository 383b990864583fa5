"""The options of the backends."""
