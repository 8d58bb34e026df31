"""Tests of the model of device movement."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.domains.mesh.simulation import radio


@given(st.integers(0, 1000), st.floats(0, 1e4))
def test_devices_stay_in_square_at_configured_speed(seed, time_s):
    network = hwctl.load_rig("mesh").system
    trajectories = radio.sample_trajectories(network, network.devices, np.random.default_rng(seed))

    def compute_positions(now_s):
        radio.update_positions(trajectories, 250.0, now_s)
        return np.column_stack([trajectories["x"], trajectories["y"]])

    positions = compute_positions(time_s)
    speeds_m_per_s = np.linalg.norm(compute_positions(time_s + 0.001) - positions, axis=1) / 0.001
    assert positions.min() >= 0
    assert positions.max() <= 250
    assert 0.5 < np.median(speeds_m_per_s) < 1.5
