import pickle

import numpy
import pytest
import torch

KINDS = ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_tensor_type_mirrors_the_cpus(kind):
    ours, theirs = getattr(torch.npu, f"{kind}Tensor"), getattr(torch, f"{kind}Tensor")
    name, expected = f"torch.npu.{kind}Tensor", theirs([1, 0])
    for made in (ours([1, 0]), torch.tensor([1.0, 0]).type(ours), torch.tensor([1, 0]).type(name)):
        assert type(made) is torch.Tensor
        assert (made.type(), made.dtype) == (name, ours.dtype)
        assert isinstance(made, ours)
        assert not isinstance(made, theirs)
        assert torch.equal(made.type(theirs), expected)
    assert not isinstance(expected, ours)
    assert ours.__name__ == theirs.__name__
    assert pickle.loads(pickle.dumps(ours)) is ours


def test_the_legacy_constructor_forms():
    make = torch.npu.FloatTensor
    assert make().shape == (0,)
    assert make(2, 3).shape == make(torch.Size([2, 3])).shape == (2, 3)
    assert make(numpy.array([1.5, 2])).tolist() == [1.5, 2]
    assert make(1, device="npu:1").device.index == 1
    assert not isinstance(make(1).half(), make)
    with pytest.raises(RuntimeError, match="device type"):
        make(1, device="cpu")


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_typed_storages():
    storage = torch.npu.IntStorage([1, 2, 3])
    assert (storage.device.type, storage.tolist()) == ("npu", [1, 2, 3])
    assert torch.npu.IntTensor(storage).tolist() == [1, 2, 3]
    assert isinstance(torch.ones(1).npu().storage(), torch.npu.FloatStorage)
    assert not isinstance(torch.ones(1).storage(), torch.npu.FloatStorage)
    assert storage.type() == "torch.npu.IntStorage"
