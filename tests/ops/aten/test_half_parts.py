"""A half-precision call that uses a small part of a tensor widens only that, and rounds once."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from launches import cpu_engine_only
from torch_npu.emulator.testing import assert_close

pytestmark = cpu_engine_only
ROWS = torch.tensor([3, 299, 3, 3, 70, 3] * 8)
CALLS = {
    "scatter_": lambda x, i, v: x.scatter_(0, i[None], v[None, :, 0]),
    "scatter_add_": lambda x, i, v: x.scatter_add_(0, i[:, None].expand(48, 5), v[:, :5]),
    "scatter_reduce_": lambda x, i, v: x.scatter_reduce_(1, i[None], v[None, :, 0], "mean"),
    "index_add_": lambda x, i, v: x.index_add_(1, i[:6].int(), v[:6].T[:300], alpha=0.3),
    "index_reduce_": lambda x, i, v: x.index_reduce_(0, i[:6], v[:6], "mean", include_self=False),
    "index_put_": lambda x, i, v: x.index_put_((i, i - 300), v[:, 0].clone(), accumulate=True),
    "put_": lambda x, i, v: x.put_(i * 7, v[:, 0], accumulate=True),
    "nll_loss": lambda x, i, v: F.nll_loss(x[:288], i.repeat(6), v[0], ignore_index=70),
    "nll_loss2d": lambda x, i, v: F.nll_loss(x[:288].view(6, 320, 6, 8), i.repeat(6).view(6, 6, 8)),
}


def arguments():
    return torch.randn(300, 320).bfloat16(), ROWS.clone(), torch.rand(48, 320).bfloat16()


@pytest.mark.filterwarnings("ignore:.*(beta|CPU)")
@pytest.mark.parametrize("name", CALLS)
def test_only_the_part_is_widened(name):
    x, index, values = arguments()
    given = x.npu(), index.npu(), values.npu()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        found = CALLS[name](*given)
    assert_close(found, CALLS[name](x.double(), index, values.double()), terms=32)
    copies = [event.input_shapes[0] for event in trace.events() if event.name == "aten::copy_"]
    assert copies and max(torch.Size(shape).numel() for shape in copies) < x.numel() // 16


@pytest.mark.filterwarnings("ignore:.*(beta|CPU)")
@pytest.mark.parametrize("name", CALLS)
def test_a_bad_index_is_named_and_nothing_is_written(name):
    x, index, values = (tensor.npu() for tensor in arguments())
    before, index[4] = x.clone(), 1 << 20
    with pytest.raises((IndexError, RuntimeError), match=r"out of|Index out"):
        CALLS[name](x, index, values)
    assert torch.equal(x, before)
