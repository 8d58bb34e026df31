"""Tests of the scheduler against closed-form results, brute force and an independent model of qubit allocation."""

import math
import random
from itertools import combinations, product
from typing import NamedTuple, override

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.core.backend import RunContext
from hwctl.core.jit.kernel import kernel
from hwctl.core.seeds import split_seed
from hwctl.domains.quantum import Assign, Reject, Wait
from hwctl.domains.quantum.demand import draw_tasks
from hwctl.domains.quantum.scheduler import state_arrays, transitions
from hwctl.domains.quantum.scheduler.fleet_arrays import build_fleet_arrays
from hwctl.domains.quantum.workloads import QuantumWorkload

TASK_DEFAULTS = {"width": 2, "gates": 10, "two_qubit_gates": 4, "work_s": 1}
RIG_HOP_S = 0.02


class FixedWorkload(QuantumWorkload):
    """A workload with one task per dict in `task_specs`. It records each finished task's outcome in `outcomes`.

    A field that a dict omits takes its value from `TASK_DEFAULTS`.
    """

    def __init__(self, task_specs):
        self._task_specs = task_specs
        self.outcomes = {}

    @override
    def create_tasks(self, fleet, horizon):
        tasks = state_arrays.create_task_table(len(self._task_specs))
        for task, task_spec in zip(tasks, self._task_specs, strict=True):
            for field_name, field_value in (TASK_DEFAULTS | task_spec).items():
                task[field_name] = field_value
        return tasks

    @override
    def finish_task(self, task_id, outcome):
        self.outcomes[task_id] = outcome


class Allocation(NamedTuple):
    node_id: str
    qubits: set[int]
    end_s: float


class ReferenceModel:
    """An independent networkx implementation of qubit allocation, against which the scheduler is checked.

    It tracks each node's busy qubits, and decides whether a task may start on a node.
    """

    def __init__(self, fleet):
        self.coupling_graphs = {node.id: nx.Graph(node.coupling) for node in fleet.nodes}
        self._hop_counts = dict(nx.all_pairs_shortest_path_length(nx.Graph(fleet.links)))
        self._allocations = []

    def allocate_qubits(self, task, offer, time_s):
        qubits = set(self.coupling_graphs[offer.node] if task.exclusive else offer.qubits)
        self._allocations.append(Allocation(offer.node, qubits, time_s + offer.duration_s))

    def handle_event(self, event):
        if event.details.get("state") == "error":
            failed_node_id = event.details["node"]
            self._allocations = [allocation for allocation in self._allocations if allocation.node_id != failed_node_id]

    def get_busy_qubits(self, node_id, time_s):
        return {
            qubit
            for allocation in self._allocations
            if allocation.node_id == node_id and allocation.end_s > time_s
            for qubit in allocation.qubits
        }

    def is_legal(self, task, node, time_s):
        coupling_graph = self.coupling_graphs[node.id]
        busy_qubits = self.get_busy_qubits(node.id, time_s)
        free_regions = nx.connected_components(coupling_graph.subgraph(coupling_graph.nodes - busy_qubits))
        duration_s = task.work_s / node.speed + RIG_HOP_S * self._hop_counts[task.origin][node.id]
        return (
            max(map(len, free_regions), default=0) >= task.width
            and not (task.exclusive and busy_qubits)
            and node.state in ("idle", "busy")
            and node.gate_error <= task.max_gate_error
            and time_s + duration_s <= task.deadline_s
        )


def open_test_backend(task_specs, overrides=None):
    """Open a simulator that runs the given tasks. The fleet is one five-qubit node, unless `overrides` changes it."""
    overrides = {"system.nodes": 1} | (overrides or {})
    return hwctl.open_backend("quantum-paper", workload=FixedWorkload(task_specs), set=overrides)


def run_first_fit(backend):
    """Run `backend` to the end, and return the total reward and the tasks' outcomes in order of task id.

    Each step selects the first legal assignment of a task to a node, or waits if there is none.
    """
    total_reward = 0
    observation = backend.reset()
    while True:
        offers = observation.offers
        step_result = backend.step(Assign(offers[0].task, offers[0].node) if offers else Wait())
        total_reward += step_result.reward
        observation = step_result.observation
        if step_result.done:
            return total_reward, [outcome for _, outcome in sorted(backend.workload.outcomes.items())]


