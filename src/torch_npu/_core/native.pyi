import enum
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import CodeType
from typing import Any

import torch

# The runtime.
def install(cuda_engine: bool, memory: int, /) -> None: ...
def set_device_count(count: int, /) -> None: ...
def start_autograd_without_devices() -> None: ...
def require_lazy_init() -> None:
    """Make PyTorch call `torch.npu._lazy_init` before its next use of the device."""

def memory_stats(device: int, /) -> dict[str, int]: ...
def reset_peak_memory_stats(device: int, /) -> None: ...
def reset_accumulated_memory_stats(device: int, /) -> None: ...
def empty_cache() -> None: ...

class HeapOptions:
    expandable: bool
    max_split: int
    max_rounding: int
    large_segment: int
    large_page: int
    alignment: int
    huge_pages: bool
    collection_threshold: float
    divisions: list[int]

def set_heap_options(options: HeapOptions, /) -> None: ...
def set_memory_fraction(device: int, fraction: float, /) -> None: ...
def default_generator(device: int, /) -> torch.Generator: ...
def derive_generator(device: int, /) -> torch.Generator:
    """An engine generator for one operator. It moves the device's default generator on."""

# Storage.
class Layout:
    sizes: Sequence[int]
    strides: Sequence[int]
    blocked_dim: int
    block: int
    itemsize: int
    def __init__(
        self,
        format: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        blocked_dim: int,
        block: int,
        physical_numel: int,
        itemsize: int,
        survives_clone: bool,
        padded_rows: tuple[int, int, int, int] | None,
        last_blocks: tuple[int, int, int, int] | None,
        /,
    ) -> None: ...

def empty_with_layout(layout: Layout, dtype: torch.dtype, device: int, /) -> torch.Tensor: ...
def describe_storage(tensor: torch.Tensor, /) -> tuple[int, Sequence[int], int, Layout | None]: ...
def label_storage(tensor: torch.Tensor, format: int, shape: Sequence[int], /) -> None: ...
def swap_memory(a: torch.Tensor, b: torch.Tensor, /) -> None: ...
def physical_bytes(tensor: torch.Tensor, /) -> torch.Tensor:
    """The whole storage as it lies in memory, padding included, as a uint8 engine tensor."""

def make_dense(tensor: torch.Tensor, /) -> None:
    """Rewrite the tensor's storage in logical order, so that all of its tensors follow."""

def impose_layout(tensor: torch.Tensor, layout: Layout, /) -> None:
    """Declare that the physical bytes in a new storage have this layout."""

def anchor(tensor: torch.Tensor, *, booked: bool) -> torch.Tensor:
    """A twin that keeps the tensor's present memory and shape, whatever becomes of the tensor.

    Unless `booked`, it does not keep that memory counted on the device.
    """

def set_serializers(
    save: Callable[[torch.Tensor], dict[str, bool]],
    load: Callable[[torch.Tensor, dict[str, bool]], None],
    /,
) -> None: ...

# The CPU engine's memory. `runtime/pool.h` explains these, which take engine tensors.
def can_share(memory: torch.Tensor, /) -> bool: ...
def share_memory(memory: torch.Tensor, /) -> tuple[int, int, int] | None: ...
def receive_memory(ticket: tuple[int, int, int], nbytes: int, /) -> torch.Tensor: ...
def collect_shared_memory() -> None: ...
def expose_to_system(memory: torch.Tensor, /) -> bool: ...
def end_exposure(memory: torch.Tensor, /) -> None: ...
def survey_host(root: str, /) -> None: ...

# Sources of memory, and snapshots. `runtime/sources.h` and `runtime/census.h` explain them.
class UserAllocator:
    def __init__(self, take: int, give_back: int, /) -> None: ...

def replace_allocator(allocator: UserAllocator, /) -> None: ...
def use_pool(device: int, pool: GraphPool | None, /) -> GraphPool | None: ...
def borrow_memory(address: int, nbytes: int, device: int, /) -> torch.Tensor:
    """An npu tensor of bytes that something else keeps alive and booked."""

def storage_dtype(tensor: torch.Tensor, /) -> torch.dtype | None:
    """Of the tensor that the storage was made for, if that is known."""

