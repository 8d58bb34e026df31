"""The check that a statevector simulation fits in the available memory."""

import psutil

from hwctl.agents.vqc.circuit import CircuitConfig
from hwctl.core.errors import InputError

_MIN_CHECKED_BYTES = 2**26
"""Below this size, querying the available memory would take longer than the simulation."""
_MAX_MEMORY_FRACTION = 0.8


def has_enough_memory(size_bytes: int) -> bool:
    """Return whether `size_bytes` is less than 80% of the available memory. Sizes under 64 MiB always pass."""
    return size_bytes < _MIN_CHECKED_BYTES or size_bytes < _MAX_MEMORY_FRACTION * psutil.virtual_memory().available


def make_memory_error(config: CircuitConfig, size_bytes: int) -> InputError:
    """Return an `InputError` that says that the simulation needs `size_bytes`, which is more than is available."""
    size_text = f"{size_bytes / 1e9:,.1f} GB" if size_bytes < 1e15 else f"over 2^{size_bytes.bit_length() - 1} bytes"
    available_gb = psutil.virtual_memory().available / 1e9
    return InputError(
        f"{config.n_qubits} qubits would take {size_text} of memory to simulate, but {available_gb:.1f} GB are "
        "available; use fewer qubits, since each one doubles the memory"
    )
