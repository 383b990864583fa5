import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model

import torch_npu

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.safetensors"


@pytest.mark.parametrize("device", ["npu", "npu:1"])
def test_tensors_go_to_a_file_and_back(path, device):
    tensors = {str(dtype): (4 * torch.randn(5, 3)).to(dtype) for dtype in DTYPES}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 3)}
    on_device = {name: tensor.to(device) for name, tensor in tensors.items()}
    save_file(on_device, path)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    torch.testing.assert_close(load_file(path, device=device), on_device, rtol=0, atol=0)


def test_a_slice_loads_onto_the_device(path):
    save_file({"x": (x := torch.randn(6, 4))}, path)
    with safe_open(path, "pt", device="npu:0") as file:
        assert torch.equal(file.get_slice("x")[2:5, 1:], x[2:5, 1:].npu())


def test_a_private_format_is_saved_in_logical_order(path):
    x = torch.randn(20, 35)
    save_file({"x": torch_npu.npu_format_cast(x.npu(), torch_npu.Format.FRACTAL_NZ)}, path)
    assert torch.equal(load_file(path)["x"], x)


def test_tied_weights_are_noticed(path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)).npu()
        model[1].weight = model[0].weight
        return model

    saved, loaded = tied(), tied()
    with pytest.raises(RuntimeError, match="share memory"):
        save_file(saved.state_dict(), path)
    save_model(saved, str(path))
    load_model(loaded, path, device="npu")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
