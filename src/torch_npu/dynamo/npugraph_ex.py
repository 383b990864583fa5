"""Another name for the package `npugraph_ex`."""

from torch_npu._import_hooks import stand_for

stand_for(__name__, "npugraph_ex")
