"""Protocols for a backend's optional features. A backend class opts in by defining the protocol's method."""

from typing import Protocol, runtime_checkable

from hwctl.core.diagnostics import Diagnostic


@runtime_checkable
class EnvironmentChecker(Protocol):
    """The protocol for a backend class that gives `hwctl doctor` its own checks of the local machine."""

    @classmethod
    def check_environment(cls) -> list[Diagnostic]:
        """Check that this machine has the libraries, permissions and accounts that the backend always needs.

        Returns:
            One diagnostic per check.
        """


@runtime_checkable
class RigGenerator(Protocol):
    """The protocol for a backend class that generates a rig for an attached device, for `hwctl init --device`."""

    @classmethod
    def generate_rig_text(cls, device: str) -> str:
        """Generate a rig file for an attached device.

        Args:
            device: The value of the `--device` option.

        Returns:
            The rig as TOML text.

        Raises:
            InputError: If `device` is invalid.
            BackendError: If the device is not attached or cannot be accessed.
        """
