"""What the vendor implements. tools/derive_operator_tables.py writes this file.

Sources: Ascend/pytorch 9e73e70 and Ascend/op-plugin 517f2e7, for torch 2.13.
A name without a namespace is ATen's.
"""

# The vendor has no kernel for these, so they run on the host.
FALL_BACK = """
    _add_relu.Scalar _add_relu_.Scalar _assert_async _assert_async.msg _batch_norm_with_update
    _batch_norm_with_update.out _cholesky_solve_helper _compute_linear_combination
    _compute_linear_combination.out _convert_indices_from_coo_to_csr
    _convert_indices_from_coo_to_csr.out _convert_indices_from_csr_to_coo
    _convert_indices_from_csr_to_coo.out _ctc_loss.Tensor _ctc_loss_backward.Tensor _dirichlet_grad
    _dyn_quant_matmul_4bit _dyn_quant_pack_4bit_weight _efficientzerotensor _embedding_bag_backward
    _embedding_bag_dense_backward _empty_affine_quantized _empty_per_channel_affine_quantized
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _foobar _functional_assert_async.msg
    _fused_adagrad_ _fused_adagrad_.tensor_lr _fused_adam_ _fused_adam_.tensor_lr
    _fused_adamw_.tensor_lr _fused_moving_avg_obs_fq_helper _histogramdd_bin_edges
    _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _int_mm _int_mm.out
    _jagged_to_padded_dense_forward _linalg_det _linalg_det.result _linalg_eigh
    _linalg_eigh.eigenvalues _linalg_eigvals _linalg_slogdet _linalg_slogdet.sign _linalg_solve_ex
    _linalg_solve_ex.result _logcumsumexp _logcumsumexp.out _make_dep_token
    _make_per_channel_quantized_tensor _make_per_tensor_quantized_tensor _masked_softmax_backward
    _native_batch_norm_legit.no_stats _native_batch_norm_legit.no_stats_out
    _native_batch_norm_legit.out _padded_dense_to_jagged_forward _pdist_backward _sample_dirichlet
    _scaled_mm.out _scaled_mm_v2.out _segment_reduce_backward _spdiags _standard_gamma
    _standard_gamma_grad _test_functorch_fallback _test_optional_filled_intlist
    _test_optional_floatlist _test_optional_intlist _to_sparse_bsc _to_sparse_bsr _to_sparse_csc
    _to_sparse_csr _transformer_encoder_layer_fwd _upsample_lanczos2d_aa _upsample_lanczos2d_aa.out
    _upsample_lanczos2d_aa_backward _upsample_lanczos2d_aa_backward.grad_input
    _validate_compressed_sparse_indices _weight_int8pack_mm batch_norm_backward
    batch_norm_update_stats binomial cauchy_ cholesky cholesky.out cholesky_inverse
    cholesky_inverse.out conj_physical.out copysign.Tensor copysign.out copysign_.Tensor
    dequantize.self digamma digamma.out digamma_ fake_quantize_per_channel_affine_cachemask
    fake_quantize_per_tensor_affine_cachemask fmax fmax.out fmin fmin.out fractional_max_pool2d
    fractional_max_pool2d.output fractional_max_pool2d_backward
    fractional_max_pool2d_backward.grad_input fractional_max_pool3d fractional_max_pool3d.output
    fractional_max_pool3d_backward fractional_max_pool3d_backward.grad_input frexp.Tensor_out
    from_file gelu_backward.grad_input geometric_ geqrf geqrf.a glu_backward_jvp glu_jvp
    hardsigmoid_backward.grad_input hash_tensor hash_tensor.out heaviside heaviside.out heaviside_
    histogram.bin_ct histogram.bin_ct_out histogram.bins_tensor histogram.bins_tensor_out huber_loss
    huber_loss.out huber_loss_backward.out hypot hypot.out hypot_ i0 i0.out i0_ igamma igamma.out
    igamma_ igammac igammac.out igammac_ index.Tensor_out index_reduce index_reduce.out
    index_reduce_ lcm lcm.out lcm_ lgamma lgamma.out lgamma_ linalg_cholesky_ex linalg_cholesky_ex.L
    linalg_eig linalg_eig.out linalg_eigvals.out linalg_householder_product
    linalg_householder_product.out linalg_inv_ex linalg_inv_ex.inverse linalg_ldl_factor_ex
    linalg_ldl_factor_ex.out linalg_ldl_solve linalg_ldl_solve.out linalg_lstsq.out linalg_lu
    linalg_lu.out linalg_lu_factor_ex linalg_lu_factor_ex.out linalg_lu_solve linalg_lu_solve.out
    linalg_matrix_exp log_normal_ lu_unpack lu_unpack.out max.unary_out min.unary_out mode
    multi_margin_loss multi_margin_loss.out multi_margin_loss_backward
    multi_margin_loss_backward.grad_input multilabel_margin_loss_backward
    multilabel_margin_loss_backward.grad_input mvlgamma.out nanmedian.dim_values narrow_copy.out
    nextafter nextafter.out nextafter_ nonzero_static nonzero_static.out ormqr ormqr.out poisson
    polygamma polygamma.out quantize_per_tensor.tensor_qparams quantize_per_tensor.tensors
    quantize_per_tensor_dynamic scatter.reduce scatter.reduce_out scatter.value_reduce
    scatter.value_reduce_out scatter_.reduce scatter_.value_reduce scatter_add.out
    searchsorted.Scalar_out segment_reduce special_airy_ai special_airy_ai.out special_bessel_j0
    special_bessel_j0.out special_bessel_j1 special_bessel_j1.out special_bessel_y0
    special_bessel_y0.out special_bessel_y1 special_bessel_y1.out special_chebyshev_polynomial_t
    special_chebyshev_polynomial_t.out special_chebyshev_polynomial_u
    special_chebyshev_polynomial_u.out special_chebyshev_polynomial_v
    special_chebyshev_polynomial_v.out special_chebyshev_polynomial_w
    special_chebyshev_polynomial_w.out special_entr special_entr.out special_erfcx special_erfcx.out
    special_hermite_polynomial_h special_hermite_polynomial_h.out special_hermite_polynomial_he
    special_hermite_polynomial_he.out special_i0e special_i0e.out special_i1 special_i1.out
    special_i1e special_i1e.out special_laguerre_polynomial_l special_laguerre_polynomial_l.out
    special_legendre_polynomial_p special_legendre_polynomial_p.out special_log_ndtr
    special_log_ndtr.out special_modified_bessel_i0 special_modified_bessel_i0.out
    special_modified_bessel_i1 special_modified_bessel_i1.out special_modified_bessel_k0
    special_modified_bessel_k0.out special_modified_bessel_k1 special_modified_bessel_k1.out
    special_ndtri special_ndtri.out special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k0.out special_scaled_modified_bessel_k1
    special_scaled_modified_bessel_k1.out special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_t.out special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_u.out special_shifted_chebyshev_polynomial_v
    special_shifted_chebyshev_polynomial_v.out special_shifted_chebyshev_polynomial_w
    special_shifted_chebyshev_polynomial_w.out special_spherical_bessel_j0
    special_spherical_bessel_j0.out special_xlog1py special_xlog1py.out special_zeta
    special_zeta.out sspaddmm.out threshold_backward.grad_input unique_dim_consecutive
    upsample_linear1d_backward.grad_input
"""

