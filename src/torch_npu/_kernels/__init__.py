"""Turns formulas written in Python into vectorised, threaded machine code.

A formula is traced once (`tracing`), placed in a loop over its operands (`plan`, `geometry`,
`blocked`), lowered to LLVM (`lowering`, `cpu_*`, `cuda_loops`) and kept in the cache (`cpu`,
`cuda`). Only a miss in that cache imports LLVM.
"""
