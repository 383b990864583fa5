"""Releases of CANN, the vendor's toolkit."""

import re

CANN_VERSION = "9.1.0"  # the one whose behaviour is emulated

_VERSION = re.compile(r"(\d+)\.(\d+)\.(T|RC|)(\d+)(?:[.-](alpha|beta)\.?(\d+))?", re.IGNORECASE)
_STAGES = ("t", "rc", "")
_PREVIEWS = ("alpha", "beta", "")


def version_key(version: str) -> tuple[int, ...]:
    """Order CANN versions: 8.3.T9 < 8.3.RC1.alpha002 < 8.3.RC1 < 8.3.0."""
    match = _VERSION.match(version)
    if match is None:
        raise ValueError(f"{version!r} is not a CANN version such as 9.0.0 or 8.3.RC1")
    major, minor, stage, number, preview, build = (part.lower() for part in match.groups(""))
    release = (int(major), int(minor), _STAGES.index(stage), int(number))
    return (*release, _PREVIEWS.index(preview), int(build or 0))
