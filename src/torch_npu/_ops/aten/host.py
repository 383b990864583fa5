"""Operators that a GPU engine leaves to the CPU.

Factorisations are not unique: a GPU's differ from LAPACK's in the signs of vectors, in pivots, and
in which least-squares drivers exist. Both engines give LAPACK's. So does the chip, which has no
kernel for any of these but the SVD. Sparse operators that only the CPU has go there too.
"""

import functools
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_npu._chips.settings import settings
from torch_npu._ops import bridge
from torch_npu._ops.aten.kernels import aten_operator
from torch_npu._ops.library import DEVICE_KEY, PYTHON_KERNEL_KEY, aten

_FAMILIES = """
    _cholesky_solve_helper _linalg_det _linalg_eigh _linalg_eigvals _linalg_solve_ex _linalg_svd
    _logcumsumexp cholesky_inverse geqrf linalg_eig linalg_householder_product linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp ormqr
"""


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().requires_grad_(tensor.requires_grad)  # a few kernels look at that flag


def _call_on_host(name: str, *args: Any, **outputs_and_options: Any) -> Any:
    device = next(t.device for t in args if isinstance(t, torch.Tensor))
    moved = pytree.tree_map_only(torch.Tensor, _to_host, (args, outputs_and_options))
    results = aten_operator(name)(*moved[0], **moved[1])
    originals = {id(moved[1][key]): given for key, given in outputs_and_options.items()}

    def bring_back(result: torch.Tensor) -> torch.Tensor:
        out = originals.get(id(result))
        return result.to(device) if out is None else out.resize_as_(result).copy_(result)

    return pytree.tree_map_only(torch.Tensor, bring_back, results)


def register() -> None:
    if settings().engine == "cpu":
        return
    families = set(_FAMILIES.split())
    for name in bridge.engine_operators():
        if bridge.family(name) in families:
            bridge.replace(name, functools.partial(_call_on_host, name))
    for name in bridge.operators_with_kernel("SparseCsrCPU") - bridge.operators_with_kernel(
        "SparseCsrCUDA"
    ):
        aten.impl(name, functools.partial(_call_on_host, name), PYTHON_KERNEL_KEY)
        bridge.bridge_at(f"SparseCsr{DEVICE_KEY}", name, python_kernel=True, absent_on_chip=True)