@given(st.integers(0, 10**6), st.sampled_from(["line", "ring", "grid", "star"]))
def test_offers_match_reference_model_and_every_task_ends(seed, topology):
    overrides = {
        "system.every_node.coupling": topology,
        "system.every_node.error_every_s": 40,
        "system.every_node.maintenance_every_s": 60,
        "workload.tasks": 25,
        "workload.rate": 2,
        "workload.cancel_share": 0,
    }
    backend = hwctl.open_backend("quantum", set=overrides)
    reference_model = ReferenceModel(backend.fleet)
    rng = random.Random(seed)
    total_metrics = None
    observation = backend.reset(seed, context=RunContext(on_event=reference_model.handle_event))
    while True:
        time_s = observation.time_s
        legal_assignments = {
            (task.id, node.id)
            for task, node in product(observation.tasks, observation.nodes)
            if reference_model.is_legal(task, node, time_s)
        }
        assert {(offer.task, offer.node) for offer in observation.offers} == legal_assignments
        for offer in observation.offers:
            assert nx.is_connected(reference_model.coupling_graphs[offer.node].subgraph(offer.qubits))
            assert reference_model.get_busy_qubits(offer.node, time_s).isdisjoint(offer.qubits)

        rejections = [Reject(task.id) for task in observation.tasks[:1]]
        action = rng.choice([Wait(), *rejections, *observation.offers * 2])
        if action in observation.offers:
            offer = action
            task = next(task for task in observation.tasks if task.id == offer.task)
            assert len(set(offer.qubits)) == task.width
            reference_model.allocate_qubits(task, offer, time_s)
            action = Assign(task.id, offer.node)
        step_result = backend.step(action)
        observation = step_result.observation
        total_metrics = step_result.metrics if total_metrics is None else total_metrics + step_result.metrics
        if step_result.done:
            break
    assert total_metrics.tasks == 25
    assert total_metrics.on_time + total_metrics.expired + total_metrics.failed + total_metrics.rejected == 25
    assert total_metrics.on_time == total_metrics.started - total_metrics.failed


@pytest.mark.full
def test_single_exclusive_node_matches_pollaczek_khinchine_formula():
    workload_table = {
        "tasks": 30_000,
        "rate": 0.25,
        "work_s": 2,
        "work_per_gate_s": 0,
        "exclusive_share": 1,
        "deadline_share": 0,
    }
    metrics = hwctl.run("quantum-paper", agent="fifo", set={"system.nodes": 1, "workload": workload_table}).metrics
    assert metrics["utilisation"] == pytest.approx(0.5, rel=0.02)
    assert metrics["mean_wait_s"] == pytest.approx(0.25 * 2**2 / (2 * (1 - 0.5)), rel=0.05)


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_region_on_line_is_near_optimal(seed, width):
    overrides = {
        "system.every_node.qubits": 9,
        "system.every_node.gate_s": 0,
        "system.draw_seed": seed,
        "system.packing": 0,
    }
    gate_count = 2 * (width - 1)
    backend = open_test_backend([{"width": width, "two_qubit_gates": gate_count, "gates": gate_count}], overrides)
    [node] = backend.fleet.nodes
    [offer] = backend.reset().offers

    def compute_success_probability(qubits):
        gate_success_probability = math.prod((1 - node.gate_error[qubit]) ** 2 for qubit in qubits[:-1])
        return gate_success_probability * math.prod(1 - node.readout_error[qubit] for qubit in qubits)

    contiguous_regions = [qubits for qubits in combinations(range(9), width) if qubits[-1] - qubits[0] < width]
    best_probability = max(map(compute_success_probability, contiguous_regions))
    offered_probability = compute_success_probability(sorted(offer.qubits))
    assert offered_probability > 0.97 * best_probability
    assert offer.fidelity == pytest.approx(offered_probability + (1 - offered_probability) / 2**width)


def test_dead_qubits_and_couplers_partition_node():
    node_table = {"qubits": 8, "readout_error": [0, 0, 1, 0, 0, 0, 0, 0], "gate_error": [0, 0, 0, 0, 0, 1, 0]}
    backend = open_test_backend([{"width": 3}, {"width": 4}], {"system.every_node": node_table})
    _, (narrow_outcome, wide_outcome) = run_first_fit(backend)
    assert sorted(narrow_outcome.qubits) == [3, 4, 5]
    assert wide_outcome.error == "no working node can take it"


@pytest.mark.parametrize(("state", "running_task_status"), [("error", "failed"), ("maintenance", "completed")])
def test_outage_fails_running_task_only_on_error(state, running_task_status):
    fault_table = {"at_s": 0.5, "node": "n1", "state": state, "for_s": 3}
    backend = open_test_backend([{}, {"arrival_s": 1}, {"arrival_s": 1, "deadline_s": 4}], {"faults": [fault_table]})
    _, outcomes = run_first_fit(backend)
    assert [outcome.status for outcome in outcomes] == [running_task_status, "completed", "failed"]
    assert backend.time_s == 4.5


