"""The three versions of `npu_fusion_attention`, and their backward operators."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException

from torch_npu._ops.define import checks, variants
from torch_npu._ops.define.gradients import Call, Gradient, named
from torch_npu._ops.define.registry import OPERATORS, Function, operator
from torch_npu._ops.npu.attention.fusion.passes import FusionAttention
from torch_npu._ops.npu.dropout_masks import draw_seed_and_offset

_QKV = "Tensor query, Tensor key, Tensor value"
_LAYOUT = "int head_num, str input_layout"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = (
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    "Tensor? attention_in=None"
)
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_WINDOW = (
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0"
)
_WINDOW_V2 = _WINDOW.replace("tockens", "tokens")
_MODE = "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False"
_LENGTHS = f"int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, {_MODE}"
_LENGTHS_V3 = (
    f"SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, {_MODE}"
)
_ALIBI = "int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None"
_SINK = 'str softmax_layout="", Tensor? sink=None'
_DRAW = "int seed=0, int offset=0"
_FORWARD_END = (
    f"{_SINK}, Tensor? dropout_mask=None, {_DRAW})"
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
_BACKWARD_START = f"{_QKV}, Tensor dy, {_LAYOUT}, *, {_MASKS}, {_SAVED}"
_FORWARD_V3 = f"{_QKV}, {_LAYOUT}, {_MASKS}, float scale=1., {_WINDOW}, {_LENGTHS_V3}, {_SINK}"
_BACKWARD_V3 = (
    f"{_BACKWARD_START}, float scale_value=1., {_WINDOW}, Tensor? seed=None, Tensor? offset=None, "
    f"{_LENGTHS_V3}, {_SINK}"
)
_FIVE_TENSORS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
_HOST_LENGTHS = ["actual_seq_qlen", "actual_seq_kvlen"]

_NEW_NAMES = {"pre_tockens": "pre_tokens", "next_tockens": "next_tokens", "scale_value": "scale"}
# Settings for the chip's scheduling and precision, a reserved tensor, a known count, scratch space.
_WITHOUT_EFFECT = {
    "inner_precise",
    "gen_mask_parallel",
    "sync",
    "softmax_in",
    "numels",
    "workspace",
}
_GRADIENTS = "query key value pse sink"
_GRADIENTS_V2 = "query key value pse query_rope key_rope sink"
_MISSING = (
    "separate softmax_max and softmax_sum for plain and causal attention beyond 1024 by 1024 "
    "scores, where they are the log-sum-exp and 1"
)


def _attention(arguments: dict[str, Any]) -> FusionAttention:
    fields = {_NEW_NAMES.get(n, n): v for n, v in arguments.items() if n not in _WITHOUT_EFFECT}
    for name in *_HOST_LENGTHS, "seed", "offset":
        if isinstance(tensor := fields.get(name), Tensor):
            checks.require(tensor.dtype in checks.INDICES, f"{name} must hold integers.")
            if checks.has_values(tensor):
                fields[name] = tensor.flatten().tolist() if name in _HOST_LENGTHS else tensor.item()
            else:
                fields[name], fields["lengths_are_known"] = None, False
    return FusionAttention(**fields)


def _run_forward(attention: FusionAttention) -> tuple[Tensor, ...]:
    draws = attention.keep_prob < 1 and attention.dropout_mask is None and not attention.seed
    if draws and checks.has_values(attention.query):
        attention.seed, attention.offset = draw_seed_and_offset()
    return *attention.forward(), attention.query.new_empty(0)


def _run_backward(names: str, arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    saved = [arguments.pop(name) for name in ("dy", "attention_in", "softmax_max", "softmax_sum")]
    checks.require(
        all(tensor is not None for tensor in saved),
        "attention_in, softmax_max and softmax_sum are required: they are the forward results.",
    )
    checks.require(
        arguments["keep_prob"] == 1 or all(arguments[n] is not None for n in ("seed", "offset")),
        "with dropout, seed and offset are required: they are results of the forward pass.",
    )
    grads = _attention(arguments).backward(*saved)
    if grads["sink"] is None:
        grads["sink"] = saved[0].new_empty(0, dtype=torch.float32)
    return tuple(grads[name] for name in names.split())


def _gradient(backward: str, names: str, call: Call, dy: Tensor) -> dict[str, Tensor]:
    op, (out, maximum, total, _, seed, offset, *_) = OPERATORS[f"npu::{backward}"], call.results
    arguments = {name: value for name, value in vars(call).items() if name in op.defaults}
    arguments |= {"attention_in": out, "softmax_max": maximum, "softmax_sum": total}
    arguments |= {"dy": dy, "scale_value": call.scale, "seed": seed, "offset": offset}
    return named(names, op.overload(**arguments))


def _through(backward: str, names: str) -> Gradient:
    return Gradient(functools.partial(_gradient, backward, names), saved_results=[0, 1, 2, 4, 5])


@operator(
    f"npu_fusion_attention({_QKV}, {_LAYOUT}, {_MASKS}, float scale=1., {_WINDOW}, {_LENGTHS}, "
    f"{_FORWARD_END}",
    gradient=_through("npu_fusion_attention_grad", _GRADIENTS),
    random=True,
    missing=_MISSING,
)
@operator(
    f"npu_fusion_attention_v2({_QKV}, {_LAYOUT}, *, {_MASKS}, {_ROPE}, float scale=1., "
    f"{_WINDOW_V2}, {_LENGTHS}, {_ALIBI}, {_FORWARD_END}",
    gradient=_through("npu_fusion_attention_grad_v2", _GRADIENTS_V2),
    random=True,
    missing=_MISSING,
)
def fusion_attention(**arguments: Any) -> tuple[Any, ...]:
    attention = _attention(arguments)
    tracing = not checks.has_values(attention.query) and torch._guards.TracingContext.try_get()
    if tracing and attention.keep_prob < 1 and not attention.seed:
        # A graph would hold the seed as a constant, and drop other scores in the backward pass.
        raise DataDependentOutputException(torch.ops.npu.npu_fusion_attention.default)
    results = _run_forward(attention)
    return *results, attention.seed, attention.offset, attention.numels


@operator(
    f"npu_fusion_attention_v3({_FORWARD_V3}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    gradient=_through("npu_fusion_attention_grad_v3", _GRADIENTS),
    random=True,
    host_arguments=_HOST_LENGTHS,
    missing=_MISSING,
)
def fusion_attention_v3(**arguments: Any) -> tuple[Tensor, ...]:
    attention = _attention(arguments)
    results = _run_forward(attention)
    draw = attention.seed, attention.offset
    return *results, *(attention.query.new_full([1], n, dtype=torch.int64) for n in draw)


@operator(
    f"npu_fusion_attention_grad({_BACKWARD_START}, float scale_value=1., {_WINDOW}, {_DRAW}, "
    f"int numels=0, {_LENGTHS}, {_SINK}) -> {_FIVE_TENSORS}"
)
@operator(
    f"npu_fusion_attention_grad_v3({_BACKWARD_V3}) -> {_FIVE_TENSORS}",
    host_arguments=[*_HOST_LENGTHS, "seed", "offset"],
)
def fusion_attention_grad(**arguments: Any) -> tuple[Tensor | None, ...]:
    return _run_backward(_GRADIENTS, arguments)


@operator(
    f"npu_fusion_attention_grad_v2({_BACKWARD_START}, {_ROPE}, float scale_value=1., {_WINDOW_V2}, "
    f"{_DRAW}, int numels=0, {_LENGTHS}, {_ALIBI}, {_SINK})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def fusion_attention_grad_v2(**arguments: Any) -> tuple[Tensor | None, ...]:
    return _run_backward(_GRADIENTS_V2, arguments)


def _register_out(name: str, inputs: str, function: Function, outputs: str, **options: Any) -> None:
    """The form that graph capture uses. It writes into the caller's tensors."""
    types = {
        output: f"Tensor({letter}!)"
        for output, letter in zip(outputs.split(), "abcdef", strict=False)
    }
    targets = ", ".join(f"{kind} {output}" for output, kind in types.items())
    workspace = "Tensor? workspace=None" + ("" if "*" in inputs else ", *")
    schema = f"{name}.out({inputs.replace('SymInt', 'int')}, {workspace}, {targets})"
    operator(f"{schema} -> ({', '.join(types.values())})", **options)(
        variants.into(function, *types)
    )


_register_out(
    "npu_fusion_attention_v3", _FORWARD_V3, fusion_attention_v3,
    "attention_score softmax_max softmax_sum softmax_out seed offset",
    random=True, host_arguments=[*_HOST_LENGTHS, "seed", "offset"],
)  # fmt: skip
_register_out(
    "npu_fusion_attention_grad_v3", _BACKWARD_V3, fusion_attention_grad, "dq dk dv dpse dsink",
    host_arguments=[*_HOST_LENGTHS, "seed", "offset"],
)  # fmt: skip
