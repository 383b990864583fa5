"""The logger, which is TorchAir's."""

from torchair.core.utils import logger

__all__ = ["logger"]
