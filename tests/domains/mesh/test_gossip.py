"""Tests of the gossip protocol, compared with table 1 of Liu et al. and with networkx's shortest paths."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.domains.mesh.policy import gossip
from hwctl.domains.mesh.policy.scoring import compile_policy
from hwctl.domains.mesh.simulation import events
from hwctl.domains.mesh.simulation.state import create_simulation_state
from hwctl.domains.mesh.types import EARLIEST_FINISH
from hwctl.domains.tasks.workloads import ARRIVAL
from tests.support.mesh_rigs import make_line_mesh, make_static_mesh


def create_simulation(rig, seed=0):
    return create_simulation_state(rig.system, rig.workload, np.random.default_rng(seed))


def run_idle_until(sim, time_s):
    no_arrivals = np.empty(0, ARRIVAL)
    events.run_policy(sim, compile_policy(EARLIEST_FINISH), no_arrivals, float(time_s), np.random.default_rng())


def get_view_entries(sim, device):
    view_entries = sim.views[device, : sim.view_states["entry_count"][device]]
    return view_entries[view_entries["hops"] != gossip.UNUSED]


def test_views_match_table_1_of_paper():
    rig = make_static_mesh({"A": (0, 100), "B": (130, 155), "C": (75, 100), "D": (130, 45)}, {"system.slot_s": 1})
    simulation_state = create_simulation(rig)
    # Each device's view after each slot. "C2" is the state that C had in slot 2.
    expected_views_by_slot = {
        1: ["A1", "B1", "C1", "D1"],
        2: ["A2 C1", "B2 C1", "C2 A1 B1 D1", "D2 C1"],
        3: ["A3 C2 B1 D1", "B3 C2 A1 D1", "C3 A2 B2 D2", "D3 C2 A1 B1"],
    }
    for slot_number, expected_views in expected_views_by_slot.items():
        run_idle_until(simulation_state, slot_number)
        for device_index, expected_view in enumerate(expected_views):
            view_entries = get_view_entries(simulation_state, device_index)
            entry_labels = {
                f"{rig.system.ids[view_entry['device']]}{view_entry['timestamp_s'] + 1:g}"
                for view_entry in view_entries
            }
            assert entry_labels == set(expected_view.split())


@given(st.integers(0, 1000), st.integers(2, 40), st.integers(1, 3))
def test_views_and_routes_match_networkx_shortest_paths(seed, device_count, max_hops):
    overrides = {"system.devices": device_count, "system.max_hops": max_hops, "system.speed_m_per_s": [0, 0]}
    simulation_state = create_simulation(hwctl.load_rig("mesh", overrides), seed)
    run_idle_until(simulation_state, 1.0)
    positions = dict(
        enumerate(zip(simulation_state.trajectories["x"], simulation_state.trajectories["y"], strict=True))
    )
    graph = nx.random_geometric_graph(device_count, 80, pos=positions)
    expected_hop_counts = dict(nx.all_pairs_shortest_path_length(graph, max_hops))
    for device_index in graph:
        view_entries = get_view_entries(simulation_state, device_index)
        assert dict(view_entries[["device", "hops"]].tolist()) == expected_hop_counts[device_index]
        for view_entry in view_entries[gossip.LOCAL_ENTRY + 1 :]:
            next_hop_index = simulation_state.views[device_index, view_entry["next_hop_entry"]]["device"]
            assert expected_hop_counts[next_hop_index][view_entry["device"]] == view_entry["hops"] - 1
            assert 0.9 - view_entry["timestamp_s"] == pytest.approx(0.1 * view_entry["hops"])


def test_relay_outage_expires_routes_until_it_rejoins():
    simulation_state = create_simulation(make_line_mesh(3))
    relay_index = 1
    run_idle_until(simulation_state, 1)
    events.set_device_up(simulation_state, relay_index, False)
    run_idle_until(simulation_state, 1.5)
    assert get_view_entries(simulation_state, 0)["device"].tolist() == [0]
    events.set_device_up(simulation_state, relay_index, True)
    run_idle_until(simulation_state, 2)
    assert get_view_entries(simulation_state, 0)["device"].tolist() == [0, 1, 2]


def test_gossip_rate_is_bounded_in_dense_mesh():
    gossip_rates = {}
    for device_count in (200, 800):
        overrides = {"system.devices": device_count, "system.side_m": 100}
        metrics = hwctl.run("mesh", agent="earliest-finish", steps=1, set=overrides).metrics
        assert metrics["mean_latency_s"] < 0.3
        assert metrics["gossip_records_per_s"] <= 10 * gossip.MAX_NEIGHBOURS * gossip.VIEW_SIZE
        gossip_rates[device_count] = metrics["gossip_records_per_s"]
    assert gossip_rates[800] < 1.5 * gossip_rates[200]
