"""The paths of Ascend/op-plugin that frameworks import."""
