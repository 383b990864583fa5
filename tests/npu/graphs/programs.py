"""Random programs that run on the npu and on the CPU.

Their values stay small whole numbers, so every dtype and every order of summation is exact.
"""

import random

import torch
import torch.nn.functional as F

import torch_npu
from torch_npu import Format

SHAPES = [(5, 18), (18, 5), (2, 3, 4, 5), (2, 18, 4, 5)]
_LARGEST = 2000  # elements
_FORMATS = {
    2: [Format.ND, Format.FRACTAL_NZ],
    3: [Format.ND, Format.FRACTAL_NZ],
    4: [Format.NCHW, Format.NC1HWC0, Format.FRACTAL_Z, Format.FRACTAL_NZ],
}


@torch.library.custom_op("random_programs::blend", mutates_args=())
def blend(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a - b.amax()).abs_().contiguous()


@torch.library.custom_op("random_programs::bump", mutates_args=["a"])
def bump(a: torch.Tensor, step: int) -> None:
    a.neg_().add_(step)


blend.register_fake(lambda a, b: a.new_empty(a.shape))
_library = torch.library.Library("random_programs", "FRAGMENT")
_library.define("bump_in_secret(Tensor a) -> Tensor")
_library.impl("bump_in_secret", lambda a: a.sub_(1) * 2, "CompositeExplicitAutograd")


def cast(x, format):
    """Always a new tensor, as in compiled code."""
    return x.clone() if x.is_cpu else torch_npu.npu_format_cast(x.clone(), format)


def cast_in_place(x, format):
    return x if x.is_cpu else torch_npu.npu_format_cast_(x, format)


def linear(x, weight):
    return F.linear(x, weight) if x.is_cpu else torch_npu.npu_linear(x, weight)


def small(x):
    return x.remainder(7) - 3


# Each is Python over the tensors {a} and {b}, a dimension {d} and a format {f} of {a}, and {n}.
_VALUES = [
    "{a} + {b}",
    "small({a} * {b})",
    "{a}.relu() - {n}",
    "torch.where({a} > {b}, {a}, {n})",
    "small({a}.sum({d}, keepdim=True))",
    "small({a}.cumsum({d}))",
    "{a}.sort({d})[0]",
    "{a}.flip({d})",
    "{a}.index_select({d}, torch.arange({n}, device={a}.device) % {a}.shape[{d}])",
    "torch.cat([{a}, {b}], {d})",
    "{a}.reshape(-1, {a}.shape[{d}]) + 1",
    "small({a}).half().to({a}.dtype) + 1",
    "torch.empty_like({a}).copy_({b})",
    "torch.tensor({n}.0, device={a}.device).sub_({a}.amax()) + {b}",
    "small(small({a}) @ small({b}).mT)",
    "small(linear(small({a}), small({b}))) if {a}.dim() == {b}.dim() == 2 else {a} - 1",
    "small(F.conv2d(small({a}), small({b})[:, :, :2, :2]))",
    "F.max_pool2d({a}, 2)",
    "blend({a}, {b})",
    "cast({a}, {f})",
    "cast({a}, {f})",
]
_VIEWS = [
    "{a}.transpose({d}, -1)",
    "{a}.movedim({d}, 0)",
    "{a}.narrow({d}, 1, {a}.shape[{d}] - 1)",
    "{a}[..., ::2]",
    "{a}.select({d}, -1)",
    "{a}.unsqueeze({d})",
]
_WRITES = [
    "{a}.add_(small({b}))",
    "{a}.copy_({b} + 1)",
    "{a}.clamp_(-{n}, {n})",
    "{a}.select({d}, 0).fill_({n})",
    "{a}.masked_fill_({b} > 0, {n})",
    "bump({a}, {n})",
]
# A compiler may lose an undeclared write, and stops at a cast in place.
_UNCOMPILED = [
    "torch.ops.random_programs.bump_in_secret({a})",
    "cast_in_place({a} + 1, {f})",
    "torch.sub({a}, {b}, out={a}.new_empty(0))",
]


def random_values(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-3, 4, shape, generator=generator).double() for shape in SHAPES]


class Program:
    """`run` takes tensors of `SHAPES`, writes to some, and returns those that it has kept."""

    def __init__(self, seed, length, compilable):
        self._choose = random.Random(seed)
        self.formats = [self._choose.choice(_FORMATS[len(shape)]) for shape in SHAPES]
        self._live = {f"x{i}": x for i, x in enumerate(random_values(seed))}
        self._lines = [f"def run({', '.join(self._live)}):"]
        kinds = [_VALUES] * 4 + [_VIEWS, _WRITES] * 2 + ([] if compilable else [_UNCOMPILED])
        while len(self._lines) <= length:
            self._try_to_add(self._choose.choice(self._choose.choice(kinds)))
        self.source = "\n    ".join([*self._lines, f"return {', '.join(self._live)}"])
        exec(self.source, scope := dict(globals()))
        self.run = scope["run"]

    def inputs(self, values):
        pairs = zip(values, self.formats, strict=True)
        return [cast(x.float().npu(), format) for x, format in pairs]

    def _try_to_add(self, template):
        choose, names = self._choose, list(self._live)
        a, b = choose.choice(names[-3:] + names), choose.choice(names)
        rank = self._live[a].dim()
        d, f = choose.randrange(rank), choose.choice(_FORMATS[rank]).value
        line = template.format(a=a, b=b, d=d, f=f, n=choose.randint(1, 4))
        try:
            result = eval(line, globals(), self._live)
        except (RuntimeError, IndexError):  # the shapes do not fit
            return
        if template in _WRITES:
            self._lines.append(line)
        elif result.dim() in _FORMATS and 0 < result.numel() <= _LARGEST:
            name = f"v{len(self._lines)}"
            self._live[name] = result
            self._lines.append(f"{name} = {line}")
            if len(names) > 6:  # so that memory is freed, and used again
                del self._live[dead := choose.choice(names)]
                self._lines[-1] += f"; del {dead}"
