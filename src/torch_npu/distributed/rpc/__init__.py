"""Options for RPC. The transport of npu tensors is absent."""
