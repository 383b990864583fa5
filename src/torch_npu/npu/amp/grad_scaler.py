"""The vendor's GradScaler: PyTorch's, plus a fixed-scale mode."""

import warnings
from typing import Any

import torch

from torch_npu.npu._state import is_available

__all__ = ["GradScaler"]

_STATUS_SIZE = 8


class GradScaler(torch.amp.GradScaler):
    """With `dynamic=False`, the scale stays fixed and no step is skipped."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not is_available():
            warnings.warn("GradScaler is enabled, but no NPU is available: disabled.", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1.0 < growth_factor:
            raise ValueError(
                "The growth factor must be > 1.0 and the backoff factor must be < 1.0, but they "
                f"are {growth_factor} and {backoff_factor}."
            )
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def scale(self, outputs: Any) -> Any:
        if self._enabled and isinstance(outputs, torch.Tensor) and outputs.device.type != "npu":
            raise ValueError(f"Device type of outputs should be npu, but is {outputs.device}.")
        return super().scale(outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        # The base class calls `.double()` on the scale, which would warn unless it is one already.
        scale, _ = self._check_scale_growth_tracker("unscale_")
        self._scale = scale.to(scale.device, torch.float64)
        try:
            super().unscale_(optimizer)
        finally:
            self._scale = scale

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        found_inf = super()._unscale_grads_(*args, **kwargs)
        return found_inf if self._dynamic else {at: flag.zero_() for at, flag in found_inf.items()}

    def _maybe_opt_step(self, *args: Any, **kwargs: Any) -> float | None:
        """Unlike PyTorch's, it also skips an optimizer for an overflow found in another."""
        states = self._per_optimizer_states.values()
        if any(flag.item() for state in states for flag in state["found_inf_per_device"].values()):
            return None
        return super()._maybe_opt_step(*args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if self._enabled and not self._dynamic and new_scale is None:
            new_scale = self._scale
        super().update(new_scale)

    @staticmethod
    def get_npu_overflow_flag() -> bool:
        """The flag that older chips set instead of giving inf."""
        status = torch.ops.npu.npu_get_float_status(torch.zeros(_STATUS_SIZE, device="npu"))
        return bool(status[0])

    @staticmethod
    def clear_npu_overflow_flag() -> None:
        torch.ops.npu.npu_clear_float_status(torch.zeros(_STATUS_SIZE, device="npu"))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._dynamic} if self._enabled else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", self._dynamic)
