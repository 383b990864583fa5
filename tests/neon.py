"""A pytest plugin that compiles our kernels for a Kunpeng 920, and runs them in Unicorn.

    _NPU_EMULATOR_PROCESSOR=neon pytest -p neon ...

The emulated processor shares this process's memory, so everything else runs as usual.
"""

import ctypes
import functools
import os
import threading
import traceback

import unicorn
from llvmlite import binding
from unicorn import arm64_const as arm

from torch_npu._kernels import cpu, cpu_compiler
from torch_npu._kernels.processor import processor

WORD = ctypes.c_uint64
KERNEL = ctypes.CFUNCTYPE(None, WORD, WORD, WORD)
ARGUMENTS = arm.UC_ARM64_REG_X0, arm.UC_ARM64_REG_X1, arm.UC_ARM64_REG_X2
LIBRARY = "aligned_alloc", "malloc", "free", "memcpy", "memmove", "memset"
REGION = 1 << 30

binding.initialize_all_targets()
binding.initialize_all_asmprinters()


def arm_machine(name=None, effort=3):
    target = binding.Target.from_triple("aarch64-unknown-linux-gnu")
    return target.create_target_machine(name or "", "", effort, reloc="pic", codemodel="small")


class Arm:
    def __init__(self):
        self.core = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        self.core.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
        self.core.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        self.core.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self.share_memory)
        self.stack, self.lock, self.kept = (WORD * (1 << 17))(), threading.Lock(), []
        self.launches = 0
        for name in LIBRARY:
            function = getattr(ctypes.CDLL(None), name)
            function.argtypes, function.restype = [WORD] * 3, WORD
            address = ctypes.cast(function, ctypes.c_void_p).value
            self.core.hook_add(unicorn.UC_HOOK_CODE, self.call_host, function, address, address)

    def share_memory(self, core, access, address, size, value, data):
        start = address - address % REGION
        core.mem_map_ptr(start, REGION, unicorn.UC_PROT_ALL, start)
        return True

    def call_host(self, core, address, size, function):
        core.reg_write(ARGUMENTS[0], function(*map(core.reg_read, ARGUMENTS)))
        core.reg_write(arm.UC_ARM64_REG_PC, core.reg_read(arm.UC_ARM64_REG_LR))

    def run(self, entry, *arguments):
        end = ctypes.addressof(self.stack) + 16 & -16
        with self.lock:
            for register, value in zip(ARGUMENTS, arguments, strict=True):
                self.core.reg_write(register, value)
            self.core.reg_write(arm.UC_ARM64_REG_SP, end + ctypes.sizeof(self.stack) - 32)
            self.core.reg_write(arm.UC_ARM64_REG_LR, end)
            try:
                self.core.emu_start(entry, end)
            except unicorn.UcError:  # ctypes would swallow it
                traceback.print_exc()
                os.abort()
            self.launches += 1

    def load(self, spec, device, target=None):
        code = cpu_compiler.object_code(spec, processor().target)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), arm_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        kernel = KERNEL(functools.partial(self.run, engine.get_function_address("kernel")))
        self.kept += engine, kernel
        return ctypes.cast(kernel, ctypes.c_void_p).value


ARM = Arm()
cpu.load = functools.cache(ARM.load)
cpu_compiler.target_machine = lambda name, effort=3: (arm_machine(name, effort), True)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(ARM.kept) // 2} NEON kernels ran {ARM.launches} times")
