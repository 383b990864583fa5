"""What Ascend programs expect beside `torch_npu`: a toolkit folder, `acl` and `npu-smi`.

Each gives way to the real thing, where that is installed.
"""
