"""The USB domain: a host that shares one bus among bulk endpoints."""

from hwctl.domains.usb.pipes import Pipes
from hwctl.domains.usb.port import Stall
from hwctl.domains.usb.types import Bus, Control, Device, Endpoint, Mix, Observation

__all__ = ["Bus", "Control", "Device", "Endpoint", "Mix", "Observation", "Pipes", "Stall"]
