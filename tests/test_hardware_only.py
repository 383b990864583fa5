import inspect

import pytest

from torch_npu._chips import hardware_only


@pytest.mark.parametrize(
    ("short", "is_class"), [("probe", False), ("Probe", True), ("_Probe", True)]
)
def test_a_name_exists_is_recorded_and_raises_its_reason(monkeypatch, short, is_class):
    monkeypatch.setattr(hardware_only, "REASONS", {})
    name = f"torch_npu.npu.{short}"
    made = hardware_only.hardware_only(name, "It reads a sensor.")
    assert (made.__name__, inspect.isclass(made)) == (short, is_class)
    assert hardware_only.REASONS[name] == "It reads a sensor."
    with pytest.raises(NotImplementedError, match=f"{name} needs Ascend hardware. It reads a"):
        made(1, anything=2)