# The vendor has a kernel, where PyTorch would call others.
WHOLE = """
    __ior__.Scalar __ior__.Tensor _chunk_cat _chunk_cat.out _conv_depthwise2d _conv_depthwise2d.out
    _convolution _copy_from_and_resize _foreach_abs _foreach_abs_ _foreach_acos _foreach_acos_
    _foreach_add.List _foreach_add.Scalar _foreach_add.ScalarList _foreach_add_.List
    _foreach_add_.Scalar _foreach_add_.ScalarList _foreach_addcdiv.Scalar
    _foreach_addcdiv.ScalarList _foreach_addcdiv.Tensor _foreach_addcdiv_.Scalar
    _foreach_addcdiv_.ScalarList _foreach_addcdiv_.Tensor _foreach_addcmul.Scalar
    _foreach_addcmul.ScalarList _foreach_addcmul.Tensor _foreach_addcmul_.Scalar
    _foreach_addcmul_.ScalarList _foreach_addcmul_.Tensor _foreach_asin _foreach_asin_ _foreach_atan
    _foreach_atan_ _foreach_ceil _foreach_ceil_ _foreach_clamp_max.List _foreach_clamp_max.Scalar
    _foreach_clamp_max.ScalarList _foreach_clamp_max_.List _foreach_clamp_max_.Scalar
    _foreach_clamp_max_.ScalarList _foreach_clamp_min.List _foreach_clamp_min.Scalar
    _foreach_clamp_min.ScalarList _foreach_clamp_min_.List _foreach_clamp_min_.Scalar
    _foreach_clamp_min_.ScalarList _foreach_copy_ _foreach_cos _foreach_cos_ _foreach_cosh
    _foreach_cosh_ _foreach_div.List _foreach_div.Scalar _foreach_div.ScalarList _foreach_div_.List
    _foreach_div_.Scalar _foreach_div_.ScalarList _foreach_erf _foreach_erf_ _foreach_erfc
    _foreach_erfc_ _foreach_exp _foreach_exp_ _foreach_expm1 _foreach_expm1_ _foreach_floor
    _foreach_floor_ _foreach_frac _foreach_frac_ _foreach_lerp.List _foreach_lerp.Scalar
    _foreach_lerp_.List _foreach_lerp_.Scalar _foreach_log _foreach_log10 _foreach_log10_
    _foreach_log1p _foreach_log1p_ _foreach_log2 _foreach_log2_ _foreach_log_ _foreach_maximum.List
    _foreach_maximum.Scalar _foreach_maximum.ScalarList _foreach_maximum_.List
    _foreach_maximum_.Scalar _foreach_maximum_.ScalarList _foreach_minimum.List
    _foreach_minimum.Scalar _foreach_minimum.ScalarList _foreach_minimum_.List
    _foreach_minimum_.Scalar _foreach_minimum_.ScalarList _foreach_mul.List _foreach_mul.Scalar
    _foreach_mul.ScalarList _foreach_mul_.List _foreach_mul_.Scalar _foreach_mul_.ScalarList
    _foreach_neg _foreach_neg_ _foreach_norm.Scalar _foreach_pow.List _foreach_pow.Scalar
    _foreach_pow.ScalarAndTensor _foreach_pow.ScalarList _foreach_pow_.List _foreach_pow_.Scalar
    _foreach_pow_.ScalarList _foreach_reciprocal _foreach_reciprocal_ _foreach_round _foreach_round_
    _foreach_sigmoid _foreach_sigmoid_ _foreach_sign _foreach_sign_ _foreach_sin _foreach_sin_
    _foreach_sinh _foreach_sinh_ _foreach_sqrt _foreach_sqrt_ _foreach_sub.List _foreach_sub.Scalar
    _foreach_sub.ScalarList _foreach_sub_.List _foreach_sub_.Scalar _foreach_sub_.ScalarList
    _foreach_tan _foreach_tan_ _foreach_tanh _foreach_tanh_ _foreach_trunc _foreach_trunc_
    _foreach_zero_ _lazy_clone _masked_scale _nnpack_spatial_convolution _pack_padded_sequence
    _pad_packed_sequence _pin_memory _scaled_grouped_mm _scaled_grouped_mm_v2 _thnn_fused_gru_cell
    _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _to_copy _weight_norm abs abs_
    adaptive_avg_pool2d add.Scalar add_.Scalar addmm.dtype addmm.dtype_out addr addr.out addr_
    affine_grid_generator affine_grid_generator_backward arange arange.out arange.start
    arange.start_step argsort argsort.stable as_strided_ baddbmm.dtype baddbmm.dtype_out
    bartlett_window bartlett_window.periodic batch_norm_backward_elemt batch_norm_backward_reduce
    batch_norm_elemt batch_norm_elemt.out batch_norm_gather_stats_with_counts batch_norm_stats
    bernoulli bernoulli.p binary_cross_entropy_with_logits bitwise_and.Scalar bitwise_and.Scalar_out
    bitwise_and_.Scalar bitwise_or.Scalar bitwise_or.Scalar_out bitwise_xor.Scalar
    bitwise_xor.Scalar_out bitwise_xor_.Scalar blackman_window blackman_window.periodic bmm.dtype
    bmm.dtype_out cdist celu celu_ clone complex constant_pad_nd contiguous conv_tbc
    conv_tbc_backward convolution convolution_backward convolution_backward_overrideable
    convolution_overrideable copy_ count_nonzero div.Scalar div.Scalar_mode div_.Scalar
    div_.Scalar_mode dot.out embedding empty_like eye eye.m fft_fftshift fft_ifftshift
    fill_diagonal_ flatten_dense_tensors floor_divide.Scalar floor_divide_.Scalar fmod.Scalar
    fmod.Scalar_out fmod_.Scalar full full.out gru.input hamming_window hamming_window.periodic
    hamming_window.periodic_alpha hamming_window.periodic_alpha_beta hann_window
    hann_window.periodic index_fill.int_Scalar index_fill.int_Tensor index_put index_put_ inverse
    inverse.out is_pinned isclose isfinite kl_div kthvalue l1_loss linalg_cholesky
    linalg_cholesky.out linspace log_sigmoid log_sigmoid.out logical_and logical_and_ logical_not
    logical_not_ logical_or logical_or_ logical_xor logsumexp logsumexp.out lstm.data lstm.input
    lstm_cell matmul matmul.out matmul_backward max.out mean median.dim min.out mish_backward
    mm.dtype mm.dtype_out mul.Scalar mul_.Scalar multilabel_margin_loss multilabel_margin_loss.out
    mv mv.out nan_to_num nan_to_num_ nanmean.out nanmedian.dim native_group_norm native_layer_norm
    new_empty_strided norm.Scalar norm.ScalarOpt_dtype normal.float_float normal.float_float_out
    one_hot ones ones.out ones_like pdist polar randperm randperm.generator randperm.out range
    range.step record_stream remainder.Scalar remainder.Scalar_out remainder_.Scalar repeat
    repeat_interleave.self_Tensor repeat_interleave.self_int resize_as_ rsub.Scalar
    scaled_dot_product_attention slogdet smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss.out soft_margin_loss_backward soft_margin_loss_backward.grad_input softmax.int
    sort sort.values split_with_sizes_copy.out squeeze squeeze.dim stack stack.out stft sub.Scalar
    sub_.Scalar sum unsqueeze vdot.out where xlogy.OutScalar_Other xlogy.OutScalar_Self
    xlogy.Scalar_Other xlogy.Scalar_Self xlogy_.Scalar_Other zeros zeros.out
"""

