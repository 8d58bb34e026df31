"""Run one controller, unchanged, on a simulator and on the real system."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that a daemon, a client or `--help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
