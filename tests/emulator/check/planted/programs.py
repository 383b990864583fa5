"""Programs whose result depends on uninitialised memory, and sound ones that look like them.

Each returns what the test then takes to the host. A twin program takes the function that allocates,
or the number of rows to fill, so that one text serves as both.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import torch_npu
from emulator.check.planted.tensors import (
    empty,
    filled_by_rows,
    gradient,
    half_filled,
    in_nz,
    ints,
    rand,
    saved_and_loaded,
    zeros,
)

FAULTY, SOUND = {}, {}


def twins(faulty, sound):
    """The program is faulty with one argument, and sound with the other."""

    def register(program):
        FAULTY[program.__name__] = functools.partial(program, faulty)
        SOUND[program.__name__] = functools.partial(program, sound)

    return register


@twins(empty, zeros)
def an_index(allocate):
    return rand(8, 4)[allocate(3, dtype=torch.int64)]


@twins(empty, zeros)
def a_length_that_is_compared(allocate):
    return allocate(3, dtype=torch.int32) > 5


@twins(empty, zeros)
def a_mask(allocate):
    return rand(4).masked_fill(allocate(4, dtype=torch.bool), 0)


@twins(empty, zeros)
def sampling(allocate):
    return torch.multinomial(allocate(4, 16).softmax(1), 4)


@twins(1, 0)
def a_product_that_adds_to_its_buffer(beta):
    return empty(2, 2).addmm_(rand(2, 3), rand(3, 2), beta=beta)


@twins((0, 1, 1, 3), (0, 2, 1, 3))
def a_scatter_that_misses_a_row(rows):
    return empty(4, 2).index_copy_(0, ints(*rows).long(), zeros(4, 2))


@twins(empty, zeros)
def running_statistics(allocate):
    mean, variance = allocate(3), rand(3)
    F.batch_norm(rand(4, 3), mean, variance, training=True)
    return F.batch_norm(rand(4, 3), mean, variance)


@twins(torch.empty_like, torch.zeros_like)
def a_custom_gradient_that_fills_half(allocate):
    class FirstHalf(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            result = allocate(grad)
            result[:2] = grad[:2]
            return result

    return gradient(FirstHalf.apply, rand(4, 16))


library = torch.library.Library("planted", "FRAGMENT")
library.define("filled(Tensor like, int rows) -> Tensor")
library.impl(
    "filled", lambda like, rows: filled_by_rows(lambda: like.new_empty(4, 2), rows), "PrivateUse1"
)
library.define("clear(Tensor(a!) x) -> ()")
library.impl("clear", lambda x: (x.zero_(), None)[1], "CPU")


@twins(3, 4)
def inside_a_custom_operator(rows):
    return torch.ops.planted.filled(rand(1), rows)


@twins(6, 5)
def a_static_cache(length):
    key, value = empty(1, 2, 16, 8), empty(1, 2, 16, 8)
    for cache in (key, value):
        cache[:, :, :4] = rand(1, 2, 4, 8)
        cache.index_copy_(2, ints(4).long(), rand(1, 2, 1, 8))
    return F.scaled_dot_product_attention(
        rand(1, 2, 1, 8), key[:, :, :length], value[:, :, :length]
    )


@twins(empty, zeros)
def a_cache_whose_padding_is_only_masked(allocate):
    """A weight of zero does not hide a NaN."""
    cache = allocate(1, 2, 16, 8)
    cache[:, :, :4] = rand(1, 2, 4, 8)
    mask = torch.arange(16, device="npu")[None] < 4
    return F.scaled_dot_product_attention(rand(1, 2, 1, 8), cache, cache, mask)


@twins([5, 4], [5, 3])
def a_padded_cache_with_lengths(lengths):
    cache = empty(2, 2, 16, 64, dtype=torch.half)
    cache[0, :, :5], cache[1, :, :3] = 1, 2
    return torch_npu.npu_fused_infer_attention_score(
        rand(2, 2, 1, 64).half(), cache, cache, num_heads=2, input_layout="BNSD",
        actual_seq_lengths_kv=lengths,
    )[0]  # fmt: skip


def paged(allocate, length):
    """Five tokens go to the third block. The block table's padding has no values either."""
    key, value = allocate(), allocate()
    tokens = rand(5, 2, 16).half()
    torch_npu._npu_reshape_and_cache(tokens, tokens, key, value, ints(*range(32, 37)))
    table, out = empty(1, 3, dtype=torch.int32), empty(1, 2, 16, dtype=torch.half)
    table[0, 0] = 2
    lengths = torch.tensor([length], dtype=torch.int32)
    torch_npu._npu_paged_attention(
        rand(1, 2, 16).half(), key, value, 2, 2, 0.25, table, lengths, out
    )
    return out


