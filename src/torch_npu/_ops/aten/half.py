"""The operators that the CPU engine computes in float32 when given half precision.

The bridge also does that, unasked, wherever a half-precision kernel is missing.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_npu._chips.settings import settings
from torch_npu._kernels.processor import processor
from torch_npu._ops.aten import half_parts
from torch_npu._ops.aten.kernels import HALF_TYPES
from torch_npu._ops.bridge import WIDENS, replace, route, route_families, route_positions

# Up to fifty times slower than in float32, unless the CPU has instructions for the dtype.
# With them, each sums in float32 and rounds once. One that does not belongs in the next list.
_SLOW = "mm addmm bmm baddbmm convolution _convolution convolution_backward"
# These round partial sums or intermediate values.
_INACCURATE = """
    _addmm_activation addbmm _slow_conv2d_forward _slow_conv2d_backward slow_conv3d_forward
    slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    _batch_norm_with_update _embedding_bag_backward _embedding_bag_dense_backward _log_softmax
    _log_softmax_backward_data _native_batch_norm_legit _segment_reduce_backward
    _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward adaptive_avg_pool3d adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward addmv addr avg_pool2d_backward
    batch_norm_backward binary_cross_entropy binary_cross_entropy_backward col2im cumprod
    embedding_dense_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    glu_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    histc huber_loss huber_loss_backward index_add index_reduce linalg_cross linalg_matrix_exp
    linspace logit logspace max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    mse_loss mse_loss_backward native_batch_norm native_batch_norm_backward native_layer_norm
    native_layer_norm_backward nll_loss2d_forward nll_loss_forward polygamma prod
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward renorm
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward scatter_add
    scatter_reduce segment_reduce smooth_l1_loss smooth_l1_loss_backward unfold_backward
    upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d upsample_bilinear2d_backward
    upsample_linear1d upsample_linear1d_backward upsample_nearest1d_backward
    upsample_nearest2d_backward upsample_nearest3d_backward upsample_trilinear3d
    upsample_trilinear3d_backward
"""
# Single overloads that do so, and composites, which have to be bridged to be widened as a whole.
_INACCURATE_OVERLOADS = """
    _trilinear binary_cross_entropy_with_logits div.Tensor_mode div.out_mode div_.Tensor_mode
    soft_margin_loss soft_margin_loss_backward
"""
# Statistics stay in float32, as on accelerators. A mask may be float32 too.
_FLOAT32_RESULTS = {
    (1,): "_scaled_dot_product_flash_attention_for_cpu",
    (1, 2): "native_layer_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
}
_FLOAT32_ARGUMENTS = {
    (5,): "_scaled_dot_product_flash_attention_for_cpu",
    (5, 8): "_scaled_dot_product_flash_attention_for_cpu_backward",
    (3, 4): "native_layer_norm_backward",
    (9, 10): "native_batch_norm _native_batch_norm_legit",  # in their out= forms
    (5, 6): "native_batch_norm_backward batch_norm_backward",
}


def _with_wide_activations(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Given float32 weights, the CPU's normalisations still sum their gradients in half."""

    def run(grad: torch.Tensor, x: torch.Tensor, *others: Any) -> Any:
        if x.dtype not in HALF_TYPES:
            return backward(grad, x, *others)
        grad_x, *grad_weights = backward(grad.float(), x.float(), *others)
        return None if grad_x is None else grad_x.to(x.dtype), *grad_weights

    return run


def register() -> None:
    if settings().engine != "cpu":
        return
    route_families(_SLOW, widens_float16=True, widens_bfloat16=not processor().has_bfloat16)
    route_families(_INACCURATE, **WIDENS)
    for name in _INACCURATE_OVERLOADS.split():
        route(name, **WIDENS)
    route_families("add sub rsub pow", widens_for_scalars=True, **WIDENS)
    route_families("_sparse_mm_reduce_impl_backward sparse_sampled_addmm", **WIDENS)
    route_families("put _index_put_impl", flag_argument=3, **WIDENS)  # when they accumulate
    for name in ("native_layer_norm_backward", "native_batch_norm_backward"):
        replace(name, _with_wide_activations(getattr(torch.ops.aten, name).default))
    half_parts.register()
    route_families("mm", rows_argument=0)
    route_families("addmm", rows_argument=1)
    route("_native_batch_norm_legit.no_stats_out", float32_arguments=(7, 8))
    route_positions("float32_results", _FLOAT32_RESULTS)
    route_positions("float32_arguments", _FLOAT32_ARGUMENTS)
