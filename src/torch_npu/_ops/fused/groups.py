"""The process groups that fused operators can name."""

from typing import Any

GROUPS: dict[str, Any] = {}  # hccl backends, by what their `get_hccl_comm_name` returned
