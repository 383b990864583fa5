"""Sparse, quantised and nested tensors."""

import copy
import io

import pytest
import torch

import chips
from torch_npu._ops.aten.layouts import _REUSED
from torch_npu.emulator.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def holed(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.5)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad]
)
@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_a_sparse_embedding_trains(layer, optimizer):
    model, batches = layer(10, 4, sparse=True), torch.randint(10, (4, 3, 5))

    def train(model):
        steps = optimizer(model.parameters(), lr=0.01)
        for batch in batches:
            steps.zero_grad()
            for _ in range(2):
                model(batch.to(model.weight.device)).square().sum().backward()
            assert model.weight.grad.is_sparse
            steps.step()
        return model.weight

    assert_close(train(copy.deepcopy(model).npu()), train(model.double()), terms=15)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s + s,
        lambda s: s * 2,
        lambda s: s * s,
        lambda s: s.clone().mul_(3).add_(s),
        lambda s: s.t().coalesce(),
        lambda s: s.sin(),
        lambda s: s.to_dense() + s,
        lambda s: s.values(),
        lambda s: s.unsqueeze(0),
        lambda s: torch.cat([s, s]),
        lambda s: torch.zeros_like(s),
        lambda s: s.to_sparse_csr().abs(),
        lambda s: torch.sparse_coo_tensor(s.indices(), s.values(), s.shape),
        copy.deepcopy,
        saved_and_loaded,
    ],
)
def test_sparse_operators(function):
    x = holed(4, 5).to_sparse()
    actual, expected = function(x.to("npu:1")), function(x.double())
    assert (actual.device, actual.layout) == (torch.device("npu:1"), expected.layout)
    assert_close(actual.cpu().to_dense(), expected.to_dense())


def test_the_maximum_of_a_sparse_tensor_counts_its_zeros():
    assert (-torch.eye(2, device="npu")).to_sparse().max().item() == 0


def test_sparse_values_are_a_view():
    x = torch.eye(2, device="npu").to_sparse()
    x.values().mul_(3)
    assert x.to_dense().tolist() == [[3, 0], [0, 3]]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_only_the_generic_chip_multiplies_sparse_matrices(layout):
    a, b = holed(4, 5), torch.randn(5, 3)
    sparse = a.npu().to_sparse(layout=layout)
    with chips.chip("Ascend910B"), pytest.raises(RuntimeError, match="not currently supported"):
        torch.sparse.mm(sparse, b.npu())
    with chips.chip("generic"):
        assert_close(torch.sparse.mm(sparse, b.npu()), a.double() @ b.double(), terms=5)


def per_tensor(x):
    return torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)


def per_channel(x):
    scales = torch.tensor([0.1, 0.2, 0.05], device=x.device)
    return torch.quantize_per_channel(x, scales, torch.arange(3, device=x.device), 0, torch.qint8)


@pytest.mark.parametrize("quantise", [per_tensor, per_channel])
@pytest.mark.parametrize(
    "function", [lambda q: q, torch.clone, copy.deepcopy, lambda q: q[:, 1:].clone()]
)
def test_quantised_tensors(quantise, function):
    x = torch.randn(3, 4)
    expected = function(quantise(x))
    for actual in function(quantise(x.npu())), function(quantise(x).to("npu")):
        assert (actual.device.type, actual.dtype) == ("npu", expected.dtype)
        assert actual.int_repr().cpu().equal(expected.int_repr())
        assert actual.dequantize().cpu().equal(expected.dequantize())
        assert actual.cpu().equal(expected)


def test_quantisation_parameters():
    x = torch.randn(3, 4, device="npu")
    assert (per_tensor(x).q_scale(), per_tensor(x).q_zero_point()) == (0.1, 3)
    zero_points = per_channel(x).q_per_channel_zero_points()
    assert (zero_points.device, zero_points.tolist()) == (x.device, [0, 1, 2])


def test_the_quantised_namespace():
    x = torch.randn(3, 4)
    actual, expected = (
        torch.ops.quantized.add(per_tensor(t), per_tensor(t), 0.2, 1) for t in (x.npu(), x)
    )
    assert actual.device.type == "npu"
    assert actual.cpu().equal(expected)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    rows, weight = [torch.randn(2, 4), torch.randn(5, 4)], torch.randn(3, 4)

    def run(**place):
        leaf = weight.to(**place).requires_grad_()
        nested = torch.nested.nested_tensor(rows, layout=layout, **place)
        result = torch.nn.functional.linear(nested * 2, leaf).relu()
        padded = torch.nested.to_padded_tensor(result, 0.0)
        padded.sum().backward()
        return padded, result.unbind()[1], leaf.grad

    for actual, expected in zip(run(device="npu"), run(dtype=torch.float64), strict=True):
        assert actual.device.type == "npu"
        assert_close(actual, expected, terms=7)


@pytest.mark.parametrize("kind", ["", "Sparse", "SparseCsr", "Quantized", "NestedTensor"])
def test_no_view_operator_is_bridged(kind):
    """A view that is rebuilt from an alias would lose its link to its base."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(kind + "CPU")
    schemas = [torch._C._get_schema(*name.partition(".")[::2]) for name in names]
    views = {
        schema.name.removeprefix("aten::")
        for schema in schemas
        if any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    }
    if kind:
        assert views <= set(_REUSED[kind].split())
    else:
        native = {"as_strided", "view", "_reshape_alias", "unfold", "_nested_view_from_buffer"}
        assert views == native | {"view_as_real", "view_as_complex"}
