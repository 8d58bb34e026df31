"""Lookup of devices by name, and their classification as calibration snapshots, simulators or real hardware."""

import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from qiskit.providers import BackendV2
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_aer.backends.aerbackend import AerBackend
from qiskit_ibm_runtime import QiskitRuntimeService, fake_provider
from qiskit_ibm_runtime.accounts import AccountNotFoundError
from qiskit_ibm_runtime.fake_provider.fake_backend import FakeBackendV2

from hwctl.core.diagnostics import Diagnostic
from hwctl.core.errors import BackendError, InputError, format_suggestion
from hwctl.core.support.imports import ImportReference, import_object
from hwctl.domains.quantum.types import Node
from hwctl.qpu.device import Device

DEFAULT_FLEET = ("fake_manila", "fake_jakarta", "fake_guadalupe", "fake_algiers", "fake_sherbrooke")
"""The snapshots that are used when no fleet is given, in order of increasing qubit count."""
_FALLBACK_SNAPSHOT = "fake_fez"
"""The snapshot for a node that is larger than every device in `DEFAULT_FLEET`."""
_SAVE_ACCOUNT_HINT = "save one with QiskitRuntimeService.save_account"


def find_device(spec: Any, base_directory: Path = Path()) -> Device:
    """Resolve a device specification to a `Device`.

    Args:
        spec: The name of a snapshot or an IBM device, `module:object`, `file.py:object`, a `BackendV2`, a function
            that returns one, or a `Device`.
        base_directory: The directory against which `file.py` is resolved.

    Returns:
        The device. Snapshots are cached, so equal names give the same object.

    Raises:
        InputError: If `spec` does not identify a backend, or an IBM device is named without a saved account.
        BackendError: If IBM's service cannot be reached.
    """
    if isinstance(spec, Device):
        return spec
    if isinstance(spec, str) and (reference := ImportReference.match(spec)):
        spec = import_object(reference, base_directory)
    elif isinstance(spec, str):
        device_name = spec.strip().lower().replace("-", "_")
        return (
            Device(_fetch_ibm_backend(device_name)) if device_name.startswith("ibm_") else _load_snapshot(device_name)
        )
    backend = spec() if callable(spec) else spec
    if not isinstance(backend, BackendV2):
        raise InputError(f"a device must be a name or a Qiskit BackendV2, not {type(backend).__name__}")
    return Device(backend)


def find_device_for_node(node: Node, spec: Any, base_directory: Path) -> Device:
    """Return the device that runs the tasks of a rig's node.

    Args:
        node: The rig's node, which gives the required qubit count and couplers.
        spec: A device specification for `find_device`. None selects the first calibration snapshot with enough qubits,
            from `DEFAULT_FLEET` and then `_FALLBACK_SNAPSHOT`.
        base_directory: The directory against which a file in `spec` is resolved.

    Returns:
        The device. A device with more qubits than `node` is restricted to low-error qubits that have the node's
        couplers. If it has no such qubits, it is returned unrestricted.

    Raises:
        InputError: If `spec` is invalid, or the device has fewer qubits than `node`.
    """
    if spec is None:
        snapshots = map(_load_snapshot, (*DEFAULT_FLEET, _FALLBACK_SNAPSHOT))
        spec = next((device for device in snapshots if device.node.qubits >= node.qubits), _FALLBACK_SNAPSHOT)
    device = find_device(spec, base_directory)
    if device.node.qubits < node.qubits:
        raise InputError(f'node "{node.id}" has {node.qubits} qubits, but {device.name} has only {device.node.qubits}')
    if device.node.qubits == node.qubits:
        return device
    return device.get_subdevice(node.qubits, tuple(node.coupling))


def is_snapshot(device: Device) -> bool:
    """Return whether `device` is a calibration snapshot from `qiskit_ibm_runtime.fake_provider`."""
    return isinstance(device.backend, FakeBackendV2)


def is_simulated(device: Device) -> bool:
    """Return whether `device` is a known simulator. Any other backend is assumed to be real and to cost money."""
    return isinstance(device.backend, FakeBackendV2 | AerBackend | GenericBackendV2 | BasicSimulator)


def check_ibm_account() -> Diagnostic:
    """Report whether an IBM account is saved on this machine or QISKIT_IBM_TOKEN is set, without contacting IBM."""
    subject = "IBM account"
    try:
        account_names = list(QiskitRuntimeService.saved_accounts())
    except Exception as error:
        return Diagnostic(subject, "problem", f"the saved accounts cannot be read ({error}); {_SAVE_ACCOUNT_HINT}")
    if account_names or os.environ.get("QISKIT_IBM_TOKEN"):
        return Diagnostic(subject, "ok", ", ".join(account_names) or "from QISKIT_IBM_TOKEN")
    return Diagnostic(subject, "lacking", f"only real devices need one; {_SAVE_ACCOUNT_HINT}")


@cache
def _load_snapshot(snapshot_name: str) -> Device:
    backend_classes = {
        backend_class.backend_name: backend_class
        for backend_class in vars(fake_provider).values()
        if hasattr(backend_class, "backend_name")
    }
    if snapshot_name not in backend_classes:
        raise InputError(
            f'unknown device "{snapshot_name}"; {format_suggestion(snapshot_name, sorted(backend_classes))}'
        )
    with warnings.catch_warnings(action="ignore"):
        return Device(backend_classes[snapshot_name]())


def _fetch_ibm_backend(device_name: str) -> BackendV2:
    try:
        return QiskitRuntimeService().backend(device_name)
    except AccountNotFoundError:
        raise InputError(f"{device_name} needs an IBM account; {_SAVE_ACCOUNT_HINT}") from None
    except Exception as error:
        raise BackendError(f"cannot reach {device_name}: {error}") from error
