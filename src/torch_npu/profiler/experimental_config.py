"""The profiler's options. Those that choose hardware counters are checked, and collect nothing."""

import warnings
from dataclasses import dataclass

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "supported_ai_core_metrics",
    "supported_export_type",
    "supported_profiler_level",
]


class ProfilerLevel:
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics:
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType:
    Db = "db"
    Text = "text"


class HostSystem:
    CPU = "cpu"
    DISK = "disk"
    MEM = "mem"
    NETWORK = "network"
    NUMA = "numa"
    OSRT = "osrt"


def _choices(kind: type) -> set[str]:
    return {value for name, value in vars(kind).items() if not name.startswith("_")}


def supported_profiler_level() -> set[str]:
    return _choices(ProfilerLevel)


def supported_ai_core_metrics() -> set[str]:
    return _choices(AiCMetrics)


def supported_export_type() -> set[str]:
    return _choices(ExportType)


@dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] = ExportType.Text
    host_sys: list[str] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def __post_init__(self) -> None:
        """As with the vendor, a bad choice gives a warning and the profile still runs."""
        for name, kind in (
            ("profiler_level", ProfilerLevel),
            ("aic_metrics", AiCMetrics),
            ("export_type", ExportType),
            ("host_sys", HostSystem),
        ):
            given = getattr(self, name)
            for value in given if isinstance(given, list) else [given]:
                if value is not None and value not in _choices(kind):
                    message = f"Invalid {name} {value!r}: choose from {kind.__name__}."
                    warnings.warn(message, stacklevel=3)
                elif value == ExportType.Db:
                    warnings.warn("The emulator writes text files, and no database.", stacklevel=3)

    def _records_domain(self, domain: str) -> bool:
        if not (self.mstx or self.msprof_tx):
            return False
        if self.mstx_domain_include:
            return domain in self.mstx_domain_include
        return domain not in (self.mstx_domain_exclude or ())
