"""Another name for the package `torchair`."""

from torch_npu._import_hooks import stand_for

stand_for(__name__, "torchair")
