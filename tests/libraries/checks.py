"""What the tests of the libraries share."""

import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

full = pytest.mark.skipif(
    os.environ.get("LIBRARY_TESTS") != "full", reason="set LIBRARY_TESTS=full to run it"
)


def assert_close(actual, expected, **options):
    from torch_npu.emulator import testing  # which the reference process cannot import

    testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), **options)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_gradients_close(actual, expected):
    """Compare each gradient in units of its largest element, as tiny models have tiny gradients.

    Some, such as that of a key's bias, are zero but for rounding. So no unit is below a hundredth
    of the model's largest gradient.
    """
    assert actual.keys() == expected.keys()
    floor = max(gradient.abs().max() for gradient in expected.values()) / 100
    assert floor > 0
    for name, wanted in expected.items():
        assert actual[name].device.type == "npu", name
        unit = max(wanted.abs().max(), floor)
        try:
            assert_close(actual[name].cpu() / unit, wanted / unit, terms=24)  # tokens in a batch
        except AssertionError as error:
            raise AssertionError(f"gradient of {name}: {error}") from None


def assert_as_accurate(actual, rival, exact):
    """For long chains in half precision: npu may err at most twice as much as the CPU does."""
    ours, theirs = ((torch.as_tensor(x).cpu().double() - exact).norm() for x in (actual, rival))
    assert ours <= 2 * theirs, f"the error is {ours:.2g} on npu and {theirs:.2g} on the CPU"


class FusedCalls(TorchDispatchMode):
    """Notes which of the vendor's operators run."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "npu":
            self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})