def live_blocks() -> list[tuple[int, int, int, int, int, int]]:
    """Device, address, size, requested size, stream, stack."""

def heap_segments(device: int, /) -> list[tuple[int, int, bool, int, bool]]:
    """Address, size, whether it is for small blocks, stream, whether it is expandable."""

def trace_blocks_from(nbytes: int, /) -> None: ...
def stack_count() -> int: ...
def pool_segments() -> list[tuple[int, int, int, bool, tuple[int, int]]]: ...
def record_memory_history(length: int, stacks: int, /) -> None: ...
def memory_history() -> list[tuple[int, int, int, int, int, int, int]]: ...
def stack_frames(stack: int, /) -> list[tuple[CodeType, int]]: ...
def set_out_of_memory_observer(observe: Callable[[int, int, int], None], /) -> None: ...
def pinned_statistics() -> dict[str, int]: ...
def reset_pinned_statistics(peaks: bool) -> None: ...
def take_pages(nbytes: int, device: int, /) -> tuple[int, object]:
    """Their address, and what keeps them. They are booked on no device."""

def note_unmapped(device: int, change: int, /) -> None: ...
def free_memory(device: int, /) -> int: ...
def register_pinned(address: int, nbytes: int, /) -> bool: ...
def unregister_pinned(address: int, /) -> bool: ...

# Checks at each launch. `runtime/watch.h` explains them.
def sync_debug_mode() -> int: ...
def set_sync_debug_mode(mode: int, /) -> None: ...
def set_stopped(device: int, stopped: bool, /) -> None: ...
def refuses_unsafe() -> bool: ...
def refuse_unsafe(refuses: bool, /) -> None: ...
def mark_all_unsafe(device: int, /) -> None: ...
def is_unsafe(tensor: torch.Tensor, /) -> bool: ...
def mark_safe(tensor: torch.Tensor, /) -> None: ...

# The chip.
class Rule(enum.Enum):
    MIXED_DEVICES = 0
    LACKED_DTYPE = 1
    DOUBLE_CAST = 2
    MEMORY_FORMAT = 3
    COPY_RANK = 4
    NO_SPARSE_KERNEL = 5
    FALLBACK = 6
    OVERDRAWN = 7
    OUT_OF_MEMORY = 8
    WAIT_IN_CAPTURE = 9
    FALLBACK_IN_CAPTURE = 10
    SEED_IN_CAPTURE = 11
    RESEED_IN_CAPTURE = 12

class Chip:
    double_gives_float: bool
    ignores_channels_last: bool
    allow_internal_format: bool
    fragments: bool
    def set_lacked(self, dtype: torch.dtype, lacked: bool, /) -> None: ...
    def set_callbacks(
        self,
        inherit_format: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        judge: Callable[[Rule, str], None],
        /,
    ) -> None: ...

chip: Chip

def set_inspector(inspect: Callable[[str, dict[str, Any]], None], /) -> None: ...
def clear_alerts() -> None: ...
def set_alert(
    overload: str,
    triggers: int,
    dtypes: Sequence[torch.dtype],
    elements: int,
    contiguous_results: bool,
    /,
) -> None: ...
def keep_strides(keeps: bool, /) -> bool:
    """Give this thread PyTorch's strides, or stop doing so. Returns the earlier setting."""

def stand_in_for_kernel(inside: bool, /) -> bool:
    """Likewise: this thread's calls stand for one kernel of the vendor's, and meet no rules."""

# Operators.
class Blocking:
    layout: Layout
    slots: list[int]
    inherited: bool

class Launcher:
    def __init__(
        self,
        planner: Callable[[torch.device, list[Any], Blocking | None, bool], object],
        patience: int,
        /,
    ) -> None: ...
    @property
    def runs(self) -> int: ...

class CastPolicy(enum.Enum):
    LOWER = 0
    FLOAT32 = 1
    FLOAT32_DTYPE = 2
    PROMOTE = 3

def launch_kernel(function: int, words: list[int], tasks: int, threads: int, /) -> None: ...
def blocks_of(view: torch.Tensor, /) -> tuple[int, Layout] | None:
    """For a view of a blocked argument in a private format: the address of its storage."""

