"""The bridge to LLM-DataDist, which moves caches between machines."""

from torch_npu._chips.hardware_only import hardware_only

create_npu_tensors = hardware_only(
    "torchair.llm_datadist.create_npu_tensors", "It wraps card memory that LLM-DataDist allocated."
)
