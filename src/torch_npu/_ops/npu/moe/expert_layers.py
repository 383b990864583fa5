"""One expert's linear layer, in each of the dtype combinations that grouped operators take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.define import checks, dtype_codes
from torch_npu._ops.npu.quant import integers
from torch_npu._ops.npu.quant.integers import PACKED_SCALES
from torch_npu._ops.npu.quant.matmul import MAX_INNER_SIZE, OPERANDS, limit_float_bias

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "fastgelu": lambda x: x * (1.702 * x).sigmoid(),
    "silu": functional.silu,
}


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None  # between int8 inputs and int4 weights: see `mixed_product`
    scale: Tensor | None = None
    offset: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None

    def expert(self, index: int) -> "Layer":
        """One layer of a stack, whose tensors have a leading dimension of experts."""
        return Layer(self.weight[index], *(None if t is None else t[index] for t in self[1:]))

    def check_stack(self, **names: str) -> int:
        """Return the number of experts. `names` are the fields' names as arguments."""
        checks.require_rank(names.get("weight", "weight"), self.weight, 3)
        experts = self.weight.shape[0]
        checks.require(experts > 0, "the weight has no experts.")
        for field, tensor in zip(self._fields, self, strict=True):
            if tensor is not None and tensor.shape[:1] != (experts,):
                checks.refuse(
                    f"{names.get(field, field)} has shape {tuple(tensor.shape)}, but it must start "
                    f"with the number of experts, {experts}."
                )
        return experts

    def check(self, x: Tensor, **names: str) -> int:
        """Check all but the dtype of `scale`, and return the number of output columns."""
        name = {field: names.get(field, field) for field in self._fields}
        checks.require_rank(name["weight"], self.weight, 2)
        k = integers.unpacked_size(x)
        n = integers.weight_columns(name["weight"], self.weight, k)
        inner = k if integers.is_transposed(self.weight) else n
        checks.limit_range(f"the contiguous size of {name['weight']}", inner, 0, MAX_INNER_SIZE)
        by_group = [(None, n)] if self.weight.dtype == torch.int32 else []
        for field in ("scale", "antiquant_scale"):
            shapes = [(n,), (1, n), *by_group]
            checks.require_shape(f"each expert's {name[field]}", getattr(self, field), *shapes)
        checks.require_shape(f"each expert's {name['bias']}", self.bias, (n,))
        checks.require_shape(f"each expert's {name['offset']}", self.offset, (1, n))
        used = (
            self._check_floating(x, name) if x.is_floating_point() else self._check_integer(x, name)
        )
        for field in self._fields[2:]:
            checks.require(
                field in used or getattr(self, field) is None,
                f"{name[field]} has no use with x of {x.dtype} and weights of {self.weight.dtype}.",
            )
        return n

    def _check_floating(self, x: Tensor, name: dict[str, str]) -> tuple[str, ...]:
        limit_float_bias(x, **{name["bias"]: self.bias})
        if self.weight.is_floating_point():
            checks.limit_same_dtype(checks.FLOATS, x=x, **{name["weight"]: self.weight})
            return ()
        dtype_codes.decode(f"the dtype of {name['weight']}", self.weight.dtype, OPERANDS)
        scale, offset = self.antiquant_scale, self.antiquant_offset
        if scale is None:
            checks.refuse(f"integer weights need {name['antiquant_scale']}.")
        checks.require_shape(f"each expert's {name['antiquant_offset']}", offset, scale.shape)
        checks.require(
            scale.dim() == 1 or (scale.shape[0] > 0 and x.shape[-1] % scale.shape[0] == 0),
            f"the groups of {name['antiquant_scale']} must divide k, which is {x.shape[-1]}.",
        )
        given = {name["antiquant_scale"]: scale, name["antiquant_offset"]: offset}
        checks.limit_same_dtype(checks.HALVES, x=x, **given)
        return "antiquant_scale", "antiquant_offset"

    def _check_integer(self, x: Tensor, name: dict[str, str]) -> tuple[str, ...]:
        dtype_codes.decode("the dtype of x", x.dtype, OPERANDS)
        weights = OPERANDS if x.dtype == torch.int8 else [torch.int32]
        dtype_codes.decode(f"the dtype of {name['weight']}", self.weight.dtype, weights)
        if self.weight.dtype == torch.int8:
            checks.limit_dtype((torch.int32, *checks.FLOATS), **{name["bias"]: self.bias})
            return ("scale",)
        checks.require(self.scale is not None, f"int4 weights need {name['scale']}.")
        checks.limit_dtype(PACKED_SCALES, **{f"{name['scale']}, for int4 weights,": self.scale})
        if x.dtype == torch.int32:
            checks.require(self.bias is None, f"{name['bias']} has no use with int4 inputs.")
            return ("scale",)
        checks.require(
            self.bias is not None,
            f"int8 inputs with int4 weights need {name['bias']}: 8 * (weight * scale).sum(-2).",
        )
        checks.limit_dtype(
            [torch.float32], **{name["bias"]: self.bias, name["offset"]: self.offset}
        )
        return "scale", "offset"

    def apply(self, x: Tensor, token_scale: Tensor | None = None) -> Tensor:
        """The unrounded result. Without any scale, that of integer inputs is int32."""
        k, weight = integers.unpacked_size(x), self.weight
        if x.is_floating_point():
            if (scale := self.antiquant_scale) is not None:
                group = k // scale.shape[0] if scale.dim() == 2 else 0
                offset = self.antiquant_offset
                return integers.antiquantised_product(x, weight, scale, offset, group, self.bias)
            return integers.float_product(x, weight, self.bias)
        if self.weight.dtype == torch.int8:
            sums = integers.product(x, weight)
            if self.scale is None and token_scale is None:
                return sums if self.bias is None else sums + self.bias
            return integers.dequantise(sums, self.scale, token_scale, self.bias)
        assert self.scale is not None
        weight = integers.unpack_weight(weight, k)
        if x.dtype == torch.int8:
            values = integers.mixed_product(x, weight, self.scale, self.bias, self.offset)
        else:
            values = integers.scaled_product(integers.unpack_int4(x), weight, self.scale)
        return values if token_scale is None else values * token_scale.unsqueeze(-1)
