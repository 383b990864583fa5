"""Compiles a CPU kernel: `void kernel(int64 *words, int64 first_task, int64 end_task)`."""

import importlib

from llvmlite import binding, ir

from torch_npu._kernels import routines
from torch_npu._kernels.cpu_loops import CpuLowering
from torch_npu._kernels.cpu_rows import RowLowering
from torch_npu._kernels.cpu_transposes import TransposeLowering
from torch_npu._kernels.emitter import I64, optimised
from torch_npu._kernels.routines.code import Code
from torch_npu._kernels.spec import Kind, Routine, Spec

_LOWERINGS = {
    Kind.MAP: CpuLowering,
    Kind.SHORT: CpuLowering,
    Kind.TRANSPOSE: TransposeLowering,
    Kind.ROWS: RowLowering,
}
_engines: list[binding.ExecutionEngine] = []  # each owns a kernel's code

binding.initialize_native_target()
binding.initialize_native_asmprinter()


def link_in_memory(code: bytes) -> int:
    """The kernel's address, for a machine with no linker. It lasts as long as the process."""
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("kernel")


def target_machine(processor: str | None, effort: int = 3) -> tuple[binding.TargetMachine, bool]:
    """This machine, or the processor with that LLVM name, and whether it converts float16."""
    features = binding.get_host_cpu_features().flatten()
    if processor:
        features = "" if processor == "x86-64" else "+f16c"
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        processor or binding.get_host_cpu_name(), features, effort, reloc="pic", codemodel="small"
    )
    return machine, not machine.triple.startswith("x86") or "+f16c" in features


def object_code(spec: Spec | Routine, processor: str | None = None) -> bytes:
    machine, converts_float16 = target_machine(processor)
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64])
    function = ir.Function(ir.Module(), signature, "kernel")
    if isinstance(spec, Spec):
        _LOWERINGS[spec.kind](spec, function, converts_float16).build()
    else:
        code = Code(function, converts_float16)
        importlib.import_module(f"{routines.__name__}.{spec.name}").build(code, *spec.options)
        code.b.ret_void()
    return machine.emit_object(optimised(function.module, machine))
