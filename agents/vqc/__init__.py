"""A variational quantum circuit as the torch layer `VQC`, the executors that run it, and the agents that use it."""

import lazy_loader

# `VQC` is imported on first use, because a trained hybrid agent runs without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
