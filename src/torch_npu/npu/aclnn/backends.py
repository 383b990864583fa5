"""The library's version."""


def version() -> None:
    """The vendor reports no version for this library."""