def test_task_fails_when_only_node_is_permanently_down():
    backend = open_test_backend([{"arrival_s": 1}], {"faults": [{"at_s": 0, "node": "n1"}]})
    _, [outcome] = run_first_fit(backend)
    assert outcome.error == "no working node can take it"


def test_cancellation_frees_qubits_immediately():
    backend = open_test_backend([{"width": 5, "work_s": 9, "cancel_s": 2}, {"width": 5, "cancel_s": 1}, {"width": 5}])
    _, outcomes = run_first_fit(backend)
    assert [outcome.status for outcome in outcomes] == ["cancelled", "cancelled", "completed"]
    assert backend.time_s == 3


@pytest.mark.parametrize(
    ("term", "expected_reward"),
    [
        ("completion", 2),
        ("efficiency", 1 + 2 / 3),
        ("fairness", 2 * 0.5),
        ("deadline", 1),
        ("utilisation", 0.5 + 0.3),
        ("priority", 3 + 1),
        ("failure", 1),
        ("duration", 1 + 2),
        ("swap", 1.3 * 4 * 0.5 * 4 / (4 + 5**2 / 2)),
        ("distance", 1),
        ("loss", 7 + 2),
    ],
)
def test_reward_term_matches_definition(term, expected_reward):
    task_specs = [
        {"width": 5, "priority": 3, "coupling": 0.5},
        {"width": 3, "work_s": 2, "origin_index": 1},
        {"width": 6, "priority": 7},
        {"width": 5, "deadline_s": 1.5, "priority": 2},
    ]
    overrides = {"system.nodes": 2, "faults": [{"at_s": 0, "node": "n2"}], "system.reward": {"loss": 0} | {term: 1}}
    total_reward, _ = run_first_fit(open_test_backend(task_specs, overrides))
    assert total_reward == pytest.approx(expected_reward)


def test_illegal_action_raises_and_counts_as_conflict():
    backend = open_test_backend([{}, {"deadline_s": 9}], {"system.reward": {"conflict": -5, "rejection": 2}})
    backend.reset()
    for action, expected_message in (
        (Reject(0), "no deadline"),
        (Assign(0, "n9"), "offers from n1"),
        (Assign(7, "n1"), "not among"),
    ):
        with pytest.raises(hwctl.ActionError, match=expected_message):
            backend.step(action)
    step_result = backend.step(Reject(1))
    assert step_result.reward == 3 * -5 + 2 - 1  # three conflicts, one rejection and the loss of its priority
    assert not step_result.observation.can_wait
    with pytest.raises(hwctl.ActionError, match="would never end"):
        backend.step(Wait())


def test_compiled_episode_batch_matches_backend():
    @kernel
    def run_batch_first_fit(fleet_arrays, episode_batch):
        for episode_index in range(len(episode_batch.tasks)):
            episode = transitions.get_episode(episode_batch, episode_index)
            transitions.reset_episode(fleet_arrays, episode)
            while not transitions.is_finished(episode):
                if transitions.update_offers(fleet_arrays, episode):
                    transitions.select_offer_regions(fleet_arrays, episode)
                    offer = episode.offers[0]
                    region_qubits = episode.offer_regions[0, : episode.tasks[offer.task_id].width]
                    transitions.assign_task(fleet_arrays, episode, offer, region_qubits)
                    transitions.advance_time(fleet_arrays, episode, episode.progress[0].time_s)
                else:
                    transitions.advance_time(fleet_arrays, episode, transitions.find_next_event_s(episode))

    rig = hwctl.load_rig("quantum", {"system.every_node": {}})
    fleet_arrays = build_fleet_arrays(rig.system)
    workload_seeds = [split_seed(seed).workload for seed in range(2000)]
    tasks = np.stack([draw_tasks(rig.workload, 200, 5, np.random.default_rng(seed)) for seed in workload_seeds])
    outages = np.zeros((len(tasks), 0), state_arrays.OUTAGE_DTYPE)
    episode_batch = state_arrays.allocate_episodes(fleet_arrays, 10, tasks, outages, rig.workload.get_typical_scales())
    run_batch_first_fit(fleet_arrays, episode_batch)
    for seed in (0, 1, 1999):
        assert episode_batch.totals["completion"][seed, 0] == hwctl.run(rig, agent="fifo", seed=seed).metrics["on_time"]
