"""What is settled once for a process. Each test costs a fresh interpreter, so it covers a lot."""

from processes import run_python

IN_A_FORKED_CHILD = """
    import os, traceback

    def in_child(work):
        '''The error that `work` raises in a forked child, or "ok".'''
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                work()
                os.write(writing, b"ok")
            except Exception:
                os.write(writing, traceback.format_exc().encode())
            finally:
                os._exit(0)
        os.close(writing)
        os.waitpid(child, 0)
        return os.read(reading, 10000).decode()
"""


def run_with_forks(code, **variables):
    assert run_python(IN_A_FORKED_CHILD + code + "print('done')", **variables) == "done\n"


def test_a_child_may_use_the_device_only_if_its_parent_has_not():
    run_with_forks(
        """
    import torch
    from torch.utils.checkpoint import checkpoint

    # None of this is a use of the device.
    torch.manual_seed(5)
    assert torch.npu.is_available() and torch.npu.get_device_name(0)
    assert torch.npu.memory_allocated() == 0
    torch.npu.empty_cache()
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = False
    model = torch.nn.Linear(2, 2).to("cpu")
    checkpoint(model, torch.ones(2), use_reentrant=False).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    calls = []
    torch.npu._lazy_call(lambda: calls.append(torch.npu.initial_seed()))
    assert not torch.npu.is_initialized() and not calls
    assert in_child(lambda: model.npu()(torch.ones(2).npu()).sum().backward()) == "ok"

    refusal = "Cannot re-initialize NPU in forked subprocess"
    torch.npu.get_soc_version()
    assert torch.npu.is_initialized() and calls == [5]
    assert refusal in in_child(lambda: torch.ones(1).npu())
    inherited = torch.ones(1, device="npu")
    for use in (torch.npu.current_device, torch.npu.Stream, lambda: inherited + 1):
        assert refusal in in_child(use)
    assert in_child(lambda: (torch.manual_seed(1), torch.npu.is_available())) == "ok"

    loader = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=1, pin_memory=True,
                                         multiprocessing_context="fork")
    batches = [(batch.is_pinned(), batch.npu(non_blocking=True).sum().item()) for batch in loader]
    assert batches == [(True, 3), (True, 12)]
    """
    )


def test_the_environment_is_read_at_the_first_use():
    run_with_forks(
        """
    import torch, torch_npu

    def use(**variables):
        os.environ.update(variables)
        return torch.ones(1, device="npu")

    assert not torch.npu.is_available() and not torch.accelerator.is_available()
    torch.manual_seed(7)
    assert "ASCEND_RT_VISIBLE_DEVICES is '1,0'" in in_child(use)
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,3"
    bad = "per_process_memory_fraction:2"
    assert "PYTORCH_NPU_ALLOC_CONF is" in in_child(lambda: use(PYTORCH_NPU_ALLOC_CONF=bad))
    assert torch.npu.device_count() == len(torch.npu.default_generators) == 2

    os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True,per_process_memory_fraction:.5"
    kept = torch.ops.aten.ones([4], device=torch.device("npu"))  # PyTorch starts nothing here
    assert torch.npu.memory_allocated() == 512
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    assert [generator.initial_seed() for generator in torch.npu.default_generators] == [7, 7]
    assert torch.npu.get_per_process_memory_fraction(1) == 0.5
    assert torch.npu.mem_get_info(1) == (64 << 20, 64 << 20)
    for size, device, complaint in ((1, 2, "no npu:2"), (40 << 20, 1, "32.00 MiB allowed")):
        try:
            torch.empty(size, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            assert complaint in str(error), error
        else:
            raise AssertionError(complaint)
    """,
        NPU_EMULATOR_DEVICES=4,
        NPU_EMULATOR_MEMORY="64MiB",
        ASCEND_RT_VISIBLE_DEVICES="1,0",
    )


def test_the_double_warning_comes_once_and_not_from_the_vendors_scaler():
    run_with_forks(
        """
    import torch, warnings

    weight = torch.ones(1, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.npu.amp.GradScaler()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert not caught, caught[0]
        weight.double(), weight.double()
    assert len(caught) == 1 and "do not support double dtype" in str(caught[0].message)
    """
    )