@twins(6, 5)
def a_paged_cache(length):
    return paged(lambda: empty(4, 16, 2, 16, dtype=torch.half), length)


@twins(6, 5)
def a_paged_cache_in_nz(length):
    return paged(lambda: in_nz(empty(4, 2, 16, 16, dtype=torch.half)), length)


def chosen_by_mask():
    x, valid = half_filled(4, 3), torch.arange(4, device="npu") < 2
    return torch.cat([x[valid], x.masked_fill(~valid[:, None], 0), x.where(valid[:, None], 0.0)])


def masked_scores():
    hidden = torch.arange(4, device="npu") >= 2
    return (rand(3, 8) @ half_filled(4, 8).T).masked_fill(hidden, -torch.inf).softmax(-1)


def cleared_by_another_library():
    torch.ops.planted.clear(x := empty(4, dtype=torch.int32))
    return x


def cleared_through_an_alias():
    torch_npu._core.native.engine_alias(x := empty(4, dtype=torch.int32)).zero_()
    return x


def a_graph_with_an_empty_input():
    x, graph = empty(4, dtype=torch.int32), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x * 2
    x.zero_()
    graph.replay()
    return y


def loaded_after_to_empty():
    def build(device):
        return nn.Sequential(nn.Linear(4, 4, device=device), nn.BatchNorm1d(4, device=device))

    model = build("meta").to_empty(device="npu")
    model.load_state_dict(saved_and_loaded(build("npu").state_dict()))
    return model.eval()(rand(2, 4))


SOUND |= {
    "a move to meta": lambda: empty(4).to("meta").numel(),
    "a copy to meta": lambda: torch.empty(4, device="meta").copy_(empty(4)).numel(),
    "a module's move to meta": lambda: len(
        nn.Embedding(4, 2).to_empty(device="npu").to("meta").weight
    ),
    "sizes alone": lambda: sum(empty(4, 2).sum(0).shape) + torch_npu.get_npu_format(empty(2)),
    "what resize_ keeps": lambda: rand(4).resize_(64)[:4],
    "a resize_ that shrinks": lambda: rand(64).resize_(4),
    "a storage's copy": lambda: empty(0).set_(zeros(4).untyped_storage().clone()),
    "a lazy module": lambda: nn.LazyLinear(3, device="npu")(rand(2, 4)),
    "an orthogonal start": lambda: nn.init.orthogonal_(empty(4, 4)),
    "a truncated normal start": lambda: nn.init.trunc_normal_(empty(4, 4)),
    "an identity": lambda: nn.init.eye_(empty(4, 4)),
    "a fill through an expanded view": lambda: empty(4)[:2].expand(3, 2).fill_(1),
    "a foreach copy": lambda: torch._foreach_copy_([empty(2), empty(3)], [rand(2), rand(3)])[1],
    "a triangle": lambda: empty(4, 4).fill_diagonal_(1).triu_().tril_(),
    "nan_to_num and a zero weight": lambda: empty(4).nan_to_num().clamp(-1, 1) * 0,
    "a comparison that is overruled": lambda: (empty(4, dtype=torch.int32) > 5) & (rand(4) < 0),
    "a recurrent layer": lambda: nn.LSTM(4, 4, device="npu")(rand(3, 2, 4))[0],
}
SOUND |= {
    program.__name__: program
    for program in (
        chosen_by_mask,
        masked_scores,
        cleared_by_another_library,
        cleared_through_an_alias,
        a_graph_with_an_empty_input,
        loaded_after_to_empty,
    )
}
