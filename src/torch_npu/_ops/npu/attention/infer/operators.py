"""The schemas of the inference attention operators, which differ mainly in their names."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.define import checks, dtype_codes, variants
from torch_npu._ops.define.registry import Function, operator
from torch_npu._ops.npu.attention.infer.attend import infer
from torch_npu._ops.npu.attention.infer.geometry import Geometry


def _optional(kind: str, names: str) -> str:
    return "".join(f"{kind}? {name}=None, " for name in names.split())


_QKV = "Tensor query, Tensor key, Tensor value, *, "
_WINDOW = 'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
_V1 = (
    _QKV
    + _optional("Tensor", "pse_shift atten_mask")
    + _optional("SymInt[]", "actual_seq_lengths actual_seq_lengths_kv")
    + _optional(
        "Tensor",
        "dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale "
        "antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale "
        "value_antiquant_offset block_table query_padding_size kv_padding_size key_shared_prefix "
        "value_shared_prefix",
    )
    + _optional("SymInt[]", "actual_shared_prefix_len")
    + _optional("Tensor", "query_rope key_rope key_rope_antiquant_scale")
    + f"int num_heads=1, float scale=1.0, {_WINDOW}int num_key_value_heads=0, int sparse_mode=0, "
    "int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, "
    "int value_antiquant_mode=0, bool softmax_lse_flag=False"
)
_V2 = (
    _QKV
    + _optional("Tensor", "query_rope key_rope pse_shift atten_mask")
    + _optional("SymInt[]", "actual_seq_qlen actual_seq_kvlen")
    + _optional(
        "Tensor",
        "block_table dequant_scale_query dequant_scale_key dequant_offset_key dequant_scale_value "
        "dequant_offset_value dequant_scale_key_rope quant_scale_out quant_offset_out "
        "quant_scale_p learnable_sink",
    )
    + f"int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, {_WINDOW}"
    "int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, "
    "int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, "
    + _optional(
        "int",
        "query_dtype key_dtype value_dtype query_rope_dtype key_rope_dtype key_shared_prefix_dtype "
        "value_shared_prefix_dtype dequant_scale_query_dtype dequant_scale_key_dtype "
        "dequant_scale_value_dtype dequant_scale_key_rope_dtype",
    )
    + "int? out_dtype=None"
)
_V1_NAMES_OF_V2 = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "dequant_scale_key": "key_antiquant_scale",
    "dequant_offset_key": "key_antiquant_offset",
    "dequant_scale_value": "value_antiquant_scale",
    "dequant_offset_value": "value_antiquant_offset",
    "quant_scale_out": "quant_scale2",
    "quant_offset_out": "quant_offset2",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "key_quant_mode": "key_antiquant_mode",
    "value_quant_mode": "value_antiquant_mode",
    "return_softmax_lse": "softmax_lse_flag",
}


class _Call(SimpleNamespace):
    """An argument that an operator does not have reads as None, or as its value here."""

    sparse_modes = (0, 1, 2, 3, 4)
    sparse_mode = inner_precise = antiquant_mode = pre_tokens = next_tokens = 0

    def __getattr__(self, name: str) -> None:
        return None


def _run(function: Function, arguments: dict[str, Any], v1_names: dict[str, str]) -> Any:
    """Call `function` under v1's names, and complain under the operator's own."""
    with variants.renamed(arguments, v1_names) as translated:
        return function(_Call(**translated))


def _blank_results(call: _Call) -> tuple[Tensor, Tensor]:
    return Geometry(call).blank_results(call)


def _run_v2(function: Function, arguments: dict[str, Any]) -> Any:
    code = arguments.pop("out_dtype")
    allowed = checks.HALVES if arguments["quant_scale_out"] is None else [torch.int8]
    out_dtype = None if code is None else dtype_codes.decode("out_dtype", code, allowed)
    dtype_codes.refuse_overrides(**{n: v for n, v in arguments.items() if n.endswith("_dtype")})
    more = {"out_dtype": out_dtype, "sparse_modes": (*_Call.sparse_modes, 9)}
    return _run(function, arguments | more, _V1_NAMES_OF_V2)


def _register_forms(name: str, parameters: str, function: Function) -> None:
    def into_out(*, out: list[Tensor], workspace: Tensor | None, **arguments: Any) -> None:
        checks.require(len(out) == 2, "out must hold two tensors: the result and softmax_lse.")
        result, lse = function(**arguments)
        variants.fill("out[0]", out[0], result)
        if lse.dim() > 1:
            variants.fill("out[1]", out[1], lse)

    operator(f"{name}({parameters}) -> (Tensor, Tensor)")(function)
    operator(f"_{name}_get_max_workspace({parameters}) -> Tensor")(variants.workspace_of(function))
    variants.operator_with_hidden_writes(
        f"{name}.out({parameters}, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)",
        written=["out"],
        new_results=0,
        results=lambda arguments: tuple(arguments["out"]),
    )(into_out)


_register_forms("npu_fused_infer_attention_score", _V1, lambda **given: _run(infer, given, {}))
_register_forms("npu_fused_infer_attention_score_v2", _V2, lambda **given: _run_v2(infer, given))


@operator(
    "_npu_fused_infer_attention_score_infer_output(Tensor query, Tensor value, *, "
    'str input_layout="BSH", Tensor? quant_scale2=None, Tensor? block_table=None, int num_heads=1, '
    "int num_key_value_heads=0, bool softmax_lse_flag=False, Tensor? query_rope=None) "
    "-> (Tensor, Tensor)"
)
def infer_output(**arguments: Any) -> tuple[Tensor, Tensor]:
    return _run(_blank_results, arguments, {})


@operator(
    "_npu_fused_infer_attention_score_v2_infer_output(Tensor query, Tensor value, *, "
    'int? query_dtype=None, int? value_dtype=None, str input_layout="BSH", '
    "Tensor? quant_scale_out=None, Tensor? block_table=None, int num_query_heads=1, "
    "int num_key_value_heads=0, bool return_softmax_lse=False, Tensor? query_rope=None, "
    "int? out_dtype=None) -> (Tensor, Tensor)"
)
def infer_output_v2(**arguments: Any) -> tuple[Tensor, Tensor]:
    return _run_v2(_blank_results, arguments)


@operator(
    f"npu_prompt_flash_attention({_QKV}"
    + _optional("Tensor", "padding_mask atten_mask pse_shift")
    + _optional("int[]", "actual_seq_lengths")
    + _optional("Tensor", "deq_scale1 quant_scale1 deq_scale2 quant_scale2 quant_offset2")
    + "int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, "
    'str input_layout="BSH", int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, '
    "int sparse_mode=0) -> Tensor"
)
def prompt_flash_attention(**arguments: Any) -> Tensor:
    layouts = ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND")
    checks.require_choice("input_layout", arguments["input_layout"], layouts)
    names = {"deq_scale1": "dequant_scale1", "deq_scale2": "dequant_scale2", "scale_value": "scale"}
    return _run(infer, arguments | {"prefill_only": True}, names)[0]


@operator(
    f"npu_incre_flash_attention({_QKV}"
    + _optional("Tensor", "padding_mask atten_mask pse_shift")
    + _optional("SymInt[]", "actual_seq_lengths")
    + _optional(
        "Tensor",
        "antiquant_scale antiquant_offset block_table dequant_scale1 quant_scale1 dequant_scale2 "
        "quant_scale2 quant_offset2 kv_padding_size",
    )
    + 'int num_heads=1, float scale_value=1.0, str input_layout="BSH", int num_key_value_heads=0, '
    "int block_size=0, int inner_precise=1) -> Tensor"
)
def incre_flash_attention(**arguments: Any) -> Tensor:
    layout, query = arguments["input_layout"], arguments["query"]
    checks.require_choice("input_layout", layout, ("BSH", "BSND", "BNSD"))
    checks.require_shape("query", query, [1 if axis == "S" else None for axis in layout])
    names = {"actual_seq_lengths": "actual_seq_lengths_kv", "scale_value": "scale"}
    return _run(infer, arguments, names)[0]
