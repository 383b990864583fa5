"""What the rest of the package shares."""