def unpack_blocks(view: torch.Tensor, /) -> None: ...
def front_attention(key: str, python_key: str, /) -> None: ...
def repeat_attention(enable_gqa: bool, /) -> None: ...
def suspend_kernels(suspended: bool, /) -> bool: ...
def set_copy_launcher(launcher: Launcher, /) -> None: ...
def set_cast_launcher(launcher: Launcher, /) -> None: ...
def bridge(name: str, key: str, /, **route: Any) -> None:
    """`_ops/bridge.py` explains the keywords."""

def reuse_kernel(name: str, key: str, source: str, /) -> None:
    """Serve `key` with PyTorch's kernel under `source`, free of the rules for users' casts."""

def autocast(name: str, policy: CastPolicy, /) -> None: ...
def engine_alias(tensor: torch.Tensor, /) -> torch.Tensor:
    """A zero-copy engine tensor that keeps the present memory alive. Base formats only."""

def adopt(tensor: torch.Tensor, device: int, /, booked: bool = True) -> torch.Tensor:
    """A zero-copy npu tensor that keeps the engine tensor's storage alive."""

# Graphs, and streams that wait. `bridge/recorder.h` and `runtime/backlog.h` explain them.
class Signal:
    waived: bool
    @property
    def for_update(self) -> bool: ...
    def set(self) -> None: ...
    def record(self, stream: torch.Stream, /) -> None: ...
    def wait(self, stream: torch.Stream, /) -> None: ...

class GraphPool:
    def __init__(
        self,
        id: tuple[int, int],
        allocator: UserAllocator | None = None,
        is_mem_pool: bool = False,
        lends: bool = False,
        splits: bool = True,
    ) -> None: ...

class TaskGroup: ...

class Updatable:
    group: TaskGroup
    signal: Signal
    def change(self, arguments: dict[str, Any], /) -> None: ...

class Graph:
    updatable: list[Updatable]
    def task_names(self) -> list[str]: ...
    def replay(self, stream: torch.Stream, /) -> None: ...

def set_waiter(wait: Callable[[str, Callable[[float], bool]], None], /) -> None: ...
def awaited_signals() -> list[Signal]: ...
def drop_backlogs() -> None: ...
def begin_capture(pool: GraphPool, updatable_operators: Sequence[str], /) -> None: ...
def end_capture() -> Graph: ...
def begin_group() -> None: ...
def end_group() -> TaskGroup: ...
def begin_updatable() -> None: ...
def end_updatable() -> int: ...
def begin_update(stream: torch.Stream, /) -> None: ...
def end_update(group: TaskGroup, /) -> bool: ...
def may_defer() -> bool: ...
def defers(device: int, /) -> bool: ...
def defer(
    name: str,
    kernel: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    tensors: list[torch.Tensor],
    written: list[int],
    device: int,
    has_results: bool,
    is_repeatable: bool,
    /,
) -> list[torch.Tensor] | None:
    """None if the caller is to run the kernel now. `_kernels/tasks.py` explains the rest."""

def call_on_host(stream: torch.Stream, function: Callable[[], object], /) -> None:
    """Call it whenever the stream comes to this point: now, after a wait, or at each replay."""

def launch_directly(direct: bool, /) -> bool:
    """Returns the earlier setting."""

def predates_capture(tensor: torch.Tensor, /) -> bool:
    """Whether this thread is capturing, and the tensor's memory is no graph's."""

def redirect(old: torch.Tensor, new: torch.Tensor, /) -> bool: ...
def pinned(tensor: torch.Tensor, /) -> torch.Tensor: ...

# Triton kernels. `runtime/programs.h` explains them.
class Programs:
    def __init__(
        self, code: int, scratch_bytes: int, windows: int, sites: Sequence[tuple[list[int], int]], /
    ) -> None: ...
    def run(
        self,
        grid: Sequence[int],
        arguments: list[Any],
        threads: int,
        rehearses: bool,
        print: Callable[[int, int, int], None] | None,
        /,
    ) -> tuple[tuple[int, int, int] | None, int | None]:
        """The fault, if there was one, and a rehearsal's fingerprint."""

def program_services() -> dict[str, int]: ...
def reach_of(tensor: torch.Tensor, /) -> tuple[int, int]:
    """The address and the number of bytes that a kernel may touch through this argument."""

