"""Sending of the `start` and `stop` commands that a rig lists for a USB device."""

from collections.abc import Sequence

from hwctl.core.errors import BackendError
from hwctl.domains.usb.host.sources import split_into_transfers
from hwctl.domains.usb.port import CONTROL_TIMEOUT_S, Port, Stall, TransferError
from hwctl.domains.usb.types import Command, Device, Endpoint


def run_command_sequence(port: Port, device: Device, sequence_name: str, commands: Sequence[Command]) -> None:
    """Send each command to the device, as a control transfer or a bulk OUT message.

    Args:
        port: The open connection to `device`.
        device: The device whose endpoints the commands name.
        sequence_name: `"start"` or `"stop"`, for error messages.
        commands: The commands, in the order of execution.

    Raises:
        BackendError: A command failed. The later ones are not sent.
    """
    endpoints_by_name = {endpoint.name: endpoint for endpoint in device.endpoints}
    for command_index, command in enumerate(commands):
        try:
            if command.endpoint is None:
                port.control(command)
            else:
                _write_message(port, endpoints_by_name[command.endpoint], command.payload)
        except TransferError as error:
            raise BackendError(
                f'{sequence_name}[{command_index}] of the device "{device.name}" failed: {error}'
            ) from None


def _write_message(port: Port, endpoint: Endpoint, message: bytes) -> None:
    for transfer_data in split_into_transfers(message, endpoint):
        try:
            written_bytes = port.write(endpoint, transfer_data, CONTROL_TIMEOUT_S)
        except Stall:  # A halt condition persists after the program that caused it has exited.
            port.clear_halt(endpoint)
            written_bytes = port.write(endpoint, transfer_data, CONTROL_TIMEOUT_S)
        if written_bytes != len(transfer_data):
            raise TransferError(
                f'the write to endpoint "{endpoint.name}" timed out '
                f"after {written_bytes or 0} of {len(transfer_data)} bytes"
            )