# These refuse a tensor in a private format.
BASE_FORMATS_ONLY = """
    _addmm_activation.out _amp_update_scale_ _chunk_cat _chunk_cat.out _fft_c2c _fft_c2c.out
    _fft_c2r _fft_c2r.out _fft_r2c _fft_r2c.out _foreach_abs _foreach_abs_ _foreach_acos
    _foreach_acos_ _foreach_add.List _foreach_add.Scalar _foreach_add.ScalarList _foreach_add_.List
    _foreach_add_.Scalar _foreach_add_.ScalarList _foreach_addcdiv.Scalar
    _foreach_addcdiv.ScalarList _foreach_addcdiv.Tensor _foreach_addcdiv_.Scalar
    _foreach_addcdiv_.ScalarList _foreach_addcdiv_.Tensor _foreach_addcmul.Scalar
    _foreach_addcmul.ScalarList _foreach_addcmul.Tensor _foreach_addcmul_.Scalar
    _foreach_addcmul_.ScalarList _foreach_addcmul_.Tensor _foreach_asin _foreach_asin_ _foreach_atan
    _foreach_atan_ _foreach_ceil _foreach_ceil_ _foreach_clamp_max.List _foreach_clamp_max.Scalar
    _foreach_clamp_max.ScalarList _foreach_clamp_max_.List _foreach_clamp_max_.Scalar
    _foreach_clamp_max_.ScalarList _foreach_clamp_min.List _foreach_clamp_min.Scalar
    _foreach_clamp_min.ScalarList _foreach_clamp_min_.List _foreach_clamp_min_.Scalar
    _foreach_clamp_min_.ScalarList _foreach_copy_ _foreach_cos _foreach_cos_ _foreach_cosh
    _foreach_cosh_ _foreach_div.List _foreach_div.Scalar _foreach_div.ScalarList _foreach_div_.List
    _foreach_div_.Scalar _foreach_div_.ScalarList _foreach_erf _foreach_erf_ _foreach_erfc
    _foreach_erfc_ _foreach_exp _foreach_exp_ _foreach_expm1 _foreach_expm1_ _foreach_floor
    _foreach_floor_ _foreach_frac _foreach_frac_ _foreach_lerp.List _foreach_lerp.Scalar
    _foreach_lerp_.List _foreach_lerp_.Scalar _foreach_log _foreach_log10 _foreach_log10_
    _foreach_log1p _foreach_log1p_ _foreach_log2 _foreach_log2_ _foreach_log_ _foreach_maximum.List
    _foreach_maximum.Scalar _foreach_maximum.ScalarList _foreach_maximum_.List
    _foreach_maximum_.Scalar _foreach_maximum_.ScalarList _foreach_minimum.List
    _foreach_minimum.Scalar _foreach_minimum.ScalarList _foreach_minimum_.List
    _foreach_minimum_.Scalar _foreach_minimum_.ScalarList _foreach_mul.List _foreach_mul.Scalar
    _foreach_mul.ScalarList _foreach_mul_.List _foreach_mul_.Scalar _foreach_mul_.ScalarList
    _foreach_neg _foreach_neg_ _foreach_norm.Scalar _foreach_pow.List _foreach_pow.Scalar
    _foreach_pow.ScalarAndTensor _foreach_pow.ScalarList _foreach_pow_.List _foreach_pow_.Scalar
    _foreach_pow_.ScalarList _foreach_reciprocal _foreach_reciprocal_ _foreach_round _foreach_round_
    _foreach_sigmoid _foreach_sigmoid_ _foreach_sign _foreach_sign_ _foreach_sin _foreach_sin_
    _foreach_sinh _foreach_sinh_ _foreach_sqrt _foreach_sqrt_ _foreach_sub.List _foreach_sub.Scalar
    _foreach_sub.ScalarList _foreach_sub_.List _foreach_sub_.Scalar _foreach_sub_.ScalarList
    _foreach_tan _foreach_tan_ _foreach_tanh _foreach_tanh_ _foreach_trunc _foreach_trunc_
    _foreach_zero_ _fused_adamw_ _fused_sdp_choice _fused_sgd_ _fused_sgd_.tensor_lr _masked_scale
    _masked_softmax _native_multi_head_attention _scaled_grouped_mm _scaled_grouped_mm_v2 _scaled_mm
    _scaled_mm_v2 _thnn_fused_gru_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl _transform_bias_rescale_qkv _upsample_bicubic2d_aa
    _upsample_bicubic2d_aa.out _upsample_bicubic2d_aa_backward
    _upsample_bicubic2d_aa_backward.grad_input _upsample_bilinear2d_aa _upsample_bilinear2d_aa.out
    _upsample_bilinear2d_aa_backward _upsample_bilinear2d_aa_backward.grad_input
    _upsample_nearest_exact1d _upsample_nearest_exact1d.out _upsample_nearest_exact1d_backward
    _upsample_nearest_exact1d_backward.grad_input _upsample_nearest_exact2d
    _upsample_nearest_exact2d.out _upsample_nearest_exact2d_backward
    _upsample_nearest_exact2d_backward.grad_input _upsample_nearest_exact3d
    _upsample_nearest_exact3d.out _upsample_nearest_exact3d_backward
    _upsample_nearest_exact3d_backward.grad_input adaptive_max_pool3d adaptive_max_pool3d.out
    adaptive_max_pool3d_backward adaptive_max_pool3d_backward.grad_input aminmax angle angle.out
    argsort.stable bitwise_left_shift.Tensor_out bitwise_right_shift.Tensor_out bucketize.Scalar
    bucketize.Tensor bucketize.Tensor_out exponential_ index_copy.out isin.Tensor_Tensor
    isin.Tensor_Tensor_out leaky_relu_backward.grad_input linalg_cholesky linalg_cholesky.out
    linalg_solve_triangular linalg_solve_triangular.out logit logit.out logit_ logit_backward
    logit_backward.grad_input nanmean.out nansum nansum.out npu::_gru_npu npu::_gru_npu_backward
    npu::_lstm_npu npu::_lstm_npu_backward npu::_npu_distribute_barrier npu::_npu_index_add
    npu::_npu_index_add_ npu::_npu_moe_token_unpermute
    npu::_npu_moe_token_unpermute_with_routing_map npu::_npu_rms_norm_backward_quant
    npu::_npu_silent_check_v2 npu::_npu_silent_check_v3
    npu::_npu_swiglu_backward_mx_quant_with_dual_axis npu::attention_worker_scheduler
    npu::attention_worker_scheduler_ npu::ffn_worker_scheduler npu::ffn_worker_scheduler_
    npu::fft_c2r_backward npu::fft_r2c_backward npu::kl_div_target_backward
    npu::matmul_double_backward npu::npu_add_quant_gmm npu::npu_add_quant_gmm_
    npu::npu_add_quant_matmul npu::npu_add_quant_matmul_ npu::npu_add_rms_norm_cast
    npu::npu_add_rms_norm_dynamic_mx_quant npu::npu_add_rms_norm_dynamic_quant
    npu::npu_add_rms_norm_quant npu::npu_add_rms_norm_v2 npu::npu_add_rms_norm_v2_functional
    npu::npu_advance_step_flashattn npu::npu_all_gather_quant_mm npu::npu_all_to_all_matmul
    npu::npu_all_to_all_quant_matmul npu::npu_alltoallv_gmm npu::npu_alltoallv_quant_gmm
    npu::npu_anti_mx_quant npu::npu_anti_quant npu::npu_apply_rotary_pos_emb
    npu::npu_attention_to_ffn npu::npu_attention_update npu::npu_attention_worker_combine
    npu::npu_attn_softmax_ npu::npu_attn_softmax_backward_ npu::npu_batch_gather_matmul
    npu::npu_batch_gather_matmul_ npu::npu_block_sparse_attention
    npu::npu_block_sparse_attention_backward npu::npu_chunk_gated_delta_rule npu::npu_clipped_swiglu
    npu::npu_cross_entropy_loss npu::npu_cross_entropy_loss_backward
    npu::npu_dense_lightning_indexer_grad_kl_loss npu::npu_dense_lightning_indexer_softmax_lse
    npu::npu_dequant_bias npu::npu_dequant_rope_quant_kvcache npu::npu_dequant_swiglu_quant
    npu::npu_dynamic_block_mx_quant npu::npu_dynamic_block_quant
    npu::npu_dynamic_dual_level_mx_quant npu::npu_dynamic_mx_quant
    npu::npu_dynamic_mx_quant_with_dual_axis npu::npu_dynamic_quant
    npu::npu_dynamic_quant_asymmetric npu::npu_ffn npu::npu_ffn_to_attention
    npu::npu_ffn_worker_batching npu::npu_fused_cross_entropy_loss_with_max_sum
    npu::npu_fused_floyd_attention npu::npu_fused_floyd_attention_backward
    npu::npu_fused_linear_cross_entropy_loss_with_max_sum_backward
    npu::npu_fused_linear_online_max_sum npu::npu_fused_matmul npu::npu_fusion_attention
    npu::npu_fusion_attention_grad npu::npu_fusion_attention_grad_v2
    npu::npu_fusion_attention_grad_v3 npu::npu_fusion_attention_v2 npu::npu_fusion_attention_v3
    npu::npu_gather_backward npu::npu_gather_sparse_index npu::npu_gather_sparse_index_backward
    npu::npu_geglu npu::npu_geglu_grad npu::npu_gelu npu::npu_gelu_backward npu::npu_gelu_mul
    npu::npu_gelu_quant npu::npu_gemma_rms_norm npu::npu_gmm_alltoallv npu::npu_group_norm_silu
    npu::npu_group_norm_swish npu::npu_group_norm_swish_grad npu::npu_group_quant
    npu::npu_grouped_dynamic_block_quant npu::npu_grouped_dynamic_mx_quant
    npu::npu_grouped_matmul.List npu::npu_hans_decode.out npu::npu_hans_encode.out
    npu::npu_incre_flash_attention npu::npu_interleave_rope npu::npu_kv_quant_sparse_flash_attention
    npu::npu_kv_rmsnorm_rope_cache npu::npu_kv_rmsnorm_rope_cache_v2
    npu::npu_kv_rmsnorm_rope_cache_v2_functional npu::npu_lightning_indexer
    npu::npu_lightning_indexer_grad npu::npu_masked_causal_conv1d
    npu::npu_masked_causal_conv1d_backward npu::npu_masked_softmax_with_rel_pos_bias
    npu::npu_matmul_all_to_all npu::npu_matmul_compress_dequant npu::npu_mhc_post
    npu::npu_mhc_post_backward npu::npu_mhc_sinkhorn npu::npu_mhc_sinkhorn_backward
    npu::npu_moe_compute_expert_tokens npu::npu_moe_distribute_combine
    npu::npu_moe_distribute_combine_add_rms_norm npu::npu_moe_distribute_combine_setup
    npu::npu_moe_distribute_combine_teardown npu::npu_moe_distribute_combine_v2
    npu::npu_moe_distribute_dispatch npu::npu_moe_distribute_dispatch_setup
    npu::npu_moe_distribute_dispatch_teardown npu::npu_moe_distribute_dispatch_v2
    npu::npu_moe_finalize_routing npu::npu_moe_gating_top_k npu::npu_moe_gating_top_k_backward
    npu::npu_moe_gating_top_k_softmax npu::npu_moe_gating_top_k_softmax_v2 npu::npu_moe_init_routing
    npu::npu_moe_init_routing_quant npu::npu_moe_init_routing_v2 npu::npu_moe_re_routing
    npu::npu_moe_token_permute npu::npu_moe_token_permute_grad npu::npu_moe_token_permute_grad_v2
    npu::npu_moe_token_permute_with_routing_map npu::npu_moe_token_permute_with_routing_map_grad
    npu::npu_moe_token_unpermute npu::npu_moe_token_unpermute_grad
    npu::npu_moe_token_unpermute_grad_v2 npu::npu_moe_token_unpermute_with_routing_map_grad
    npu::npu_moe_update_expert npu::npu_mrope npu::npu_nsa_compress npu::npu_nsa_compress_attention
    npu::npu_nsa_compress_attention_infer npu::npu_nsa_compress_grad
    npu::npu_nsa_compress_infer.cache npu::npu_nsa_select_attention
    npu::npu_nsa_select_attention_grad npu::npu_nsa_select_attention_infer
    npu::npu_prompt_flash_attention npu::npu_qkv_rms_norm_rope_cache
    npu::npu_qkv_rms_norm_rope_cache_functional npu::npu_quant_fusion_attention
    npu::npu_quant_fusion_attention_backward npu::npu_quant_gmm_alltoallv
    npu::npu_quant_lightning_indexer npu::npu_quant_matmul_all_to_all npu::npu_quant_matmul_dequant
    npu::npu_quant_max npu::npu_quant_mm_reduce_scatter npu::npu_quant_scatter
    npu::npu_quant_scatter_ npu::npu_renorm_backward npu::npu_ring_attention_update
    npu::npu_rms_norm_dynamic_mx_quant npu::npu_rms_norm_quant npu::npu_rope_quant_kvcache
    npu::npu_scatter_list npu::npu_scatter_list_ npu::npu_scatter_nd_update
    npu::npu_scatter_nd_update_ npu::npu_scatter_pa_cache.value npu::npu_sim_exponential_
    npu::npu_sparse_flash_attention npu::npu_sparse_flash_attention_grad
    npu::npu_sparse_lightning_indexer_grad_kl_loss npu::npu_swiglu npu::npu_swiglu_backward
    npu::npu_swiglu_group_quant npu::npu_swiglu_group_quant_backward npu::npu_swiglu_mx_quant
    npu::npu_swiglu_mx_quant_with_dual_axis npu::npu_swiglu_quant npu::npu_top_k_top_p
    npu::npu_top_k_top_p_sample npu::npu_trans_quant_param npu::obfuscation_calculate
    npu::obfuscation_finalize npu::repeat_interleave_backward_int
    npu::repeat_interleave_backward_tensor npu::stft_backward reflection_pad3d reflection_pad3d.out
    reflection_pad3d_backward reflection_pad3d_backward.grad_input repeat_interleave.Tensor
    replication_pad3d replication_pad3d.out replication_pad3d_backward
    replication_pad3d_backward.grad_input scaled_dot_product_attention scatter_reduce.two
    scatter_reduce.two_out scatter_reduce_.two signbit.out sort.stable sort.values_stable
    split_with_sizes_copy.out stft unfold_backward
"""