# Process groups.
def finishes_within(work: torch._C._distributed_c10d.Work, timeout: timedelta | float, /) -> bool:
    """Raises if the work failed. A thread that wakes while Python exits stays in here."""

def watch_for_interrupts() -> None: ...
def last_interrupt() -> float:
    """The `time.monotonic()` of the last SIGINT that was watched for, or 0."""

def has_pending_futures() -> bool:
    """Whether an unfinished call has handed out its future."""

KNOWS_C10D: bool
"""False if our pybind11 is not PyTorch's. These three classes are then empty."""

class Completion(torch._C._distributed_c10d.Work):
    _source: int
    def __init__(
        self, name: str, results: Sequence[torch.Tensor], devices: Sequence[torch.device], /
    ) -> None:
        """Whoever waits is ordered after the streams of `devices` that were current at the end."""
    def _complete(self, failure: Exception | None, /) -> None: ...

class BackendOptions(torch._C._distributed_c10d.Backend.Options):
    def __init__(self) -> None: ...

class Backend(torch._C._distributed_c10d.Backend):
    """Hands each call to its subclass. `process_group.cpp` names the methods."""
    def __init__(self, rank: int, size: int, /) -> None: ...

# For `npu-emulator check`.
def observe(session: object | None, /) -> None:
    """Show calls on the npu to an `emulator.check._session.Session`. None stops that."""

def observed_call() -> tuple[int, str]:
    """This thread's count of outermost calls, and the operator of the one in progress, if any."""

def observer_is_calling() -> bool:
    """Whether this thread is inside the session, whose own calls are not the program's."""

def next_tick() -> int:
    """A number above that of every kernel so far."""

def follow_streams() -> None:
    """From now on show the session every kernel, instead of noting uses on their storages."""

def noted_uses(tensor: torch.Tensor, /) -> list[tuple[int, bool, str, int, int]]:
    """The last read and write: tick, whether written, operator, first byte, number of bytes."""

def follow_garbage(tensor: torch.Tensor, follow: bool, /) -> None:
    """Choose whether the session sees every call on this storage, and clear its other notes."""

def garbage_notes(tensor: torch.Tensor, /) -> tuple[bool, tuple[int, int] | None] | None:
    """For a storage that may hold garbage, `Notes::bypassed` and `Notes::fresh` of listener.h."""

def note_bypass(tensor: torch.Tensor, /) -> None:
    """Tell a running check that code which is no operator may write to this storage."""

def note_refusal() -> None:
    """Ask the session's `carries_on` at each of this thread's next calls, until it agrees."""

def current_stream_id(device: int, /) -> int: ...
def set_overdraft_limit(nbytes: int, /) -> None: ...
def publish_reserved(address: int, /) -> None: ...
def take_peak_memory(device: int, /) -> int: ...

# Dry runs: python/dry_run.cpp

def begin_dry_run(values: object, choosers: set[str], most_computed: int, /) -> None: ...
def is_dry_run() -> bool: ...
def cover_host(overload: str, /) -> None: ...
def lacks_values(tensor: torch.Tensor, /) -> bool: ...
def is_assumed(tensor: torch.Tensor, /) -> bool: ...
def mark_assumed(tensor: torch.Tensor, /) -> None: ...
def mark_absent(tensor: torch.Tensor, /) -> None: ...
def leave_unwritten(tensor: torch.Tensor, fills: bool) -> None: ...
def computes_on_assumptions() -> bool: ...
def dry_counts() -> tuple[int, float]:
    """Allocations and floating-point operations so far."""

def classify(tensor: torch.Tensor, kind: int, /) -> None: ...
def tally(
    device: int,
    by_stack: list[int],
    short_lived: int,
    long_lived: int,
    kinds: int,
    stretches: int,
    /,
) -> tuple[int, dict[tuple[int, int], tuple[int, int]], list[tuple[int, list[int]]]]:
    """See runtime/lives.h."""

def take_outside(device: int, change: int, /) -> None: ...
def memory_extremes(device: int, /) -> tuple[int, int, int, int, int]:
    """See `Extremes` in runtime/ledger.h."""
