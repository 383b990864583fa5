"""`npu-emulator check`, and the pytest plugin that shares its session."""
