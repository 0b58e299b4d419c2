"""qfleet: distributed deep Q-learning on Ray."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that the command line starts without
# torch or Gymnasium.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
