"""Programs whose result depends on uninitialised memory, and sound ones that look like them.

Each returns what the test then takes to the host. A twin program takes the function that allocates,
or the number of rows to fill, so that one text serves as both.
"""

import copy
import functools
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu
from torch_npu import Format

FAULTY, SOUND = {}, {}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="npu")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


def rand(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, device="npu")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def half_filled(*shape, dtype=torch.float32):
    """The first half of the rows have values."""
    x = empty(*shape, dtype=dtype)
    x[: len(x) // 2] = 1
    return x


def twins(faulty, sound):
    """The program is faulty with one argument, and sound with the other."""

    def register(program):
        FAULTY[program.__name__] = functools.partial(program, faulty)
        SOUND[program.__name__] = functools.partial(program, sound)

    return register


def raw_storage():
    return empty(0).set_(torch.UntypedStorage(64, device="npu")).view(4, 4)


def regrown_storage():
    """As FSDP frees a parameter, and brings it back."""
    x = zeros(4, 4)
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(64)
    return x


def formatted(format, *shape):
    return torch_npu.empty_with_format(shape, device="npu", acl_format=format)


SOURCES = {
    "empty": lambda: empty(4, 4),
    "empty_like": lambda: torch.empty_like(rand(4, 4)),
    "empty_like, from the host": lambda: torch.empty_like(torch.ones(4, 4), device="npu"),
    "empty_strided": lambda: torch.empty_strided((4, 4), (1, 4), device="npu"),
    "empty_strided, with gaps": lambda: torch.empty_strided((4, 4), (10, 2), device="npu"),
    "empty_permuted": lambda: torch.empty_permuted((4, 4), (1, 0), device="npu"),
    "empty, with out": lambda: torch.empty(4, 4, out=zeros(0)),
    "new_empty": lambda: rand(1).new_empty(4, 4),
    "new_empty_strided": lambda: rand(1).new_empty_strided((4, 4), (1, 4)),
    "new": lambda: rand(1).new(4, 4),
    "FloatTensor": lambda: torch.npu.FloatTensor(4, 4),
    "resize_": lambda: zeros(2).resize_(4, 4),
    "resize_ of a smaller empty": lambda: empty(15).resize_(16)[:12].view(4, 3),
    "resize_as_": lambda: zeros(0).resize_as_(rand(4, 4)),
    "a raw storage": raw_storage,
    "a regrown storage": regrown_storage,
    "bytes seen as floats": lambda: empty(64, dtype=torch.uint8).view(torch.float32).view(4, 4),
    "empty_with_format, ND": lambda: formatted(Format.ND, 4, 4),
    "empty_with_format, NZ": lambda: formatted(Format.FRACTAL_NZ, 4, 20),
    "empty_with_format, NC1HWC0": lambda: formatted(Format.NC1HWC0, 4, 3, 2, 2),
    "empty_like, NZ": lambda: torch.empty_like(torch_npu.npu_format_cast(rand(4, 4), 29)),
    "to_empty": lambda: nn.Linear(4, 4, device="meta").to_empty(device="npu").weight.data,
    "skip_init": lambda: nn.utils.skip_init(nn.Linear, 4, 4, device="npu").weight.data,
    "bfloat16": lambda: empty(4, 4, dtype=torch.bfloat16),
    "int8": lambda: empty(4, 4, dtype=torch.int8),
    "complex128": lambda: empty(4, 4, dtype=torch.complex128),
    "float8": lambda: empty(4, 4, dtype=torch.float8_e4m3fn),
}


def filled_by_rows(source, rows):
    x = source()
    for row in range(rows):
        x[row] = torch.ones(x.shape[1:]).to(x.dtype)
    return x.clone()


for name, source in SOURCES.items():
    FAULTY[f"source: {name}"] = functools.partial(filled_by_rows, source, 2)
    SOUND[f"source: {name}"] = functools.partial(filled_by_rows, source, 4)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def attended(x, **options):
    keys = rand(1, 1, 8, 16)
    return F.scaled_dot_product_attention(x[None, None], keys, keys, **options)[0, 0]


def fused_attention(x, **options):
    q, keys = x.half()[None, None], rand(1, 1, 8, 16).half()
    return torch_npu.npu_fusion_attention(q, keys, keys, 1, "BNSD", **options)[0][0, 0]


def rotated(x):
    angles = rand(1, 4, 1, 16)
    return torch_npu.npu_rotary_mul(x.view(1, 4, 1, 16), angles.cos(), angles.sin()).view(4, 16)


def through_foreach(x):
    targets = [zeros(2), zeros(4, 16)]
    torch._foreach_add_(targets, [rand(2), x])
    return targets[1]


def in_nz(x):
    return torch_npu.npu_format_cast(x, Format.FRACTAL_NZ)


def gradient(function, x):
    leaf = rand(4, 16).requires_grad_()
    function(leaf).backward(x)
    return leaf.grad


def stepped(optimizer, x, **options):
    weight = nn.Parameter(rand(4, 16))
    weight.grad = x
    optimizer([weight], lr=0.1, **options).step()
    return weight.data


def on_a_side_stream(x):
    stream = torch.npu.Stream()
    stream.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(stream):
        y = x + 1
    stream.synchronize()
    return y


# Each keeps the rows of a (4, 16) tensor apart, so the first two stay sound.
TRAILS = {
    "attention": attended,
    "attention, with a mask": lambda x: attended(x, attn_mask=rand(4, 8) < 2),
    "attention, with dropout": lambda x: attended(x, dropout_p=0.1),
    "fused attention": fused_attention,
    "fused attention, with dropout": lambda x: fused_attention(x, keep_prob=0.9),
    "dropout": lambda x: F.dropout(x, 0.2),
    "dropout, in place": lambda x: F.dropout(x, 0.2, inplace=True),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.2, training=True),
    "the vendor's dropout": lambda x: torch_npu._npu_dropout(x, 0.2)[0],
    "a random draw's mean": lambda x: torch.normal(x, 1.0),
    "rrelu, in place": lambda x: F.rrelu_(x, training=True),
    "rms norm": lambda x: torch_npu.npu_rms_norm(x, rand(16))[0],
    "add and rms norm": lambda x: torch_npu.npu_add_rms_norm(rand(4, 16), x, rand(16))[0],
    "swiglu": torch_npu.npu_swiglu,
    "rotary": rotated,
    "quantisation": lambda x: torch_npu.npu_dynamic_quant(x.half())[1],
    "layer norm": lambda x: F.layer_norm(x, [16]),
    "linear": lambda x: F.linear(x.half(), rand(8, 16).half()),
    "convolution": lambda x: F.conv2d(x.view(4, 1, 4, 4), rand(2, 1, 3, 3)),
    "views": lambda x: x.t().unsqueeze(0).expand(2, 16, 4).permute(2, 0, 1)[:, :, ::3],
    "unfold": lambda x: x.unfold(1, 4, 2) * 2,
    "a copying reshape": lambda x: x.t().reshape(-1).view(16, 4).t(),
    "bits": lambda x: x.view(torch.int32) >> 3,
    "casts": lambda x: x.half().bfloat16().float(),
    "copy_": lambda x: zeros(4, 32)[:, ::2].copy_(x),
    "deepcopy": copy.deepcopy,
    "cat and stack": lambda x: torch.stack([torch.cat([x, rand(4, 2)], 1), rand(4, 18)], 1),
    "padding": lambda x: F.pad(x, (1, 1)),
    "in place": lambda x: rand(4, 16).addcmul_(x, rand(4, 16)),
    "out": lambda x: torch.mul(x, 2, out=zeros(4, 16)),
    "out, resized": lambda x: torch.mm(x, rand(16, 2), out=empty(0)),
    "out, within its storage": lambda x: torch.exp(x, out=empty(80)[:0]),
    "index_add_": lambda x: zeros(4, 16).index_add_(0, ints(1, 0, 3, 2), x),
    "foreach": lambda x: torch._foreach_mul([rand(2), x], 2.0)[1],
    "foreach, in place": through_foreach,
    "a complex factor": lambda x: torch.view_as_real(torch.complex(x, x).mul_(2j)),
    "a comparison that NaN fails too": lambda x: x < 0,
    "argmax": lambda x: x.argmax(1),
    "argsort": lambda x: x.argsort(dim=1, stable=True),
    "a format cast": lambda x: torch_npu.npu_format_cast(in_nz(x) + 1, Format.ND),
    "a format cast, in place": lambda x: torch_npu.npu_format_cast_(x, Format.FRACTAL_NZ),
    "a product in NZ": lambda x: in_nz(x) @ in_nz(rand(16, 16)),
    "a gradient": lambda x: gradient(torch.sin, x),
    "a saved factor": lambda x: gradient(lambda leaf: leaf * x, rand(4, 16)),
    "a fused gradient": lambda x: gradient(lambda t: torch_npu.npu_rms_norm(t, rand(16))[0], x),
    "attention's gradient": lambda x: gradient(attended, x),
    "dropout's gradient": lambda x: gradient(F.dropout, x),
    "a recomputed gradient": lambda x: gradient(
        lambda leaf: checkpoint(torch.tanh, leaf, use_reentrant=False), x
    ),
    "AdamW": lambda x: stepped(torch.optim.AdamW, x, foreach=True),
    "the vendor's SGD": lambda x: stepped(torch_npu.optim.NpuFusedSGD, x),
    "a second stream": on_a_side_stream,
}


def trailed(trail, rows):
    return trail(half_filled(4, 16))[:rows]


for name, trail in TRAILS.items():
    FAULTY[f"trail: {name}"] = functools.partial(trailed, trail, 4)
    SOUND[f"trail: {name}"] = functools.partial(trailed, trail, 2)

EXITS = {
    "item": lambda x: x[0].item(),
    "a branch": lambda x: bool(x[0] > 1),
    "tolist": lambda x: x.tolist(),
    "printing": repr,
    "equal": lambda x: torch.equal(x, zeros(4)),
    "a count": lambda x: len((x > 1).nonzero()),
    "a host buffer": lambda x: torch.zeros(4).copy_(x),
    "a checkpoint": saved_and_loaded,
}
for name, leave in EXITS.items():
    FAULTY[f"exit: {name}"] = lambda leave=leave: leave(empty(4))
    SOUND[f"exit: {name}"] = lambda leave=leave: leave(empty(4).zero_())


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
