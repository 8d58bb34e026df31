"""The numba decorators, their cache and their array types."""
