"""One module for each rewrite."""
