"""Parsing and validation of a mesh rig's system, workload and faults."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import asdict, replace

from hwctl.core.domain import Scenario
from hwctl.core.errors import InputError
from hwctl.core.options import Options, convert
from hwctl.core.tables.header_detection import Headings
from hwctl.core.tables.reader import TableRow, locate_table, read_rows
from hwctl.domains.mesh.demand import Demand
from hwctl.domains.mesh.types import Device, DeviceRow, Hertz, MeshParameters, Network
from hwctl.domains.tasks.node_ids import NodeIds
from hwctl.domains.tasks.scenario import (
    ARRIVAL_RATE_HEADINGS,
    ID_ALIASES,
    WORKER_HEADINGS,
    list_addressed_nodes,
    normalise_row_ids,
    read_outages,
)

MAX_DEVICES = 20_000
DEFAULT_AREA_PER_DEVICE_M2 = 250**2 / 30
"""The area per device, from which `side_m` is derived if the rig omits it."""
MAX_SLOTS = 1_000_000
"""The limit on the number of gossip slots in `period_s` or in `max_wait_s`."""
_DEVICE_HEADINGS = {
    "id": Headings((*ID_ALIASES, "device", "device_id")),
    "cpu_hz": Headings(
        related_pattern=(
            ".*(cpu|proc|core).*(clock|freq|speed|hz).*|processor|"
            "(max|min|base|boost|turbo|nominal|device|node)?(clock|freq(uency)?|speed|[kmg]?hz)"
            "(speed|rate|freq(uency)?)?(max|min)?(in)?([kmg]?hz)?"
        )
    ),
    "workers": WORKER_HEADINGS,
    "x_m": Headings(
        ("x", "x_metres", "x_meters"), related_pattern="xpos|posx|easting.*|lon|lng|long|longitude.*", is_additive=False
    ),
    "y_m": Headings(
        ("y", "y_metres", "y_meters"), related_pattern="ypos|posy|northing.*|lat|latitude.*", is_additive=False
    ),
    "arrival_rate": ARRIVAL_RATE_HEADINGS,
}


class _SystemTable(MeshParameters, frozen=True):
    """A rig's `[system]` table, before its devices are read and their missing speeds are sampled."""

    devices: Any = None
    cpu_hz: tuple[Hertz, Hertz] = (8e9, 12e9)
    draw_seed: Annotated[int, Meta(ge=0, description="a whole number, zero or more")] = 0


def read_scenario(raw: Scenario, rig_path: Path) -> Scenario:
    """Validate a mesh rig's tables, convert them to typed values, and fill in the defaults that depend on the devices.

    A device without a `cpu_hz` gets a uniform sample from the range `system.cpu_hz`. If the rig lists the addresses of
    real devices and omits that range, such a device gets the midpoint of the default range instead. The addresses also
    define the devices if `system.devices` is omitted. An omitted `system.side_m` is derived from the devices' number
    and coordinates.

    Args:
        raw: The rig's tables as they were parsed from TOML.
        rig_path: The rig file. Error messages name it, and relative paths start from its directory.

    Returns:
        A scenario of a `Network`, a `Demand` and a list of outages.

    Raises:
        InputError: If a table is unreadable or invalid, or exceeds a limit.
    """
    system_table = convert(raw.system, _SystemTable, rig_path, "system")
    demand = convert(raw.workload, Demand, rig_path, "workload")
    _check_ranges(system_table, "system", rig_path)
    _check_ranges(demand, "workload", rig_path)
    if max(system_table.period_s, system_table.max_wait_s) > MAX_SLOTS * system_table.slot_s:
        raise InputError(f"{rig_path}: system.period_s and system.max_wait_s may be at most {MAX_SLOTS:,} slots")
    addressed_node_ids = list_addressed_nodes(raw)
    if addressed_node_ids and system_table.devices is None:
        system_table = replace(system_table, devices=[{"id": device_id} for device_id in addressed_node_ids])
    if addressed_node_ids and "cpu_hz" not in raw.system:
        # Real devices are assumed to be equally fast until their service times have been measured.
        mean_cpu_hz = sum(system_table.cpu_hz) / 2
        system_table = replace(system_table, cpu_hz=(mean_cpu_hz, mean_cpu_hz))

    device_rows = normalise_row_ids(_read_device_rows(system_table.devices, rig_path), addressed_node_ids)
    mesh_parameters = {name: getattr(system_table, name) for name in MeshParameters.__struct_fields__}
    if "side_m" not in raw.system:
        default_side_m = round((DEFAULT_AREA_PER_DEVICE_M2 * len(device_rows)) ** 0.5, 6)
        mesh_parameters["side_m"] = max(default_side_m, *(_get_max_coordinate_m(row.value) for row in device_rows))
    side_m = mesh_parameters["side_m"]
    for location, device_row in device_rows:
        if _get_max_coordinate_m(device_row) > side_m:
            raise InputError(f"{location}: the device lies outside the square; system.side_m is {side_m:g}")

    sampled_speeds_hz = (
        np.random.default_rng(system_table.draw_seed).uniform(*system_table.cpu_hz, len(device_rows)).round().tolist()
    )
    devices = []
    for row, sampled_cpu_hz in zip(device_rows, sampled_speeds_hz, strict=True):
        device_fields: dict[str, Any] = asdict(row.value) | {"cpu_hz": row.value.cpu_hz or sampled_cpu_hz}
        devices.append(Device(**device_fields))
    network = Network(devices, **mesh_parameters)
    return Scenario(network, demand, read_outages(raw.faults, NodeIds(network.ids), rig_path))


def _check_ranges(table: Options, table_name: str, rig_path: Path) -> None:
    """Raise InputError if a `(minimum, maximum)` field of `table` has its minimum above its maximum."""
    for key, value in asdict(table).items():
        if isinstance(value, tuple) and key != "devices" and value[0] > value[1]:
            raise InputError(f"{rig_path}: {table_name}.{key} is {list(value)}; expected the minimum, then the maximum")


def _get_max_coordinate_m(device_row: DeviceRow) -> float:
    return max(device_row.x_m or 0, device_row.y_m or 0)


def _read_device_rows(device_source: Any, rig_path: Path) -> list[TableRow[DeviceRow]]:
    """Parse `system.devices`, which is a count, a table file's path or a list, and return a row for each device."""
    if device_source is None:
        raise InputError(
            f"{rig_path}: system.devices is missing; expected a number, the path of a table, or a list of devices"
        )
    if type(device_source) is int:
        device_count = device_source
        device_rows = [
            TableRow(str(rig_path), DeviceRow(f"d{index + 1}")) for index in range(min(device_count, MAX_DEVICES))
        ]
    else:
        device_rows = read_rows(device_source, DeviceRow, rig_path, "system.devices", _DEVICE_HEADINGS, MAX_DEVICES)
        device_count = len(device_rows)
    if not 1 <= device_count <= MAX_DEVICES:
        table_location = locate_table(device_source, rig_path, "system.devices")
        raise InputError(f"{table_location} has {device_count:,} devices; expected 1 to {MAX_DEVICES:,}")
    return device_rows