# The vendor's pages list the dtypes of these functions.
DTYPES_LISTED = """
    _foreach_asin _foreach_neg _foreach_sqrt abs absolute acos acosh adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool3d add addbmm addcdiv addcmul addmm
    addmv addr all allclose alpha_dropout amax amin aminmax angle any arange arccos arccosh arcsin
    arcsinh arctan arctan2 arctanh argmax argmin argsort argwhere as_strided asin asinh atan atan2
    atanh atleast_1d atleast_2d atleast_3d avg_pool1d avg_pool2d baddbmm batch_norm bernoulli
    bilinear binary_cross_entropy binary_cross_entropy_with_logits bincount bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_xor block_diag bmm broadcast_tensors
    broadcast_to bucketize cartesian_prod cat cdist ceil celu chunk clamp clip clone combinations
    concat concatenate conj contiguous conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d copy copysign corrcoef cos cosh cosine_similarity count_nonzero cov cross
    ctc_loss cummax cummin cumprod cumsum cumulative_trapezoid deg2rad dequantize detach diag
    diag_embed diagflat diagonal diagonal_scatter diff dim dist div divide dot dropout dsplit dstack
    einsum elu embedding empty empty_like eq equal erf erfc erfinv exp exp2 expand expand_as expm1
    eye feature_alpha_dropout fft_rfftn fill fix flatten flip fliplr flipud float_power floor
    floor_divide fmod frac full full_like gather ge gelu glu gradient greater greater_equal
    group_norm gt hann_window hardshrink hardsigmoid hardswish hardtanh histc hsplit hstack
    index_add index_copy index_fill index_put index_select inner is_complex is_conj is_contiguous
    is_floating_point is_inference is_pinned is_set_to is_signed isclose isfinite isin isinf isnan
    isneginf isposinf isreal item kl_div kthvalue l1_loss layer_norm ldexp le leaky_relu lerp less
    less_equal linalg_cholesky linalg_matmul linalg_norm linalg_qr linalg_solve_triangular linear
    linspace log log10 log1p log2 log_softmax logaddexp logaddexp2 logical_and logical_not
    logical_or logical_xor logit logsumexp lt margin_ranking_loss masked_fill masked_scatter
    masked_select matmul matrix_power max max_pool1d max_pool2d max_pool3d max_unpool2d maximum mean
    median meshgrid min minimum mish mm moveaxis movedim mse_loss msort mul multilabel_margin_loss
    multinomial multiply mv nan_to_num nanmean nansum narrow narrow_copy ne neg negative new_empty
    new_full new_ones new_zeros nll_loss nonzero norm normal not_equal numel one_hot ones ones_like
    outer pad permute pixel_shuffle pixel_unshuffle poisson_nll_loss polar positive pow prelu prod
    put rad2deg rand_like randint_like randn_like ravel real reciprocal record_stream relu relu6
    remainder repeat repeat_interleave reshape reshape_as resolve_conj resolve_neg result_type
    retain_grad retains_grad roll rot90 round row_stack rrelu rsqrt scaled_dot_product_attention
    scatter scatter_add scatter_reduce searchsorted select select_scatter selu sgn sigmoid sign silu
    sin sinh size slice_scatter slogdet smooth_l1_loss soft_margin_loss softmax softplus softshrink
    sort sparse_coo_tensor special_erf special_erfc special_erfinv special_exp2 special_expit
    special_log1p special_logsumexp special_xlogy split sqrt square squeeze stack std stft
    storage_offset stride sub subtract sum sum_to_size swapaxes swapdims t take take_along_dim tan
    tanh tensor_split tensordot threshold tile to topk transpose trapezoid tril triu true_divide
    trunc type_as unbind unflatten unfold unsqueeze var vdot view view_as view_as_complex
    view_as_real vsplit vstack where xlogy zeros_like
"""

