"""Builders of USB rigs for tests."""

from pathlib import Path

from hwctl.core.config.rig import build_rig


def make_endpoint(name, address, packet_bytes=64, **options):
    """Return the dict that describes one endpoint in a USB rig. `options` are added to the dict."""
    return {"name": name, "address": address, "packet_bytes": packet_bytes, **options}


def make_usb_rig(*endpoints, device=None, system=None, **tables):
    """Return a USB rig with one device, "board", that has the given endpoints.

    The dict `device` is merged into the device's table, and `system` into the `[system]` table. Other keyword arguments
    become top-level tables.
    """
    device_tables = [{"id": "1209:0001", "name": "board", "endpoints": list(endpoints), **(device or {})}]
    return build_rig(
        {"domain": "usb", "system": {"devices": device_tables, **(system or {})}, **tables}, Path("rig.toml"), {}
    )


def list_events(run):
    """Return `(event.kind, name)` for each event of `run`.

    `name` is the name of the event's endpoint. For an event without an endpoint, it is the device's name or None.
    """
    return [(event.kind, event.details.get("endpoint") or event.details.get("device")) for event in run.events()]
