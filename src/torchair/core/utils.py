"""TorchAir's logger. At `logging.DEBUG` it shows each graph as it will run."""

import logging

__all__ = ["logger"]

logger = logging.getLogger("torchair")
logger.setLevel(logging.WARNING)
logger.propagate = False
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("[%(levelname)s] TORCHAIR %(message)s"))
logger.addHandler(_handler)