# Those whose list has float64.
LISTED_WITH_FLOAT64 = """
    _foreach_sqrt abs absolute acos acosh adaptive_max_pool3d add addcdiv addcmul all allclose amax
    any arange arccos arccosh argmax argwhere as_strided asin atan atleast_1d atleast_2d atleast_3d
    bernoulli broadcast_tensors broadcast_to cartesian_prod cat chunk clip clone combinations concat
    conj copy cos cosh ctc_loss cummin cumprod cumulative_trapezoid deg2rad dequantize diag_embed
    diagonal diff div dropout einsum elu empty empty_like equal erf exp expand expand_as expm1 fill
    flatten floor full full_like ge glu greater_equal hardtanh hstack is_complex is_conj isfinite
    isin isinf isnan ldexp leaky_relu less_equal linalg_qr linalg_solve_triangular linspace log
    log10 log2 masked_scatter max_unpool2d meshgrid movedim narrow narrow_copy norm ones ones_like
    outer pad permute pixel_shuffle pixel_unshuffle pow rad2deg rand_like ravel relu6 reshape
    reshape_as resolve_conj round scatter scatter_add searchsorted select sgn sigmoid sinh
    slice_scatter softmax split sqrt square squeeze stack stft sub sum swapaxes swapdims t tan tanh
    tensor_split tile topk transpose type_as unbind unflatten unsqueeze view view_as view_as_complex
    vstack where
"""

