"""qfleet: distributed deep Q-learning on Ray."""

import lazy_loader

from qfleet_core.errors import BadInputError, TrainingError

# The names in __init__.pyi are imported on first use, so that the command line starts without
# torch or Gymnasium.
__getattr__, _, _lazy = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["BadInputError", "TrainingError", *_lazy]
__dir__ = __all__.copy
