"""Frameworks import this to give Inductor the npu. Here, Inductor's own import does that."""

import torch._inductor.compile_fx  # noqa: F401
