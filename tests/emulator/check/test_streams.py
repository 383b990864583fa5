import pytest
import torch

from emulator.check.watching import assert_clean, only_finding


def rand(*shape, **options):
    return torch.rand(*shape, **options, device="npu")


def wait_through_a_third(side):
    third = torch.npu.Stream()
    third.wait_stream(torch.npu.current_stream())
    side.wait_stream(third)


def read_on_the_side(order):
    side = torch.npu.Stream()
    x = rand(4)
    order(side)
    with torch.npu.stream(side):
        x.sin()  # here


@pytest.mark.parametrize(
    "order",
    [
        lambda side: side.wait_stream(torch.npu.current_stream()),
        lambda side: side.wait_event(torch.npu.current_stream().record_event()),
        lambda side: torch.npu.current_stream().record_event().synchronize(),
        lambda side: torch.npu.current_stream().synchronize(),
        lambda side: torch.npu.synchronize(),
        lambda side: torch.accelerator.synchronize(),
        lambda side: torch.npu.empty_cache(),
        lambda side: rand(1).item(),
        lambda side: rand(1).cpu(),
        wait_through_a_third,
    ],
)
def test_any_wait_will_do(order):
    assert_clean(read_on_the_side, order)


@pytest.mark.parametrize(
    "order",
    [
        lambda side: None,
        lambda side: torch.npu.current_stream().wait_stream(side),
        lambda side: side.synchronize(),
        lambda side: torch.npu.synchronize(1),
    ],
)
def test_a_missing_or_wrong_wait(order):
    assert "aten::uniform_" in only_finding(read_on_the_side, "stream", "aten::sin", order).message


def test_an_event_covers_only_earlier_work():
    def program():
        side, event = torch.npu.Stream(), torch.npu.current_stream().record_event()
        x = rand(4)
        side.wait_event(event)
        with torch.npu.stream(side):
            x.sin()  # here

    only_finding(program, "stream", "aten::sin")


def test_overwriting_what_another_stream_reads():
    def program(function):
        x = torch.ones(4).npu()
        with torch.npu.stream(torch.npu.Stream()):
            x.sin()
        function(x)  # here

    only_finding(program, "stream", "aten::neg_", torch.neg_)
    assert_clean(program, torch.neg)


def test_streams_may_share_out_a_tensor():
    def program(parts):
        x = torch.ones(4, 4).npu()
        for part in parts(x):
            with torch.npu.stream(torch.npu.Stream()):
                part.add_(1)  # here

    assert_clean(program, lambda x: x.chunk(2))
    assert_clean(program, lambda x: x.chunk(2, 1))
    only_finding(program, "stream", "aten::add_", lambda x: (x[:3], x[2:]))


def test_prefetching_needs_a_wait_unless_it_blocks():
    def program(non_blocking):
        batch = torch.ones(4).pin_memory()
        with torch.npu.stream(torch.npu.Stream()):
            batch = batch.to("npu", non_blocking=non_blocking)
        batch.sum()  # here

    only_finding(program, "stream", "aten::sum", True)
    assert_clean(program, False)


def test_autograd_and_copies_between_devices_order_their_own_work():
    def program():
        x, side = rand(4, requires_grad=True), torch.npu.Stream()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x.sin()
        torch.npu.current_stream().wait_stream(side)
        y.to("npu:1").cos().sum().backward()
        x.grad.sum()

    assert_clean(program)


def test_record_stream_touches_no_values():
    def program():
        with torch.npu.stream(torch.npu.Stream()):
            x = rand(4)
        x.record_stream(torch.npu.default_stream())

    assert_clean(program)


def test_a_captured_call_races_only_within_its_graph():
    def program(joins):
        x, y, graph = rand(4), rand(4), torch.npu.NPUGraph()
        capturing, side = torch.npu.Stream(), torch.npu.Stream()
        with torch.npu.stream(capturing):
            graph.capture_begin()
            side.wait_stream(capturing)
            with torch.npu.stream(side):
                y.copy_(x)
            if joins:
                capturing.wait_stream(side)
            y.sin()  # here
            capturing.wait_stream(side)
            graph.capture_end()
        graph.replay()
        y.cpu()

    assert_clean(program, True)
    only_finding(program, "stream", "aten::sin", False)
