"""What an operator's schema does not say about its arguments.

Which tensors may stay on the CPU follows PyTorch's rules for accelerators, from which the vendor
generates its own device checks.
"""

from torch_npu._ops.bridge import engine_operators, family, route_families, route_positions

# Operator families, by the positions of the tensors that may be on the CPU with any shape.
_HOST_ARGUMENTS = {
    (1,): "index _index_put_impl bernoulli _nested_from_padded",
    (3,): "_foreach_addcdiv _foreach_addcmul",
    (2, 3): "_ctc_loss",
    (3, 4): "_ctc_loss_backward",
}
# The same for tensors without dimensions, where the pointwise tag gives the wrong answer.
_HOST_SCALARS = {
    (0, 1): """binomial copysign eq floor_divide ge gt heaviside le lt mse_loss ne rsub
        smooth_l1_loss __irshift__""",
    (0, 1, 2): "where",
    (1,): "fill _foreach_add _foreach_div _foreach_mul",
    (2,): "masked_fill _index_put_impl",
    (3,): "index_fill",
    (4,): "_fused_adagrad",  # the learning rate
    (5,): "_fused_sgd",
    (6,): "_fused_adam _fused_adamw",
    (7, 8): "_scaled_dot_product_efficient_attention_backward",  # the dropout seed and offset
    (): "equal gcd igamma igammac lcm logaddexp logaddexp2 nextafter",
}
# Running statistics.
_ALSO_WRITTEN = {
    (3, 4): "native_batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    (1, 2): "batch_norm_update_stats",
}


def register() -> None:
    route_positions("host_arguments", _HOST_ARGUMENTS)
    route_positions("host_scalars", _HOST_SCALARS)
    route_positions("also_written", _ALSO_WRITTEN)
    route_families("_sparse_mm_reduce_impl", reads_requires_grad=True)
    route_families("mm bmm addmm baddbmm", inherits_format=False)

    # Only a GPU engine has kernels for these. Their lists may span devices.
    foreach = {family(name) for name in engine_operators() if name.startswith("_foreach_")}
    route_families(" ".join(foreach), mixed_devices="CompositeExplicitAutograd")
