"""ATen operators that we implement, a module for each family."""

from torch_npu._ops.aten import dropout


def register() -> None:
    for family in (dropout,):
        family.register()
