"""The attention operators of the Ascend Transformer Boost library."""
