"""Strict comparisons for tests: every element counts, and the reference is computed in float64."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torch_npu
from torch_npu.testing._mismatch import describe_mismatch, widen

__all__ = ["assert_close", "assert_matches_cpu"]

# (rtol, atol) by the dtype under test. A complex dtype takes the row of its real type.
_TOLERANCES = {
    torch.float64: (1e-9, 1e-9),
    torch.float32: (1.3e-6, 1e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (8e-3, 1e-5),
}

# The lowest and highest rank that a format holds. Base formats hold any.
_RANKS = {
    "NC1HWC0": (1, 4),
    "FRACTAL_Z": (1, 4),
    "FRACTAL_NZ": (2, math.inf),
    "NDC1HWC0": (5, 5),
    "FRACTAL_Z_3D": (5, 5),
    "NDHWC": (5, 5),
}


def assert_close(actual: torch.Tensor, expected: torch.Tensor, *, terms: int = 1) -> None:
    """Assert that every element of ``actual`` is close to a reference at least as precise.

    The tolerance depends only on ``actual``'s dtype; integers and bools must be equal. NaN and inf
    must be in the same places, but a reference that overflows the dtype may come out as inf. For
    sums of ``terms`` numbers, the absolute tolerance grows by ``sqrt(terms)``.
    """
    if complaint := _complaint(actual, expected, terms):
        raise AssertionError(complaint)


def assert_matches_cpu(
    function: Callable[..., Any],
    *inputs: Any,
    dtypes: Iterable[torch.dtype] = (torch.float32, torch.float16, torch.bfloat16),
    formats: Iterable[int | None] = (None,),
    terms: int = 1,
    gradients: bool = True,
) -> None:
    """Assert that ``function(*inputs)`` on the npu agrees with the CPU in float64.

    For each dtype and format, both sides start from the floating inputs rounded to the dtype, and
    each npu input whose rank the format can hold is cast to it. Outputs are compared as by
    ``assert_close``, and so are the gradients of the inputs that require one. The function works on
    copies, and PyTorch's generators are put back afterwards.
    """
    cases = [_Case(*choice, terms) for choice in itertools.product(dtypes, formats)]
    if not cases:
        raise ValueError("dtypes and formats each need at least one entry")
    devices = range(torch_npu.npu.device_count())
    with torch.random.fork_rng(devices, device_type="npu"), torch.enable_grad():
        for case in cases:
            label = str(case)
            try:
                case.check(function, inputs, gradients)
            except Exception as error:
                if sys.version_info >= (3, 11) and label not in str(error):
                    error.add_note(f"while checking {label}")
                raise


def _complaint(actual: torch.Tensor, expected: torch.Tensor, terms: int) -> str | None:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        raise TypeError(f"expected two tensors, got {type(actual)} and {type(expected)}")
    if terms < 0:
        raise ValueError(f"terms is the length of a reduction, so it cannot be {terms}")
    if actual.shape != expected.shape:
        return f"shape error: {tuple(actual.shape)} against {tuple(expected.shape)}"
    if _kind(actual.dtype) != _kind(expected.dtype):
        return f"dtype error: {actual.dtype} against {expected.dtype}"
    if _kind(actual.dtype) in ("bool", "integer"):
        found = describe_mismatch(actual, expected, lambda a, b: a.long() != b.long())
        return found and f"result error: {found}"
    if actual.dtype.to_real() not in _TOLERANCES:
        raise TypeError(f"there is no tolerance for {actual.dtype}")
    if torch.finfo(expected.dtype).eps > torch.finfo(actual.dtype).eps:
        return f"dtype error: the reference, {expected.dtype}, is less precise than {actual.dtype}"
    rtol, atol = _TOLERANCES[actual.dtype.to_real()]
    atol *= math.sqrt(max(terms, 1))
    found = describe_mismatch(actual, expected, functools.partial(_misses, rtol=rtol, atol=atol))
    return found and f"result error: {found} (rtol {rtol:g}, atol {atol:g})"


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    if dtype.is_floating_point:
        return "floating"
    return "bool" if dtype == torch.bool else "integer"


def _misses(actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    got, wanted = widen(actual), widen(expected)
    close = ((got - wanted).abs() <= atol + rtol * wanted.abs()) & wanted.isfinite()
    if close.all():
        return ~close
    # NaN, inf and overflow: the result must be just what the reference rounds to.
    rounded = widen(expected.to(actual.dtype))
    if got.is_complex():
        return ~(close | (_same(got.real, rounded.real) & _same(got.imag, rounded.imag)))
    return ~(close | _same(got, rounded))


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


class _Run:
    """One call of the function on private copies of the inputs, with its results by name."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        move: Callable[[torch.Tensor], torch.Tensor],
        arrange: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        self.leaves: dict[str, torch.Tensor] = {}

        def prepare(path: Any, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            leaf = move(value.detach())
            if value.requires_grad:
                self.leaves[f"gradient of inputs{pytree.keystr(path)}"] = leaf.requires_grad_()
            # The function may write to a clone, but not to a leaf or to the caller's tensor.
            return arrange(leaf.clone())

        result = function(*pytree.tree_map_with_path(prepare, inputs))
        outputs, self.structure = pytree.tree_flatten_with_path(result)
        self.outputs = {f"output{pytree.keystr(path)}": value for path, value in outputs}

    def differentiable(self) -> list[str]:
        return [name for name, out in self.outputs.items() if getattr(out, "requires_grad", False)]

    def gradients(self, cotangents: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = [self.outputs[name] for name in cotangents]
        seeds = [c.to(self.outputs[name]) for name, c in cotangents.items()]
        leaves = list(self.leaves.values())
        found = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
        return dict(zip(self.leaves, found, strict=True))


@dataclass(frozen=True)
class _Case:
    """One dtype and one format to check a function in."""

    dtype: torch.dtype
    npu_format: int | None
    terms: int

    def __post_init__(self) -> None:
        if self.dtype not in _TOLERANCES:
            raise ValueError(f"dtypes may hold {list(_TOLERANCES)}, not {self.dtype}")

    def __str__(self) -> str:
        return f"{self.dtype}, format {self._format_name()}"

    def check(self, function: Callable[..., Any], inputs: tuple[Any, ...], gradients: bool) -> None:
        expected = _Run(function, inputs, self._to_reference)
        if all(value is None for value in expected.outputs.values()):
            raise ValueError("the function returns nothing to compare")
        actual = _Run(function, inputs, lambda t: self._round(t).to("npu"), self._cast)
        if actual.structure != expected.structure:
            self._fail("outputs", f"{actual.structure} against {expected.structure}")
        self._compare(actual.outputs, expected.outputs)
        if gradients and actual.leaves:
            self._check_gradients(actual, expected)

    def _check_gradients(self, actual: _Run, expected: _Run) -> None:
        names = actual.differentiable()
        if names != expected.differentiable():
            self._fail("outputs that require grad", f"{names} against {expected.differentiable()}")
        generator = torch.Generator().manual_seed(0)
        cotangents = {}
        for name in names:
            output = actual.outputs[name]
            wide = torch.complex128 if output.is_complex() else torch.float64
            noise = torch.randn(output.shape, dtype=wide, device="cpu", generator=generator)
            cotangents[name] = noise.to(output.dtype)
        if cotangents:
            self._compare(actual.gradients(cotangents), expected.gradients(cotangents))

    def _compare(self, actual: dict[str, Any], expected: dict[str, Any]) -> None:
        for name, value in actual.items():
            if complaint := self._judge(value, expected[name]):
                self._fail(name, complaint)

    def _judge(self, actual: Any, expected: Any) -> str | None:
        if isinstance(actual, float) and isinstance(expected, float):
            got, wanted = torch.tensor([actual, expected], dtype=torch.float64, device="cpu")
            return _complaint(got.to(self.dtype), wanted, self.terms)
        if isinstance(actual, torch.Tensor) != isinstance(expected, torch.Tensor):
            return f"{type(actual).__name__} against {type(expected).__name__}"
        if not isinstance(actual, torch.Tensor):
            return None if actual == expected else f"{actual!r} against {expected!r}"
        if actual.device.type != "npu":
            return f"it is on {actual.device}, not on the npu"
        if actual.is_floating_point():
            if actual.dtype not in (self.dtype, torch.float32):
                return f"dtype error: {actual.dtype} is neither {self.dtype} nor float32"
        elif not actual.is_complex() and actual.dtype != expected.dtype:
            return f"dtype error: {actual.dtype} against {expected.dtype}"
        return _complaint(actual, expected, self.terms)

    def _fail(self, subject: str, complaint: str) -> None:
        raise AssertionError(f"{self}, {subject}: {complaint}")

    def _round(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _to_reference(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self._round(tensor.cpu())
        return tensor.double() if tensor.is_floating_point() else tensor

    def _format_name(self) -> str:
        return "None" if self.npu_format is None else torch_npu.Format(self.npu_format).name

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        family = self._format_name().partition("_C0_")[0]  # FRACTAL_NZ_C0_8 is a FRACTAL_NZ
        lowest, highest = _RANKS.get(family, (0, math.inf))
        if self.npu_format is None or not lowest <= tensor.ndim <= highest:
            return tensor
        return torch_npu.npu_format_cast(tensor, self.npu_format)
