import pytest
import torch

import torch_npu
from ops.harness import FLOATS, check, check_registration


@pytest.mark.parametrize("dtype", FLOATS)
def test_batch_norm_reduce(dtype):
    def reference(x, _):
        return torch.einsum("nchw->c", x), torch.einsum("nchw,nchw->c", x, x)

    x, once = torch.randn(2, 3, 4, 5, dtype=dtype), dtype == torch.float32
    sums = check(torch_npu.batch_norm_reduce, reference, x, 1e-5, terms=40, opcheck=once)
    assert {tensor.dtype for tensor in sums} == {torch.float32}


def test_statistics_gathered_from_devices():
    parts = [torch.randn(rows, 3) + 1 for rows in (4, 7)]

    def reference(_x, _sums, _squares, running_mean, running_var, momentum, eps, _counts):
        variance, mean = torch.var_mean(torch.cat(parts).double(), 0, correction=0)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance, momentum)
        return mean, 1 / (variance + eps).sqrt()

    sums, squares = (torch.stack([(part**n).sum(0) for part in parts]) for n in (1, 2))
    args = parts[0], sums, squares, torch.randn(3), torch.rand(3), 0.1, 1e-3, torch.tensor([4, 7])
    check(torch_npu.batch_norm_gather_stats_update, reference, *args)
    # The vendor's schema hides the writes, so it forwards to a twin that declares them.
    check_registration(torch.ops._npu_twins.batch_norm_gather_stats_update, *args)


@pytest.mark.parametrize("kind", [0, 1])
def test_normalize_batch(kind):
    def reference(x, lengths, kind):
        dim = None if kind else 1
        pairs = [
            torch.std_mean(row[:, :n], dim, keepdim=True) for row, n in zip(x, lengths, strict=True)
        ]
        deviation, mean = map(torch.stack, zip(*pairs, strict=True))
        return (x - mean) / (deviation + 1e-5)

    args = torch.randn(3, 4, 9), torch.tensor([9, 4, 6]).int(), kind
    check(torch_npu.npu_normalize_batch, reference, *args, opcheck=kind == 0)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3.5, torch.inf])
def test_renorm_backward(p):
    def reference(grad, x, *options):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(x.renorm(*options), x, grad)

    x = torch.randn(2, 4, 5) * torch.tensor([0, 1e-3, 1, 3])[:, None]
    check(
        torch_npu.npu_renorm_backward, reference, torch.randn_like(x), x, p, -2, 1.5, opcheck=p == 2
    )


@pytest.mark.parametrize("with_offset", [True, False])
def test_ifmr(with_offset):
    def reference(x, least, greatest, cumsum, *_):
        def percentile(share):
            first = next(i for i, count in enumerate(cumsum) if count >= share * len(x))
            return float(least + (greatest - least) * first / len(cumsum))

        def candidate(factor):
            low, high = percentile(0.0105), percentile(0.9895)
            scale = (high * factor - low) / 255 if with_offset else max(high, -low) * factor / 127
            offset = -128 - round(low / scale) if with_offset else 0
            restored = (x / scale).round().clamp(-128 - offset, 127 - offset) * scale
            return (restored - x).norm(), scale, offset

        _, *best = min(candidate(0.7 + 0.1 * step) for step in range(10))
        return x.new_tensor(best).split(1)

    x = torch.rand(500) * 3 - 1
    tensors = x, x.min()[None], x.max()[None], x.histc(64).cumsum(0).int()
    args = *tensors, 0.9895, 0.9895, 0.7, 1.65, 0.1, with_offset
    check(torch_npu.npu_ifmr, reference, *args, opcheck=with_offset)
