"""The USB domain's entry in the registry."""

from pathlib import Path

from hwctl.core.domain import Domain
from hwctl.domains.usb.metrics import UsbTally
from hwctl.domains.usb.scenario import read_scenario
from hwctl.domains.usb.types import Bus, EndpointWorkload, Fault, Mix, Observation

USB = Domain(
    name="usb",
    read=read_scenario,
    system=Bus,
    workload=dict[str, EndpointWorkload],
    fault=Fault,
    observation=Observation,
    action=Mix,
    tally=UsbTally,
    rigs=Path(__file__).with_name("rigs"),
    agents=("sarsa", "urgent-first", "max-weight", "edf", "round-robin", "fcfs"),
    headline=("late_fraction", "throughput_bytes_per_s", "utilisation"),
    demo_duration_s=10.0,
    device_backend="pyusb",
    fit="hwctl.domains.usb.fitting:fit_rig",
    action_comparator="hwctl.domains.usb.action_diff:UsbActionComparator",
    plotter="hwctl.domains.usb.plots:UsbPlotter",
)
