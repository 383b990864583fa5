"""Each source of uninitialised memory, each trail that carries it, and each exit to the host.

Each gives a faulty program and a sound one, which return what the test then takes to the host.
"""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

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
from torch_npu import Format

FAULTY, SOUND = {}, {}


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


for name, source in SOURCES.items():
    FAULTY[f"source: {name}"] = functools.partial(filled_by_rows, source, 2)
    SOUND[f"source: {name}"] = functools.partial(filled_by_rows, source, 4)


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
