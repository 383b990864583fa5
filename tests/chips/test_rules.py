"""The table at the top of `rules.py`: each verb, in a plain run, under `check` and on `generic`."""

import functools
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist

import chips
import torch_npu
from emulator.check.watching import findings_of
from torch_npu._chips import rules

# What two calls in a row do: in a plain run, under `check`, and on `generic`.
TABLE = {
    "require": ("2 errors", "2 errors, a finding", "2 errors"),
    "limit": ("2 errors", "a finding", ""),
    "relies_on": ("2 warnings", "a finding", ""),
    "settles": ("1 warnings", "a finding", ""),
    "slow": ("1 warnings", "a finding", ""),
}


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def rms_norm(dtype=torch.float32, weighted=True):
    torch_npu.npu_rms_norm(ones(2, 8, dtype=dtype), ones(8, dtype=dtype) if weighted else None)


def attention_with_an_inverted_mask():
    q, mask = ones(1, 1, 16, 16).half(), ones(2048, 2048, dtype=torch.bool).tril()
    torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD", atten_mask=mask, sparse_mode=2)


def private_view_in_a_collective():
    dist.broadcast(torch_npu.npu_format_cast(ones(32, 16), 29)[16:], 0)


def step(weight):
    weight.grad = torch.ones_like(weight)
    torch_npu.optim.NpuFusedAdamW([weight]).step()


def captured(work, make):
    x = make()
    with torch.npu.graph(torch.npu.NPUGraph()):
        work(x)


def wide_norm(x):
    torch_npu.npu_rms_norm(x, x)


CASES = {
    "require, alone": ("device", lambda: rules.require(False, "No.", "device")),
    "limit, alone": ("dtype", lambda: rules.limit(False, "No.", "dtype")),
    "relies_on, alone": ("unchecked-rule", lambda: rules.relies_on(False, "no")),
    "settles, alone": ("downgrade", lambda: rules.settles("Less.")),
    "slow, alone": ("fallback", lambda: rules.slow("Slowly.")),
    "require, in a fused operator": ("constraint", lambda: rms_norm(weighted=False)),
    "limit, in a fused operator": ("constraint", lambda: rms_norm(torch.float64)),
    "relies_on, in a fused operator": ("unchecked-rule", attention_with_an_inverted_mask),
    "require, in an ATen operator": ("device", lambda: ones(2) + torch.ones(2)),
    "limit, in an ATen operator": ("dtype", lambda: ones(2, dtype=torch.cfloat)[ones(1).long()]),
    "settles, in an ATen operator": ("downgrade", lambda: ones(2).double()),
    "slow, in an ATen operator": ("fallback", lambda: ones(2).lgamma()),
    "require, in a collective": ("constraint", lambda: dist.broadcast(ones(2), group_src=1)),
    "limit, in a collective": ("constraint", lambda: dist.all_reduce(ones(2, dtype=torch.double))),
    "limit, on a memory format": (
        "format",
        lambda: ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ),
    "limit, on a private format": ("constraint", private_view_in_a_collective),
    "require, in an optimizer": ("device", lambda: step(torch.ones(2))),
    "limit, in an optimizer": ("constraint", lambda: step(ones(2, dtype=torch.bfloat16))),
    "require, in a graph": ("constraint", lambda: captured(torch.Tensor.item, lambda: ones(1))),
    "require, of a graph": ("constraint", lambda: torch.npu.NPUGraph().replay()),
    "limit, in a graph": (
        "constraint",
        lambda: captured(wide_norm, lambda: ones(8, dtype=torch.double)),
    ),
}


@pytest.fixture(autouse=True)
def nothing_announced(monkeypatch):
    monkeypatch.setattr(rules, "_announced", set())


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def outcome(program, kind, checked=False):
    errors = []

    def twice():
        for _ in range(2):
            try:
                program()
            except rules.Refusal as error:
                errors.append(error.kind)

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        findings = findings_of(twice) if checked else twice() or []
    assert set(errors) <= {kind} and {warning.filename for warning in warned} <= {__file__}
    assert [(f.kind, f.file, f.count) for f in findings] in ([], [(kind, __file__, 2)]), findings
    parts = [errors and f"{len(errors)} errors", warned and f"{len(warned)} warnings"]
    return ", ".join(filter(None, [*parts, findings and "a finding"]))


@pytest.mark.parametrize("name", CASES)
def test_the_table(name):
    kind, program = CASES[name]
    plain, checked = outcome(program, kind), outcome(program, kind, checked=True)
    rules._announced.clear()
    with chips.chip("generic"):
        generic = outcome(program, kind)
        assert outcome(program, kind, checked=True) == (generic and checked)
    assert (plain, checked, generic) == TABLE[name.partition(",")[0]]


@pytest.mark.parametrize("verb", [rules.require, rules.limit, rules.relies_on])
@pytest.mark.parametrize("checked", [False, True])
def test_a_rule_that_holds_does_nothing(verb, checked):
    assert not outcome(functools.partial(verb, True, "No."), "", checked)


def test_a_refusal_keeps_its_kind_and_type_in_another_process():
    with pytest.raises(TypeError) as caught:
        rules.limit(False, "No.", "dtype", error=TypeError)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, rules.Refusal) and isinstance(copy, TypeError)
    assert (copy.kind, str(copy)) == ("dtype", "No.")
