"""Which mixtures of devices an operator takes."""

import pytest
import torch
import torch.nn.functional as F

from torch_npu._core import native
from torch_npu.emulator.testing import assert_close

SCALAR, INDEX = torch.tensor(2.0), torch.tensor([2, 0])
MASK = torch.tensor([True, False, True])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + SCALAR,
        lambda x: SCALAR - x,
        lambda x: x // SCALAR,
        lambda x: x.clone().mul_(SCALAR),
        lambda x: x.clone().lt_(SCALAR),
        lambda x: torch.where(x > 0, x, SCALAR),
        lambda x: x.masked_fill(x > 0, SCALAR),
        lambda x: x.clone().fill_(SCALAR),
        lambda x: x.index_fill(0, INDEX.to(x.device), SCALAR),
        lambda x: x[INDEX],
        lambda x: x[MASK],
        lambda x: x[INDEX.int(), INDEX.to(x.device)],
        lambda x: x.index_put((INDEX,), SCALAR),
        lambda x: x.index_put((MASK,), x[0], accumulate=True),
        lambda x: x.clone().bernoulli_(MASK.float()),
        lambda x: x.tensor_split(INDEX[:1])[0],
        lambda x: torch._foreach_add([x, torch.ones(2)], 1)[0],
        lambda x: torch.nn.utils.rnn.pack_padded_sequence(x, torch.tensor([3, 2, 1])).data,
    ],
)
def test_what_may_stay_on_the_cpu(function):
    x = torch.randn(3, 3)
    result = function(x.to("npu:1"))
    assert result.device == torch.device("npu:1")
    assert_close(result, function(x))


@pytest.mark.parametrize("lengths_on", ["cpu", "npu"])
def test_ctc_lengths_may_be_anywhere(lengths_on):
    scores, targets = torch.randn(6, 2, 4).log_softmax(2), torch.tensor([[1, 2], [3, 1]])
    lengths = torch.tensor([[6, 5], [2, 1]])
    actual = F.ctc_loss(scores.npu(), targets.npu(), *lengths.to(lengths_on))
    assert_close(actual, F.ctc_loss(scores.double(), targets, *lengths))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.ones(1),
        lambda x: x + x.to("npu:1"),
        lambda x: x + SCALAR.to("npu:1"),
        lambda x: x @ x.cpu(),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.stack([x[0, 0], SCALAR]),
        lambda x: torch.add(x, x, out=torch.empty(3, 3)),
        lambda x: SCALAR.clone().add_(x[0, 0]),
        lambda x: torch.logaddexp(x, SCALAR),
        lambda x: x.masked_fill(torch.tensor(True), 1),
        lambda x: x.index_select(0, INDEX),
        lambda x: x.index_select(0, INDEX[0]),
        lambda x: x.gather(0, INDEX[None]),
        lambda x: x.cpu()[INDEX.npu()],
        lambda x: x[INDEX.to("npu:1")],
        lambda x: x.index_put((INDEX,), torch.ones(3)),
        lambda x: F.embedding(INDEX, x),
        lambda x: F.cross_entropy(x[:2], INDEX),
        lambda x: F.conv1d(x[None], torch.ones(1, 3, 1)),
        lambda x: F.layer_norm(x, [3], torch.ones(3)),
        lambda x: x.to_sparse() + x.cpu().to_sparse(),
    ],
)
def test_what_may_not(function):
    with pytest.raises(RuntimeError, match="same device"):
        function(torch.randn(3, 3, device="npu:0"))


@pytest.fixture(scope="module")
def library():
    library = torch.library.Library("bridge_test", "DEF")
    yield library


def test_lists_that_span_devices_take_the_composite(library):
    """This is how foreach operators run on a GPU engine."""
    library.define("each(Tensor[] tensors) -> Tensor[]")
    for key in ("CPU", "CUDA"):
        library.impl("each", lambda tensors: [t + 1 for t in tensors], key)
    library.impl("each", lambda tensors: [t + 2 for t in tensors], "CompositeExplicitAutograd")
    native.bridge("bridge_test::each", "PrivateUse1", mixed_devices="CompositeExplicitAutograd")
    each, zeros = torch.ops.bridge_test.each, [torch.zeros(1, device="npu") for _ in range(50)]
    assert [t.item() for t in each(zeros)] == [1] * 50
    mixed = each([zeros[0], torch.zeros(1)])
    assert [(t.device.type, t.item()) for t in mixed] == [("npu", 2), ("cpu", 2)]


def test_another_librarys_cpu_kernel_serves_npu(library):
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x * 2, "CPU")
    result = torch.ops.bridge_test.double(torch.ones(2, device="npu:1"))
    assert (result.device, result.tolist()) == (torch.device("npu:1"), [2, 2])


def test_an_operator_without_a_kernel_says_so(library):
    library.define("nowhere(Tensor x) -> Tensor")
    with pytest.raises(NotImplementedError, match="'bridge_test::nowhere' on npu"):
        torch.ops.bridge_test.nowhere(torch.ones(2, device="npu"))
