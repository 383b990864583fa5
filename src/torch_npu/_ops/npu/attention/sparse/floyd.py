"""Attention over pairs: the pair (i, k) attends to the paths i, j, k through every j.

No two queries share their keys, so the core does not serve.
"""

import torch
from torch import Tensor

from torch_npu._ops.define import A2_A3, checks, operator, wide
from torch_npu._ops.define.gradients import named, through
from torch_npu._ops.npu.attention.layouts import COPIES

_INPUTS = "query_ik key_ij value_ij key_jk value_jk"
_TENSORS = ", ".join(f"Tensor {name}" for name in _INPUTS.split())
_OPTIONS = "*, Tensor? atten_mask=None, float scale_value=1."


def _checked(inputs: tuple[Tensor, ...], mask: Tensor | None) -> list[Tensor]:
    tensors = named(_INPUTS, inputs)
    checks.require_rank("query_ik", inputs[0], 5)
    checks.require_rank("key_ij", inputs[1], 5)
    (b, h, i, k, d), j = inputs[0].shape, inputs[1].shape[3]
    for name in _INPUTS.split()[1:]:
        checks.require_shape(
            name, tensors[name], (b, h, i, j, d) if "ij" in name else (b, h, j, k, d)
        )
    checks.require_shape("atten_mask", mask, (b, 1, i, 1, j))
    checks.limit_same_dtype(checks.HALVES, **tensors)
    checks.limit_dtype([torch.bool, torch.uint8], atten_mask=mask)
    checks.limit_range("the number of heads", h, 1, 256)
    checks.limit_multiple("query_ik.shape[2]", i, 16)
    checks.limit_multiple("query_ik.shape[3]", k, 128)
    checks.limit_multiple("key_ij.shape[3]", j, 128)
    checks.limit_choice("the width of a head", d, (32, 64, 128))
    return [wide(tensor) for tensor in inputs]


def _match(ik: Tensor, ij: Tensor, jk: Tensor) -> Tensor:
    """A number for each path, indexed (i, k, j)."""
    return ik @ ij.mT + torch.einsum("bhikd,bhjkd->bhikj", ik, jk)


def _mix(paths: Tensor, ij: Tensor, jk: Tensor) -> Tensor:
    return paths @ ij + torch.einsum("bhikj,bhjkd->bhikd", paths, jk)


def _spread(paths: Tensor, ik: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the last two arguments of `_match` or `_mix`."""
    return paths.mT @ ik, torch.einsum("bhikj,bhikd->bhjkd", paths, ik)


def _scores(q: Tensor, k_ij: Tensor, k_jk: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _match(q, k_ij, k_jk).mul_(scale)
    return (
        scores if mask is None else scores.masked_fill_(mask.bool(), torch.finfo(torch.float32).min)
    )


@operator(
    f"npu_fused_floyd_attention({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    A2_A3,
    gradient=through(
        "npu_fused_floyd_attention_backward", _INPUTS, outputs=[2], softmax_max=0, softmax_sum=1,
        attention_out=2,
    ),
)  # fmt: skip
def floyd_attention(
    q: Tensor, k_ij: Tensor, v_ij: Tensor, k_jk: Tensor, v_jk: Tensor, mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Attention of each pair (i, k) to the paths through every j.

        scores[i, k, j] = query_ik[i, k] . (key_ij[i, j] + key_jk[j, k]) * scale_value
        out[i, k] = sum over j of softmax(scores)[i, k, j] * (value_ij[i, j] + value_jk[j, k])

    Args:
        query_ik: float16 or bfloat16 (B, H, I, K, D). I is a multiple of 16, K and J are multiples
            of 128, D is 32, 64 or 128, and H is at most 256.
        key_ij, value_ij: (B, H, I, J, D).
        key_jk, value_jk: (B, H, J, K, D).
        atten_mask: bool or uint8 (B, 1, I, 1, J). True hides a path.
        scale_value: multiplies the scores.

    Returns:
        softmax_max and softmax_sum, as (B, H, I, K, 8), and out.

    Differences: all the scores are held at once.

    Evidence: op-plugin's torch_npu-npu_fused_floyd_attention.md.
    """
    dtype = q.dtype
    q, k_ij, v_ij, k_jk, v_jk = _checked((q, k_ij, v_ij, k_jk, v_jk), mask)
    scores = _scores(q, k_ij, k_jk, mask, scale)
    maximum = scores.amax(-1, keepdim=True)
    total = scores.sub_(maximum).exp_().sum(-1, keepdim=True)
    out = (_mix(scores, v_ij, v_jk) / total).to(dtype)
    return *(statistic.expand(*q.shape[:4], COPIES) for statistic in (maximum, total)), out


@operator(
    f"npu_fused_floyd_attention_backward(Tensor grad_output, {_TENSORS}, Tensor attention_out, "
    f"Tensor softmax_max, Tensor softmax_sum, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    A2_A3,
)
def floyd_attention_backward(
    dout: Tensor, q: Tensor, k_ij: Tensor, v_ij: Tensor, k_jk: Tensor, v_jk: Tensor, out: Tensor,
    maximum: Tensor, total: Tensor, mask: Tensor | None, scale: float,
) -> list[Tensor]:  # fmt: skip
    """The backward pass of `npu_fused_floyd_attention`.

        dscores = softmax(scores) * grad_output . (value_ij + value_jk - attention_out)

    Args:
        grad_output: the gradient of its result.
        query_ik, key_ij, value_ij, key_jk, value_jk, atten_mask, scale_value: its arguments.
        attention_out, softmax_max, softmax_sum: its results.

    Returns:
        The gradients of its five tensors.

    Evidence: op-plugin's op_plugin_functions.yaml.
    """
    inputs = q, k_ij, v_ij, k_jk, v_jk
    q, k_ij, v_ij, k_jk, v_jk = _checked(inputs, mask)
    checks.require_shapes(q.shape, grad_output=dout, attention_out=out)
    checks.require_shape("softmax_max", maximum, (*q.shape[:4], COPIES))
    checks.require_shape("softmax_sum", total, maximum.shape)
    dout = wide(dout)
    weights = _scores(q, k_ij, k_jk, mask, scale).sub_(maximum[..., :1]).exp_().div_(total[..., :1])
    dscores = (
        _match(dout, v_ij, v_jk).sub_((dout * out).sum(-1, keepdim=True)).mul_(weights * scale)
    )
    (dk_ij, dk_jk), (dv_ij, dv_jk) = _spread(dscores, q), _spread(weights, dout)
    grads = _mix(dscores, k_ij, k_jk), dk_ij, dv_ij, dk_jk, dv_jk
    return [grad.to(tensor.dtype) for grad, tensor in zip(grads, inputs, strict=True)]
