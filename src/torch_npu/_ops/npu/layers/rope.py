"""Rotary position embeddings for inference."""

import torch
from torch import Tensor

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.precision import wide
from torch_npu._ops.define.registry import operator

_MROPE_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """The unrounded result. Values beyond the size of `cos` pass through."""
    size = cos.shape[-1]
    groups = {"half": 1, "quarter": 2, "interleave": size // 2}[mode]
    checks.require(
        0 < size <= x.shape[-1] and size % (2 * max(groups, 1)) == 0,
        f"{size} values cannot be rotated in {mode!r} mode in heads of size {x.shape[-1]}.",
    )
    x = wide(x)
    head = x[..., :size]
    first, second = head.unflatten(-1, (groups, 2, size // groups // 2)).unbind(-2)
    partners = torch.stack([-second, first], -2).flatten(-3)
    return torch.cat([head * cos + partners * sin, x[..., size:]], -1)


def rotate_deinterleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """DeepSeek's form: even values move to the first half and odd ones to the second."""
    return rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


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


@variants.operator_with_hidden_writes(
    "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, "
    "str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)",
    written=["query", "key"],
    new_results=0,
    results=lambda arguments: (arguments["query"], arguments["key"]),
)
def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> None:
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
    checks.limit_choice("rotary_mode", rotary_mode, ["half"])
    checks.limit_choice("the last size of query", query.shape[-1], (64, 128))
    checks.limit_choice("the last size of cos", cos.shape[-1], (64, 128))
    checks.limit(query.numel() and key.numel(), "query and key must not be empty")
    rotated = [rotate(x, cos, sin, rotary_mode) for x in (query, key)]
    query.copy_(rotated[0])
    key.copy_(rotated[1])


@operator("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor")
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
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
    "-> (Tensor, Tensor)"
)
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None,
    rotary_mode: str | None,
    cache_mode: str | None,
) -> tuple[Tensor, Tensor]:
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
