"""Rotary position embeddings."""

import torch
from torch import Tensor

from torch_npu._chips import rules
from torch_npu._chips.catalogue import Family
from torch_npu._ops.define import A2_A3, ALL_CHIPS, checks, operator, wide
from torch_npu._ops.define.gradients import Call, through
from torch_npu._ops.define.twins import HiddenWrites
from torch_npu._ops.npu.layers import kernels

_MROPE_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    """Each pair (a, b) of the last dimension becomes (-b, a). The inverse is its negative."""
    size = x.shape[-1]
    groups, apart = {"half": (1, size // 2), "quarter": (2, size // 4)}.get(mode, (size // 2, 1))
    a, b = x.unflatten(-1, (groups, 2, apart)).unbind(-2)
    return torch.stack([-b, a], -2).flatten(-3)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """The unrounded result. Values beyond the size of `cos` pass through."""
    size, whole = cos.shape[-1], x.shape[-1]
    checks.require(
        (0 < size < whole or size == whole) and size % (4 if mode == "quarter" else 2) == 0,
        f"{size} values cannot be rotated in {mode!r} mode in heads of size {whole}.",
    )
    head, tail = wide(x).split([size, whole - size], -1)
    head = (head * cos).add_(_quarter_turn(head, mode).mul_(sin))
    return head if size == whole else torch.cat([head, tail], -1)


def rotate_deinterleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """DeepSeek's form: even values move to the first half and odd ones to the second."""
    size = cos.shape[-1]
    return rotate(torch.cat([x[..., 0:size:2], x[..., 1:size:2], x[..., size:]], -1), cos, sin)


def rotate_by_table(name: str, x: Tensor, rows: Tensor, head_size: int, halves: bool) -> Tensor:
    """`rows` holds each token's cosines, then its sines. `x` holds whole heads for each token."""
    checks.require(
        head_size > 0 and x.dim() > 1 and x.shape[-1] % head_size == 0,
        f"{name} has shape {tuple(x.shape)}, but its last size must be a multiple of head_size, "
        f"which is {head_size}.",
    )
    checks.require(rows.shape[-1] % 2 == 0, "cos_sin_cache must have an even last size.")
    tokens = rows.shape[0]
    leading = [x.shape[:count].numel() for count in range(1, x.dim())]
    checks.require(
        tokens in leading, f"{name} has shape {tuple(x.shape)}, but there are {tokens} positions."
    )
    if tokens == 0:
        return x
    cos, sin = (
        torch.stack([part, part], -2 if halves else -1).flatten(-2)
        for part in rows[:, None].chunk(2, -1)
    )
    heads = x.reshape(tokens, -1, head_size)
    return rotate(heads, cos, sin, "half" if halves else "interleave").view(x.shape).to(x.dtype)


def look_up(cos_sin_cache: Tensor, positions: Tensor) -> Tensor:
    checks.require_rank("cos_sin_cache", cos_sin_cache, 2)
    checks.limit_dtype(checks.INDICES, positions=positions)
    checks.require_indices("positions", positions, 0, cos_sin_cache.shape[0])
    return cos_sin_cache[positions.long()]


@operator(
    "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, "
    "str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)",
    ALL_CHIPS,
    hidden_writes=HiddenWrites.returned(["query", "key"], new_results=0, at=0),
)
def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> None:
    """Rotate queries and keys in place, although the schema does not say that it writes.

        x[...] = x * cos + turn(x) * sin    for x in (query, key); turn makes (a, b) into (-b, a)

    Args:
        query, key: float16, bfloat16 or float32, not empty, with heads of size 64 or 128. They
            may differ in the number of heads.
        cos, sin: have their dtype and layout, one head, and a last size of 64 or 128. Values
            beyond that size pass through.
        layout: "BSND", its older name "BSH", or "TND". Only `generic` takes "SBND" and "BNSD",
            or tables with a batch of 1.
        rotary_mode: "half" pairs the two halves of a head. The 310P also takes "interleave", which
            pairs neighbours. Only `generic` takes "quarter": "half" within each half.

    Returns:
        `query` and `key`.

    Evidence: op-plugin's _op_plugin_docs.py and ApplyRotaryPosEmbNpuOpApi.cpp. The first allows
    only "half", but vllm-ascend's _310p/ops/rotary_embedding.py passes "interleave".
    """
    checks.require_choice("layout", layout, ("BSND", "BSH", "TND", "SBND", "BNSD"))
    checks.require_choice("rotary_mode", rotary_mode, ("half", "quarter", "interleave"))
    layout = "BSND" if layout == "BSH" else layout  # an older name for the same four dimensions
    checks.require_rank("query", query, len(layout))
    sizes = dict(zip(layout, query.shape, strict=True))
    checks.require_shape("key", key, list((sizes | {"N": None}).values()))
    table = sizes | {"N": 1, "D": None}
    shared = table | {"B": 1} if "B" in layout else table
    checks.require_shape("cos", cos, list(table.values()), list(shared.values()))
    checks.require_shape("sin", sin, cos.shape)
    checks.limit(
        checks.has_shape(cos, list(table.values())), "cos must have the batch size of query"
    )
    checks.limit_same_dtype(checks.FLOATS, query=query, key=key, cos=cos, sin=sin)
    checks.limit_choice("layout", layout, ("BSND", "TND"))
    modes = ["half", "interleave"] if rules.chip_is(Family.INFERENCE) else ["half"]
    checks.limit_choice("rotary_mode", rotary_mode, modes)
    checks.limit_choice("the last size of query", query.shape[-1], (64, 128))
    checks.limit_choice("the last size of cos", cos.shape[-1], (64, 128))
    checks.limit(query.numel() and key.numel(), "query and key must not be empty")
    rotated = [rotate(x, cos, sin, rotary_mode) for x in (query, key)]
    query.copy_(rotated[0])
    key.copy_(rotated[1])


@operator("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor", A2_A3)
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """DeepSeek's rope, which first moves the even values of a head before the odd ones.

        a, b = x[..., 0::2], x[..., 1::2]
        y = cat([a, b]) * cos + cat([-b, a]) * sin

    Args:
        x: (batch, heads, tokens, 64) in float16 or bfloat16.
        cos, sin: (batch, 1, tokens, 64) or (batch, 1, 1, 64), in that dtype.

    Returns:
        y, like `x`.

    Evidence: op-plugin's torch_npu-npu_interleave_rope.md.
    """
    checks.require_rank("x", x, 4)
    batch, _, tokens, size = x.shape
    checks.require_shape("cos", cos, (batch, 1, tokens, size), (batch, 1, 1, size))
    checks.require_shape("sin", sin, cos.shape)
    checks.limit_same_dtype(checks.HALVES, x=x, cos=cos, sin=sin)
    checks.limit_choice("the last size of x", size, [64])
    return rotate_deinterleaved(x, cos, sin).to(x.dtype)


@operator(
    "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
    "int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default') "
    "-> (Tensor, Tensor)",
    A2_A3,
)
def mrope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, head_size: int,
    mrope_section: list[int] | None, rotary_mode: str | None, cache_mode: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rope from a table, with one position for each token, or one on each of several axes.

        cos, sin = cos_sin_cache[positions].chunk(2, -1)
        (a, b) becomes (a * cos - b * sin, b * cos + a * sin)    for each pair in each head

    Args:
        positions: int32 or int64, (tokens,), or (axes, tokens) with `mrope_section`.
        query, key: (tokens, heads * head_size) in float16, bfloat16 or float32.
        cos_sin_cache: (positions, rotary size), in that dtype. The rest of a head passes through.
        head_size: like the rotary size, it takes a multiple of 64 bytes.
        mrope_section: how many frequencies each axis has: [16, 24, 24], [24, 20, 20], [8, 12, 12]
            or [16, 16, 16, 16]. None or zeros mean plain rope.
        rotary_mode: "half" pairs the two halves of the rotated part, and "interleave" neighbours.
        cache_mode: "default" gives each axis a run of frequencies. "interleave" deals the first
            `3 * mrope_section[1]` to three axes in turn, and the rest to the first.

    Returns:
        The rotated query and key.

    Differences: a position outside the table is an error. The chip would read other memory.

    Evidence: op-plugin's torch_npu-npu_mrope.md.
    """
    # Programs match on the vendor's wording of these two.
    checks.require(
        rotary_mode in (None, "half", "interleave"),
        f"rotary_mode only support half or interleave, not {rotary_mode!r}.",
    )
    checks.require(
        cache_mode in (None, "default", "interleave"),
        f"cache_mode only support default or interleave, not {cache_mode!r}.",
    )
    checks.require_rank("query", query, 2)
    checks.require_rank("key", key, 2)
    checks.limit_same_dtype(checks.FLOATS, query=query, key=key, cos_sin_cache=cos_sin_cache)
    rows = look_up(cos_sin_cache, positions)
    checks.limit_multiple("head_size", head_size, 64 // query.itemsize)
    checks.limit_multiple("the last size of cos_sin_cache", rows.shape[-1], 64 // query.itemsize)
    if mrope_section and any(mrope_section):
        checks.require_shape("positions", positions, (len(mrope_section), query.shape[0]))
        axes = _axis_of_each_frequency(mrope_section, rows.shape[-1], cache_mode == "interleave")
        index = torch.tensor(axes * 2, device=rows.device)
        rows = rows.gather(0, index.expand(1, *rows.shape[1:]))[0]
    else:
        checks.require_shape("without mrope_section, positions", positions, query.shape[:1])
    halves = rotary_mode != "interleave"
    return (
        rotate_by_table("query", query, rows, head_size, halves),
        rotate_by_table("key", key, rows, head_size, halves),
    )


def _axis_of_each_frequency(sections: list[int], rotary_size: int, interleaved: bool) -> list[int]:
    checks.require(
        min(sections) >= 0 and 2 * sum(sections) == rotary_size,
        f"mrope_section is {sections}, but it must add up to half the last size of cos_sin_cache, "
        f"{rotary_size}.",
    )
    checks.limit_choice("mrope_section", str(sections), list(map(str, _MROPE_SECTIONS)))
    if not interleaved:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    checks.require(len(sections) == 3, "cache_mode 'interleave' needs three sections.")
    return [i % 3 if i < 3 * sections[1] else 0 for i in range(sum(sections))]


def _coefficients(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Check the arguments. As on the chip, cos and sin are first rounded to x's dtype."""
    checks.require(
        mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {mode}.",
    )
    checks.require(
        x.dim() > 0 and x.shape[-1] % 2 == 0,
        f"self has shape {tuple(x.shape)}, but its last size must be even.",
    )
    checks.require_broadcast("r1", cos, x.shape)
    checks.require_shape("r1", cos, (*cos.shape[:-1], x.shape[-1]))
    checks.require_shape("r2", sin, cos.shape)
    checks.limit_dtype(checks.FLOATS, self=x, r1=cos, r2=sin)
    checks.limit_rank("self", x, 3, 4)
    checks.limit_rank("r1", cos, x.dim())
    checks.limit_range("the last size of self", x.shape[-1], 0, 895)
    return wide(cos.to(x.dtype)), wide(sin.to(x.dtype))


def _check_differentiable(call: Call) -> None:
    checks.require(call.rotate is None, "there is no backward pass when rotate is given.")


@operator(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', "
    "Tensor? rotate=None) -> Tensor",
    ALL_CHIPS,
    gradient=through("npu_rotary_mul_backward", "self r1 r2", check=_check_differentiable),
    planner=kernels.rotary_mul,
)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str, matrix: Tensor | None) -> Tensor:
    """The rotary position embedding, with a gradient for all three tensors.

        y = self * r1 + turn(self) * r2    where turn makes each pair (a, b) into (-b, a)

    Args:
        self: float16, bfloat16 or float32, with 3 or 4 dimensions and an even last size below 896.
        r1, r2: the cosines and sines. They have its rank and last size, broadcast to it, and are
            first rounded to its dtype.
        rotary_mode: "half" pairs the two halves of the last dimension. "interleave" pairs
            neighbours, and its 4-dimensional tables may vary along only one other dimension.
        rotate: a square matrix, which makes turn `self @ rotate`. There is then no gradient.

    Returns:
        y, like `self`.

    Differences: the chip limits the batch and the heads to 999. That is not checked, since a call
    does not name its layout.

    Evidence: op-plugin's torch_npu-npu_rotary_mul.md and RotaryMulKernelNpuOpApi.cpp.
    """
    cos, sin = _coefficients(x, cos, sin, mode)
    checks.require_shape("rotate", matrix, [x.shape[-1]] * 2)
    checks.limit_dtype(checks.FLOATS, rotate=matrix)
    checks.limit(
        mode == "half" or x.dim() != 4 or sum(bool(size != 1) for size in cos.shape[:-1]) <= 1,
        f"r1 has shape {tuple(cos.shape)}, but in interleave mode it must be 11SD, 1S1D or S11D",
    )
    if matrix is None:
        return rotate(x, cos, sin, mode).to(x.dtype)
    return (x * cos).addcmul_(wide(x) @ matrix.to(cos.dtype), sin).to(x.dtype)


@operator(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
    "str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    ALL_CHIPS,
    planner=kernels.rotary_mul_backward,
)
def rotary_mul_backward(
    dy: Tensor, x: Tensor, cos: Tensor, sin: Tensor, mode: str
) -> tuple[Tensor, ...]:
    """The gradients of `npu_rotary_mul`.

        dx = grad * r1 - turn(grad * r2)
        dr1, dr2 = grad * self, grad * turn(self)    summed to the shape of r1

    Args:
        grad: the gradient of y.
        self, r1, r2, rotary_mode: the forward call's.

    Returns:
        dx, dr1 and dr2, in the dtype of `self`.

    Evidence: op-plugin's RotaryMulBackwardKernelNpuOpApi.cpp.
    """
    cos, sin = _coefficients(x, cos, sin, mode)
    checks.require_shape("grad", dy, x.shape)
    dy = wide(dy)
    dx = dy * cos - _quarter_turn(dy * sin, mode)
    dcos, dsin = ((dy * factor).sum_to_size(cos.shape) for factor in (x, _quarter_turn(x, mode)))
    return dx.to(x.dtype), dcos.to(x.dtype), dsin.to(x.dtype)
