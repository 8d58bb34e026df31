"""Small, deterministic mesh rigs for tests."""

import hwctl

TASK_CYCLES = 1e9
TASK_BYTES = 1e5
CPU_HZ = 1e10
LINE_SPACING_M = 60


def make_static_mesh(positions, settings=None):
    """Return a mesh rig of identical stationary devices. Each task needs 0.1 s of CPU time on any device.

    `positions` maps each device id to its `(x, y)` in metres. `settings` holds rig overrides, which are applied last.
    """
    device_tables = [
        {"id": device_id, "x_m": x_m, "y_m": y_m, "cpu_hz": CPU_HZ} for device_id, (x_m, y_m) in positions.items()
    ]
    overrides = {
        "system.devices": device_tables,
        "system.speed_m_per_s": [0, 0],
        "workload.cycles": [TASK_CYCLES, TASK_CYCLES],
        "workload.size_bytes": [TASK_BYTES, TASK_BYTES],
    }
    return hwctl.load_rig("mesh", overrides | (settings or {}))


def make_line_mesh(device_count, settings=None):
    """Return a rig of stationary devices a, b, c and so on in a line. Only adjacent devices are in radio range."""
    positions = {device_id: (LINE_SPACING_M * index, 0) for index, device_id in enumerate("abcdefgh"[:device_count])}
    return make_static_mesh(positions, settings)
