"""The emulator's own public API: what the vendor's ``torch_npu`` does not have."""
