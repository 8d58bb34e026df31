"""Tools for testing agents and backends: a pytest plugin, and the conformance suite that every backend must pass."""

import lazy_loader

# pytest imports this package in every project that shares the environment, so its exports are loaded lazily.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
