import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from torch_npu.emulator.testing import assert_close

THREADS = 4


def gradients(model, batch):
    loss = model(batch).square().mean()
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def test_four_threads_run_operators_and_backward():
    model = nn.Sequential(nn.Linear(48, 96), nn.SiLU(), nn.LayerNorm(96), nn.Linear(96, 4))
    batches = [[torch.randn(rows, 48) for rows in range(3 + i, 400, 8)] for i in range(THREADS)]
    copies = [copy.deepcopy(model).npu(index) for index in (0, 1)]  # two threads share each
    streams = [torch.npu.Stream(index) for index in (0, 1)]
    together = threading.Barrier(THREADS)

    def work(thread):
        torch.npu.set_device(thread % 2)
        together.wait()
        with torch.npu.stream(streams[thread % 2]):
            results = [gradients(copies[thread % 2], batch.npu()) for batch in batches[thread]]
            return [[tensor.cpu() for tensor in result] for result in results]

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(work, range(THREADS)))
    model.double()
    for thread_batches, thread_results in zip(batches, results, strict=True):
        for batch, result in zip(thread_batches, thread_results, strict=True):
            for actual, expected in zip(result, gradients(model, batch.double()), strict=True):
                assert_close(actual, expected)


def test_threads_that_share_a_generator_never_draw_the_same_numbers():
    def draw(_):
        return tuple(torch.rand(4, device="npu").tolist())

    with ThreadPoolExecutor(THREADS) as pool:
        drawn = list(pool.map(draw, range(400)))
    torch.manual_seed(0)
    assert sorted(drawn) == sorted(map(draw, range(400)))
