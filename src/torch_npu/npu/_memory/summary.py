"""The table that `memory_summary` returns, in the vendor's layout, and nested statistics."""

from collections.abc import Mapping
from typing import Any

_WIDTH = 75
_COLUMNS = ("current", "peak", "allocated", "freed")
_POOLED = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
}
_UNPOOLED = {
    "oversize_allocations": "Oversize allocations",
    "oversize_segments": "Oversize NPU segments",
}


def format_summary(device: int, stats: Mapping[str, int], abbreviated: bool) -> str:
    ooms, retries = stats["num_ooms"], stats["num_alloc_retries"]
    lines = [
        "=" * _WIDTH,
        f"{'':18}PyTorch NPU memory summary, device ID {device}",
        "-" * _WIDTH,
        f"{'':12}NPU OOMs: {ooms:<13} |{'':8}npuMalloc retries: {retries}",
        "=" * _WIDTH,
        f"{'':8}{'Metric':15}| Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed",
    ]
    for key, title in _POOLED.items():
        lines += ["-" * _WIDTH, _row(stats, title, f"{key}.all", f"{key}.all")]
        for pool in () if abbreviated else ("large", "small"):
            lines.append(_row(stats, f"      from {pool} pool", f"{key}.{pool}_pool", f"{key}.all"))
    for key, title in _UNPOOLED.items():
        lines += ["-" * _WIDTH, _row(stats, title, key, key)]
    return "".join(f"|{line:{_WIDTH}}|\n" for line in [*lines, "=" * _WIDTH])


def _row(stats: Mapping[str, int], title: str, key: str, total_key: str) -> str:
    cells = (
        _cell(stats[f"{key}.{column}"], stats[f"{total_key}.{column}"], "_bytes" in key)
        for column in _COLUMNS
    )
    return f" {title:21} | {' | '.join(cells)}"


def _cell(value: int, total: int, in_bytes: bool) -> str:
    """A pool's figure is shown in the unit that suits the total above it."""
    units, step, limit = (
        (("B", "KB", "MB", "GB", "TB"), 1024, 768 << 10)
        if in_bytes
        else (("", "K", "M"), 1000, 750_000)
    )
    power = sum(total >= limit * step**smaller for smaller in range(len(units) - 1))
    return f"{value // step**power:7} {units[power]:2}"


def nested(stats: Mapping[str, int]) -> dict[str, Any]:
    """With a level for each part of the dotted keys."""
    tree: dict[str, Any] = {}
    for key, value in stats.items():
        *path, leaf = key.split(".")
        level = tree
        for part in path:
            level = level.setdefault(part, {})
        level[leaf] = value
    return tree
