"""The models of mobility, radio links and energy, which the simulator and live peers share."""

from typing import Any

import numpy as np

from hwctl.core.jit.arrays import RecordArray, make_record_dtype
from hwctl.core.jit.kernel import no_alloc_kernel
from hwctl.domains.mesh.types import Device, MeshParameters, ProtocolParameters

TRAJECTORY = make_record_dtype("", "start_x start_y velocity_x velocity_y x y")
"""The record type of a device's initial position, velocity and current position, in metres and seconds."""
PARAMETERS = make_record_dtype(
    "max_hops", "slot_s max_wait_s capacitance_f radio_w side_m range_m bandwidth_hz snr_at_1_m loss_exponent"
)
"""The record type of the mesh's parameters. `snr_at_1_m` is the linear signal-to-noise ratio at one metre."""


def pack_parameters(parameters: ProtocolParameters) -> RecordArray:
    """Return `parameters` as an array of one `PARAMETERS` record, so that Numba-compiled code can read them."""
    values_by_name: dict[str, Any] = {
        field_name: getattr(parameters, field_name) for field_name in parameters.__struct_fields__
    }
    if isinstance(parameters, MeshParameters):
        values_by_name["snr_at_1_m"] = 10 ** ((parameters.power_dbm - parameters.loss_db - parameters.noise_dbm) / 10)
    packed_parameters = np.zeros(1, PARAMETERS)
    for field_name in values_by_name.keys() & set(PARAMETERS.names or ()):
        packed_parameters[field_name] = values_by_name[field_name]
    return packed_parameters


def sample_trajectories(parameters: MeshParameters, devices: list[Device], rng: np.random.Generator) -> RecordArray:
    """Sample a constant velocity for each device, and an initial position where the rig gives none.

    Args:
        parameters: The mesh's settings, which give the side of its square area and the range of device speeds.
        devices: The mesh's devices, with any initial positions that the rig gives.
        rng: The random number generator.

    Returns:
        A `TRAJECTORY` record for each device. `update_positions` sets its `x` and `y`.
    """
    declared_positions = np.array([(device.x_m, device.y_m) for device in devices], float)  # None becomes NaN.
    sampled_positions = rng.uniform(0, parameters.side_m, declared_positions.shape)
    positions = np.where(np.isnan(declared_positions), sampled_positions, declared_positions)
    speeds_m_per_s = rng.uniform(*parameters.speed_m_per_s, len(devices))
    velocities = speeds_m_per_s * np.exp(2j * np.pi * rng.random(len(devices)))
    trajectories = np.zeros(len(devices), TRAJECTORY)
    trajectories["start_x"], trajectories["start_y"] = positions.T
    trajectories["velocity_x"] = velocities.real
    trajectories["velocity_y"] = velocities.imag
    return trajectories


@no_alloc_kernel
def update_positions(trajectories: RecordArray, side_m: float, time_s: float) -> None:
    """Set each trajectory's `x` and `y` to the device's position at time `time_s`.

    Devices move in straight lines, and bounce off the edges of a square with sides of `side_m`.
    """
    for trajectory in trajectories:
        trajectory.x = side_m - abs((trajectory.start_x + trajectory.velocity_x * time_s) % (2 * side_m) - side_m)
        trajectory.y = side_m - abs((trajectory.start_y + trajectory.velocity_y * time_s) % (2 * side_m) - side_m)


@no_alloc_kernel
def compute_s_per_byte(parameters: RecordArray, trajectories: RecordArray, source: int, target: int) -> float:
    """Compute a link's transmission time per byte, at the Shannon capacity under log-distance path loss.

    Args:
        parameters: The mesh's radio settings, from `pack_parameters`.
        trajectories: The devices' `TRAJECTORY` records, with their current positions.
        source: The index of the sending device.
        target: The index of the receiving device.

    Returns:
        The time in seconds, or infinity if the devices are out of range.
    """
    radio_parameters = parameters[0]
    dx_m = trajectories[source].x - trajectories[target].x
    dy_m = trajectories[source].y - trajectories[target].y
    squared_distance = dx_m**2 + dy_m**2
    if squared_distance > radio_parameters.range_m**2:
        return np.inf
    snr = radio_parameters.snr_at_1_m * max(squared_distance, 1.0) ** (-radio_parameters.loss_exponent / 2)
    return float(8 / (radio_parameters.bandwidth_hz * np.log2(1 + snr)))


@no_alloc_kernel
def compute_cpu_energy_j(parameters: RecordArray, cpu_hz: float, cycles: float) -> float:
    """Return the energy in joules of running a task: `capacitance_f * cpu_hz**2 * cycles`."""
    return float(parameters[0].capacitance_f * cpu_hz**2 * cycles)
