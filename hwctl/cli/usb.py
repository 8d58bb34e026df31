"""The `hwctl usb` command group."""

from typing import TYPE_CHECKING

import typer

import hwctl
from hwctl.cli.arguments import JsonOption

if TYPE_CHECKING:
    from hwctl.backends.usb.hardware.discovery import DeviceInfo

app = typer.Typer(help="Tools for USB devices.", no_args_is_help=True, rich_markup_mode=None)


@app.command("list")
def list_devices(as_json: JsonOption = False) -> None:
    """List the attached devices and their bulk endpoints."""
    from hwctl.cli.display import print_json, print_line

    devices = hwctl.usb_devices()
    if as_json:
        print_json({"devices": devices})
        return
    for device in devices:
        _print_device(device)
    if devices:
        print_line("To write a rig for a device: hwctl init usb --device VID:PID")
    else:
        print_line("No USB device is attached.")


def _print_device(device: DeviceInfo) -> None:
    from hwctl.cli.display import print_line, print_table

    serial_label = f"serial {device.serial}" if device.serial else None
    title_parts = (device.id, device.product, serial_label, f"port {device.port}", f"{device.speed} speed")
    title = ", ".join(part for part in title_parts if part)
    rows = [
        (
            f"{endpoint.address:#04x} {endpoint.direction}",
            str(endpoint.packet_bytes),
            str(endpoint.configuration),
            str(endpoint.interface),
            str(endpoint.alternate),
        )
        for endpoint in device.endpoints
        if endpoint.kind == "bulk"
    ]
    if not rows:
        print_line(f"{title}: no bulk endpoints\n")
        return
    print_table(title, ("endpoint", "packet bytes", "configuration", "interface", "alternate"), rows)
    if device.problem:
        print_line(f"The device cannot be opened: {device.problem}\n", "yellow")
