import copy
import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

from processes import run_python
from torch_npu import get_npu_format, get_storage_size, npu_format_cast
from torch_npu._formats import serialization


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


COPIES = {
    "save": lambda value: torch.load(saved(value)),
    "legacy save": lambda value: torch.load(saved(value, _use_new_zipfile_serialization=False)),
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}
each_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


@each_copy
@pytest.mark.parametrize("format", [0, 1, 3, 4, 29, 32, 33])
@pytest.mark.parametrize("wrap", [torch.Tensor.detach, torch.nn.Parameter])
def test_copies_keep_the_format(duplicate, format, wrap):
    values = torch.randn((2, 19, 3, 5, 2)[: 5 if format > 29 else 4])
    original = wrap(npu_format_cast(values.to("npu:1"), format))
    result = duplicate(original)
    assert (type(result), result.device) == (type(original), original.device)
    assert (get_npu_format(result), get_storage_size(result)) == (
        format,
        get_storage_size(original),
    )
    assert result.data_ptr() != original.data_ptr() and torch.equal(result.cpu(), values)


@pytest.mark.parametrize("name", ["save", "legacy save", "deepcopy"])
def test_views_still_share_their_storage(name):
    base = npu_format_cast(torch.zeros(4, 20).npu(), 29)
    row, whole = COPIES[name]([base[2], base])
    row += 1
    assert get_npu_format(row) == 29 and whole.sum(1).tolist() == [0, 0, 20, 0]


@pytest.mark.parametrize(
    ("format", "customize_dtype"),
    [(27, None), (29, 2), (29, 3), *((format, None) for format in range(50, 55))],
)
def test_every_real_block_size_loads(format, customize_dtype):
    values = torch.randn(2, 1, 3, 5, 7)
    original = npu_format_cast(values.npu(), format, customize_dtype=customize_dtype)
    loaded = torch.load(saved(original))
    assert get_storage_size(loaded) == get_storage_size(original) and loaded.cpu().equal(values)


def test_a_slice_of_a_private_storage_is_a_view_in_logical_order():
    values = torch.randint(0, 100, (3, 40), dtype=torch.uint8)
    tensor = npu_format_cast(values.npu(), 29)
    part = tensor.untyped_storage()[35:45]
    assert part.tolist() == values.flatten()[35:45].tolist()
    part.fill_(200)
    values.view(-1)[35:45] = 200
    assert tensor.cpu().equal(values)


def test_a_checkpoint_holds_logical_bytes_and_no_padding():
    values = torch.randn(3, 5)
    archive = zipfile.ZipFile(saved(npu_format_cast(values.npu(), 29)))
    assert archive.read("archive/data/0") == values.numpy().tobytes()


def test_a_checkpoint_opens_without_this_package(tmp_path):
    values = torch.arange(24.0).view(2, 3, 2, 2)
    torch.save({"w": npu_format_cast(values.npu(), 3)}, tmp_path / "model.pt")
    code = """
        import os, sys
        sys.modules["torch_npu"] = None
        import torch
        print(torch.load(os.environ["FILE"], map_location="cpu", weights_only=True)["w"].tolist())
    """
    output = run_python(code, FILE=tmp_path / "model.pt", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert output.strip() == str(values.tolist())


def test_a_checkpoint_with_tag_version_1_opens():
    """This file stands for what users have stored. Never write it again."""
    stored = torch.load(Path(__file__).with_name("tag_version_1.pt"))
    assert {name: get_npu_format(t).name for name, t in stored.items()} == {n: n for n in stored}
    assert len(stored) == 9
    for tensor in stored.values():
        assert tensor.flatten().tolist() == list(range(12))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("npu_emulator/2/29/16/4/2,3", "Upgrade torch-npu-emulator"),
        ("npu_emulator/1/29", "cannot read"),
        ("npu_emulator/1/29/16/4/200,3", "cannot hold"),
        ("npu_emulator/1/29/2000000/4/2,3", "cannot read"),
        ("npu_emulator/1/29/0/4/2,3", "cannot read"),
        ("npu_emulator/1/3/32/4/2,3", "cannot read"),
        ("npu_emulator/1/29/16/0/4000,4000", "cannot read"),
        ("npu_emulator/1/29/16/4/6", "cannot read"),
        ("npu_emulator/1/2/0/0/-2,-3", "cannot read"),
    ],
)
def test_an_unreadable_tag_is_refused(key, message):
    with pytest.raises(RuntimeError, match=message):
        serialization.load(torch.ones(2, 3).npu(), {key: True})
