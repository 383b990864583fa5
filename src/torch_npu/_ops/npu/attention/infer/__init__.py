"""The fused, prompt and incremental attention operators, for inference."""
