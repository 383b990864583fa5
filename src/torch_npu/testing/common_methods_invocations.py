"""The samples that the vendor gives two of PyTorch's OpInfos."""

from collections.abc import Iterator
from typing import Any

import torch

__all__ = ["sample_inputs_median_custom", "sample_inputs_normal_tensor_second"]


def sample_inputs_normal_tensor_second(
    self: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[Any]:
    """For `normal`: a tensor of means, with a number, zero or a tensor as the deviation."""
    from torch.testing._internal.opinfo.core import SampleInput

    def draw(*shape: int) -> torch.Tensor:
        options: Any = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        return torch.testing.make_tensor(shape, low=0, **options)

    yield SampleInput(draw(3, 4), 0.3)
    yield SampleInput(draw(3, 55), 0)
    yield SampleInput(draw(5, 6, 7, 8), draw(5, 6, 7, 8))


def sample_inputs_median_custom(
    self: Any, device: Any, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[Any]:
    """For `median`: two empty matrices, and then the samples of any reduction."""
    from torch.testing._internal.opinfo.core import SampleInput, sample_inputs_reduction

    for shape in (2, 0), (0, 2):
        empty = torch.empty(shape, dtype=dtype, device=device, requires_grad=requires_grad)
        yield SampleInput(empty)
    yield from sample_inputs_reduction(self, device, dtype, requires_grad, **kwargs)
