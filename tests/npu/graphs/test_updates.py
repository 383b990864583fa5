"""External events, task groups, and streams that wait for them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import chips
import torch_npu
from emulator.check.watching import assert_clean
from npu.graphs.capturing import capture
from torch_npu._C import _weak_ref_tensor
from torch_npu.emulator.testing import assert_close
from torch_npu.npu import _waiting

HEADS, KEYS, SIZE = 2, 16, 64


@pytest.fixture
def impatient(monkeypatch):
    """Another test may have left a thread behind."""
    monkeypatch.setattr(_waiting, "PATIENCE_SECONDS", 0.1)


def tensors():
    return [torch.randn(1, HEADS, length, SIZE).half().npu() for length in (1, KEYS, KEYS)]


def attend(q, k, v, length, **out):
    attention = torch_npu.npu_fused_infer_attention_score
    options = {"num_heads": HEADS, "input_layout": "BNSD", "scale": SIZE**-0.5}
    call = attention.out if out else attention
    return call(q, k, v, actual_seq_lengths_kv=[length], **options, **out)[0]


def reference(q, k, v, length):
    q, k, v = (x.cpu().double() for x in (q, k[:, :, :length], v[:, :, :length]))
    return (q @ k.mT * SIZE**-0.5).softmax(-1) @ v


class Decoder:
    """Two layers, captured and updated in the way that vllm-ascend does it."""

    def __init__(self):
        self.q, self.k, self.v = tensors()
        self.layers, self.side = [], torch.npu.Stream()
        self.graph, self.out = capture(lambda: self.layer(self.layer(self.q)))

    def layer(self, x):
        stream, event = torch.npu.current_stream(), torch.npu.ExternalEvent()
        q, out = -x, [torch.empty_like(x), x.new_empty(1)]
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        attend(q, self.k, self.v, KEYS, out=out)
        handle = torch.npu.graph_task_group_end(stream)
        self.layers.append((event, handle, _weak_ref_tensor(q), [*map(_weak_ref_tensor, out)]))
        return out[0] * 2

    def update(self, length):
        with torch.npu.stream(self.side):
            for event, handle, q, out in self.layers:
                torch.npu.graph_task_update_begin(self.side, handle)
                attend(q, self.k, self.v, length, out=out)
                torch.npu.graph_task_update_end(self.side)
                event.record(self.side)

    def expected(self, length):
        first = (reference(-self.q, self.k, self.v, length) * 2).half()
        return reference(-first, self.k, self.v, length) * 2


@pytest.mark.parametrize("order", ["update first", "replay first", "two threads"])
def test_a_replay_uses_the_update_that_belongs_to_it(order):
    decoder = Decoder()
    with ThreadPoolExecutor(1) as helper:
        for length in (3, 9, 1, 12):
            decoder.q.copy_(torch.randn(decoder.q.shape))
            if order == "update first":
                decoder.update(length)
            updating = helper.submit(decoder.update, length) if order == "two threads" else None
            decoder.graph.replay()
            if order == "replay first":
                assert not torch.npu.current_stream().query()
                decoder.update(length)
            assert_close(decoder.out.cpu(), decoder.expected(length), terms=SIZE)
            assert updating is None or updating.result() is None


def test_check_finds_nothing_wrong_with_updates():
    assert_clean(test_a_replay_uses_the_update_that_belongs_to_it, "replay first")
    assert_clean(test_later_work_stays_behind_a_waiting_replay)


def test_an_event_takes_one_wait_for_each_record():
    event = torch.npu.ExternalEvent()
    event.record()
    event.wait()
    with pytest.raises(RuntimeError, match="one wait for each record"):
        event.wait()


def test_an_update_launches_nothing():
    counter, side = torch.zeros(2).npu(), torch.npu.Stream()

    def work():
        stream = torch.npu.current_stream()
        torch.npu.graph_task_group_begin(stream)
        counter.add_(1)
        return torch.npu.graph_task_group_end(stream)

    graph, handle = capture(work)
    graph.replay()
    with torch.npu.stream(side):
        torch.npu.graph_task_update_begin(side, handle)
        counter.add_(10)
        torch.npu.graph_task_update_end(side)
    assert counter.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert counter.tolist() == [21, 21]


def test_later_work_stays_behind_a_waiting_replay():
    x, event = torch.ones(2, 3).npu(), torch.npu.ExternalEvent()
    graph, y = capture(lambda: event.wait() or x * 2)
    main, follower, releaser = torch.npu.current_stream(), torch.npu.Stream(), torch.npu.Stream()
    graph.replay()
    x.fill_(7)
    total = (y + torch.arange(3, device="npu")).sum(0)
    reached = main.record_event()
    follower.wait_stream(main)
    with torch.npu.stream(follower):
        scaled = torch_npu.npu_rms_norm(total, torch.ones_like(total), 0.0)[0]
    assert not (reached.query() or main.query() or follower.query()) and releaser.query()
    event.record(releaser)
    assert reached.query() and follower.query()
    expected = torch.tensor([4.0, 6, 8]).double()
    assert_close(scaled, expected / expected.square().mean().sqrt())
    assert (x == 7).all()


def test_each_record_lets_one_replay_pass():
    x, event, side = torch.zeros(()).npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
    graph, _ = capture(lambda: event.wait() or x.add_(1))
    graph.replay()
    graph.replay()
    with torch.npu.stream(side):
        assert [event.record() or x.item() for _ in range(2)] == [1, 2]


def test_a_graph_can_record_an_event():
    x, event, side = torch.zeros(()).npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
    graph, _ = capture(lambda: (x.add_(1), event.record()))
    with torch.npu.stream(side):
        event.wait()
        seen = x.clone()
    graph.replay()
    side.synchronize()
    assert seen.item() == 1


@pytest.mark.parametrize(
    "wait",
    [
        lambda y: y.cpu(),
        lambda y: y.sum().item(),
        lambda y: torch.npu.synchronize(),
        lambda y: torch.npu.current_stream().synchronize(),
        lambda y: torch.npu.current_stream().record_event().synchronize(),
    ],
)
def test_a_wait_that_nothing_will_end_raises(wait, impatient):
    x, event = torch.ones(2).npu(), torch.npu.ExternalEvent()
    graph, y = capture(lambda: event.wait() or x * 2)
    graph.replay()
    event.record()  # behind the wait that it should end
    with pytest.raises(RuntimeError, match=r"would never return.*ExternalEvent"):
        wait(y)
    event.record(torch.npu.Stream())
    graph.replay()
    assert y.tolist() == [2, 2]


def test_a_thread_that_never_records_is_not_awaited_for_ever(impatient):
    release = threading.Event()
    with ThreadPoolExecutor(1) as helper:
        helper.submit(release.wait)
        torch.npu.ExternalEvent().wait()
        try:
            with pytest.raises(RuntimeError, match=r"no thread has done so for 0\.1 seconds"):
                torch.npu.synchronize()
        finally:
            release.set()


def test_an_error_behind_a_wait_reaches_the_thread_that_ends_the_wait():
    x, rows, event = torch.arange(3).npu(), torch.tensor([8]).npu(), torch.npu.ExternalEvent()
    graph, y = capture(lambda: event.wait() or x[rows])
    side = torch.npu.Stream()
    graph.replay()
    with pytest.raises(IndexError, match="out of bounds"):
        event.record(side)
    rows.fill_(2)
    graph.replay()
    event.record(side)
    assert y.item() == 2


@pytest.mark.parametrize("order", ["update first", "replay first", "two threads"])
def test_update_changes_the_lengths_of_an_automatic_capture(order):
    q, k, v = tensors()
    graph, out = capture(lambda: attend(q, k, v, KEYS) * 2, auto_dispatch_capture=True)
    with ThreadPoolExecutor(1) as helper:
        for length in (3, 9, 1):
            lengths = [{"actual_seq_lengths_kv": [length], "context_lens": None}]
            if order == "update first":
                graph.update(lengths)
            updating = helper.submit(graph.update, lengths) if order == "two threads" else None
            graph.replay()
            if order == "replay first":
                graph.update(lengths)
            assert_close(out.cpu(), reference(q, k, v, length) * 2, terms=SIZE)
            assert updating is None or updating.result() is None
    with pytest.raises(TypeError, match=r"actual_seq_lengths_kv of .* but got 'long'"):
        graph.update([{"actual_seq_lengths_kv": "long"}])


@pytest.mark.parametrize(
    ("suffix", "heads", "scale", "lengths"),
    [
        ("", "num_heads", "scale", "actual_seq_lengths_kv"),
        ("_v2", "num_query_heads", "softmax_scale", "actual_seq_kvlen"),
    ],
)
def test_update_reaches_the_out_forms(suffix, heads, scale, lengths):
    """As SGLang captures them, with no keys."""
    q, k, v = tensors()
    out = [torch.empty_like(q), q.new_empty(1)]
    options = {heads: HEADS, scale: SIZE**-0.5, lengths: [0], "input_layout": "BNSD", "out": out}
    attention = getattr(torch_npu, f"npu_fused_infer_attention_score{suffix}").out
    graph, _ = capture(lambda: attention(q, k, v, **options), auto_dispatch_capture=True)
    graph.update([{lengths: [5]}])
    graph.replay()
    assert_close(out[0].cpu(), reference(q, k, v, 5), terms=SIZE)


def test_update_takes_the_value_of_a_host_tensor():
    q, k, v = tensors()
    caches = [x.transpose(1, 2).contiguous() for x in (k, v)]
    table, out = torch.zeros(1, 1).int().npu(), torch.empty(1, HEADS, SIZE).half().npu()
    lengths = torch.tensor([KEYS]).int()
    graph, _ = capture(
        lambda: torch_npu._npu_paged_attention(
            q[:, :, 0], *caches, HEADS, HEADS, SIZE**-0.5, table, lengths, out
        ),
        auto_dispatch_capture=True,
    )
    graph.update([{"context_lens": lengths.fill_(5)}])
    lengths.fill_(1)
    graph.replay()
    assert_close(out, reference(q, k, v, 5)[:, :, 0], terms=SIZE)


def test_a_replay_without_its_update_hangs_on_a_chip(impatient):
    q, k, v = tensors()
    graph, out = capture(lambda: attend(q, k, v, 4), auto_dispatch_capture=True)
    graph.replay()
    with pytest.raises(RuntimeError, match="each replay needs an update"):
        out.cpu()
    with chips.chip("generic"):
        graph.replay()
        assert_close(out.cpu(), reference(q, k, v, 4), terms=SIZE)


def test_misuse_of_groups_is_named():
    npu, x, side = torch.npu, torch.zeros(1).npu(), torch.npu.Stream()

    def refused(message, function, *args, error=RuntimeError):
        with pytest.raises(error, match=message):
            function(*args)

    def work():
        stream = npu.current_stream()
        refused("needs a graph_task_group_begin", npu.graph_task_group_end, stream)
        npu.graph_task_group_begin(stream)
        refused("cannot be nested", npu.graph_task_group_begin, stream)
        refused("on the same stream", npu.graph_task_group_end, side)
        refused("only operators", npu.ExternalEvent().wait)
        x.add_(1)
        handle = npu.graph_task_group_end(stream)
        refused("during a capture", npu.graph_task_update_begin, side, handle)
        return stream, handle

    refused("stream that is capturing", npu.graph_task_group_begin, side)
    refused("before graph_task_group_end", capture, lambda: npu.graph_task_group_begin(side))
    graph, (stream, handle) = capture(work)
    refused("needs another stream", npu.graph_task_update_begin, stream, handle)
    refused("handle must come from", npu.graph_task_update_begin, side, 1, error=TypeError)
    refused("needs a graph_task_update_begin", npu.graph_task_update_end, side)
    npu.graph_task_update_begin(side, handle)
    refused("has not ended", npu.graph_task_update_begin, side, handle)
    refused("inside a task update", capture, list)
    refused("no operator was launched", npu.graph_task_update_end, side)
    graph.reset()
    refused("reset or deleted", npu.graph_task_update_begin, side, handle)
    refused("does not match", npu.ExternalEvent().record, npu.Stream(1))
