"""`npu_fusion_attention`, for training."""
