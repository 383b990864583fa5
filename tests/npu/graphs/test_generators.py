"""Generators' states in and around a capture."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from chips import chip
from npu.graphs.capturing import capture


def draw(generator=None):
    return torch.rand(4, device="npu", generator=generator)


def seeded(seed):
    return torch.Generator("npu").manual_seed(seed)


def assert_replays_match_eager_calls(function):
    torch.npu.manual_seed(3)
    expected = [[t.tolist() for t in function()] for _ in range(2)], draw().tolist()
    graph, results = capture(function)
    torch.npu.manual_seed(3)
    replays = [graph.replay() or [t.tolist() for t in results] for _ in range(2)]
    assert (replays, draw().tolist()) == expected


def test_a_graph_safe_state_is_shared_and_a_clone_is_not():
    generator = seeded(1)
    shared, cloned, other = generator.graphsafe_get_state(), generator.clone_state(), seeded(2)
    other.graphsafe_set_state(shared)
    first = draw(other)
    assert generator.get_offset() == shared.get_offset() > 0 == cloned.get_offset()
    assert torch.equal(draw(cloned), first)
    with pytest.raises(RuntimeError, match="Expected a NPU Generator"):
        generator.graphsafe_set_state(torch.Generator())


def test_a_state_that_is_restored_in_a_capture_is_restored_in_each_replay():
    def repeat():
        before, state = draw(), torch.npu.get_rng_state()
        first, _ = draw(), draw()
        torch.npu.set_rng_state(state)
        return before, first, draw()

    assert_replays_match_eager_calls(repeat)


def test_a_checkpoint_recomputes_the_same_numbers_in_a_graph():
    x = torch.ones(4, device="npu", requires_grad=True)

    def step():
        y = checkpoint(lambda x: x * draw(), x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    assert_replays_match_eager_calls(step)


def test_a_replay_draws_from_the_state_that_was_set_at_the_capture():
    default, side, twin = torch.npu.default_generators[0], seeded(5), seeded(5)
    own, graph = default.graphsafe_get_state(), torch.npu.NPUGraph()
    graph.register_generator_state(side)
    with torch.npu.graph(graph):
        default.graphsafe_set_state(side)
        result = draw()
        default.graphsafe_set_state(own)
    offset = default.get_offset()
    for _ in range(2):
        graph.replay()
        assert torch.equal(result, draw(twin))
    assert default.get_offset() == offset


def test_a_capture_refuses_another_seed():
    torch.npu.manual_seed(3)
    capture(lambda: torch.npu.manual_seed(3))
    with pytest.raises(RuntimeError, match="only if new seed is the same"):
        capture(lambda: torch.npu.manual_seed(4))
    with chip("generic"):
        capture(lambda: torch.npu.manual_seed(4))
    assert torch.npu.initial_seed() == 4