# Those whose list has complex64.
LISTED_WITH_COMPLEX64 = """
    acosh alpha_dropout angle arccosh arcsinh arctanh as_strided asinh atanh atleast_1d block_diag
    broadcast_tensors cartesian_prod chunk clone concat concatenate conj contiguous conv3d copy cos
    cosh count_nonzero cross cumsum dequantize diag diag_embed diagflat diagonal diff dropout dsplit
    dstack einsum empty_like eq exp expand expand_as feature_alpha_dropout fill flatten flip fliplr
    flipud full full_like hsplit hstack index_copy is_complex is_conj isinf isnan isreal ldexp
    linalg_qr linalg_solve_triangular linspace log log10 log2 logical_and logical_or logical_xor
    mean meshgrid moveaxis movedim mul multiply narrow narrow_copy ne neg negative not_equal
    ones_like permute pixel_shuffle positive prod put ravel real reciprocal repeat reshape
    reshape_as resolve_conj resolve_neg rot90 row_stack rsqrt scatter select sgn sigmoid sin slogdet
    special_expit split sqrt square squeeze stft sub sum_to_size swapaxes swapdims t tan
    tensor_split tile to transpose type_as unbind unflatten unsqueeze view view_as view_as_real
    vsplit vstack where zeros_like
"""

# Those whose list has complex128.
LISTED_WITH_COMPLEX128 = """
    acosh alpha_dropout arccosh arcsinh arctanh as_strided asinh atanh atleast_1d block_diag
    broadcast_tensors cartesian_prod chunk clone conj contiguous copy cos cosh count_nonzero cross
    cumsum dequantize diag_embed diagonal diff dropout dsplit einsum empty_like eq exp expand
    expand_as feature_alpha_dropout fill flatten flip fliplr flipud float_power full full_like
    hsplit index_copy is_complex is_conj isinf isnan isreal ldexp linalg_qr linalg_solve_triangular
    linspace log log10 log2 logical_and logical_or logical_xor mean meshgrid moveaxis movedim mul
    multiply narrow narrow_copy ne neg negative not_equal ones_like permute pixel_shuffle positive
    prod put ravel real reciprocal repeat reshape reshape_as resolve_conj resolve_neg rot90 rsqrt
    scatter select sgn sigmoid sin slogdet special_expit split sqrt square squeeze stft sub
    sum_to_size swapaxes swapdims t tan tensor_split tile to transpose type_as unbind unflatten
    unsqueeze view view_as view_as_real vsplit where zeros_like
"""
