"""The training problem of the mesh domain, in which each step is one device's choice of a target for one task."""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
from msgspec.structs import replace

from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray, IntArray, RecordArray
from hwctl.core.training.problem import Choices, Problem, Transition
from hwctl.domains.mesh.decision_log import MAX_DECISIONS_PER_TASK, create_decision_log, record_episode, step_episode
from hwctl.domains.mesh.demand import Demand, MeshWorkload
from hwctl.domains.mesh.policy.gossip import VIEW_SIZE
from hwctl.domains.mesh.policy.scoring import compile_policy
from hwctl.domains.mesh.simulation.events import NO_TASK, run_policy
from hwctl.domains.mesh.simulation.state import SimulationState, create_simulation_state
from hwctl.domains.mesh.types import Network, Policy

MAX_TRAINING_DEVICES = 50
"""The number of devices to which `randomise_scenarios` reduces a larger rig, at the same density."""
TASKS_PER_DEVICE = 60
"""The length of an episode that is run by `step`, in tasks per device."""
MAX_REGRET = 5.0
"""The value at which a step's regret is clipped, in mean service times."""
_RANDOMISED_EPISODE_FRACTION = 1 / 3


class EpisodeTrace(NamedTuple):
    """The offloading decisions of one episode in order of time, with the latency that resulted from each."""

    choices: Choices
    """The features of each decision and of its candidates."""
    actions: IntArray
    """The index of the chosen candidate in each decision."""
    devices: IntArray
    """The index of the device that made each decision."""
    latencies: FloatArray
    """The measured latency of each decision's task, in its device's mean service times."""


class PolicyMeasurement(NamedTuple):
    """The task count, mean latency and energy per task of one episode under a policy."""

    task_count: int
    mean_latency_s: float
    energy_per_task_j: float


@dataclass
class Episode:
    """One training episode: the state of a simulated mesh, and the task arrivals that it processes."""

    sim: SimulationState
    arrivals: RecordArray
    pending_task_slot: int = NO_TASK
    """The slot of the task that awaits a decision."""
    taken_outcome_count: int = 0
    """The number of outcomes that `take_new_outcomes` has returned."""

    def get_outcomes(self, start_index: int = 0) -> RecordArray:
        """Return the finished tasks' outcomes in order of finishing, skipping the first `start_index`.

        The latency of each failed task is overwritten with `max_wait_s`.
        """
        outcomes = self.sim.outcomes[start_index : self.sim.scalars["outcome_count"][0]]
        outcomes["latency_s"][outcomes["failed"] > 0] = self.sim.parameters["max_wait_s"][0]
        return outcomes

    def take_new_outcomes(self) -> RecordArray:
        """Consume and return the outcomes of the tasks that have finished since the last call."""
        outcomes = self.get_outcomes(self.taken_outcome_count)
        self.taken_outcome_count += len(outcomes)
        return outcomes


class OffloadingProblem(Problem):
    """A batch of mesh episodes in which a learner chooses where each task runs.

    `step` returns a reward for imitation learning: `best_finish - chosen_finish`, in mean service times. These are the
    times that the task would take on the best device and on the chosen one, computed from the true queues. The
    reward is clipped at `-MAX_REGRET`.

    A task's actual latency is known only many steps later. A learner that needs latencies should run complete episodes
    with `trace_episode`.

    Args:
        rig: A mesh rig. Its faults are ignored.
        episodes: The number of episodes that `step` advances together.
        randomise_scenarios: If true, a third of the episodes get random devices, tasks and loads. The other episodes
            use the rig's network, reduced to at most `MAX_TRAINING_DEVICES` devices. If false, every episode uses the
            rig's network unchanged.

    Raises:
        InputError: If the rig's workload generates no tasks.
    """

    objective = "mean_latency_s"
    evaluation_episodes = 16

    def __init__(self, rig: Rig, episodes: int, randomise_scenarios: bool = True) -> None:
        self._network: Network = rig.system
        self._demand: Demand = rig.workload
        if not MeshWorkload(self._demand, self._network).total_rate > 1e-6:
            raise InputError(f"{rig.path}: the workload generates no tasks, so there is nothing to learn from")
        self._episode_count = episodes
        self._randomise_scenarios = randomise_scenarios
        self._log = create_decision_log(episodes, VIEW_SIZE)

    @override
    def reset(self, seed: int) -> Choices:
        self._rng = np.random.default_rng(seed)
        self.episodes = [self._start_episode() for _ in range(self._episode_count)]
        """The episodes in progress."""
        return self._collect_choices()

    @override
    def step(self, chosen: IntArray) -> Transition:
        rewards = -np.minimum(self._regrets[self._row_offsets + chosen], MAX_REGRET).astype(float)
        has_ended = np.zeros(self._episode_count, bool)
        episode_scores = np.zeros(self._episode_count)
        for episode_index, (episode, action) in enumerate(zip(self.episodes, chosen.tolist(), strict=True)):
            self._advance_episode(episode, action)
            if episode.pending_task_slot == NO_TASK:
                has_ended[episode_index] = True
                episode_scores[episode_index] = episode.get_outcomes()["latency_s"].mean()
                self.episodes[episode_index] = self._start_episode()
        return Transition(self._collect_choices(), rewards, np.ones(self._episode_count), has_ended, episode_scores)

    def trace_episode(self, policy: Policy, rng: np.random.Generator, tasks_per_device: int) -> EpisodeTrace:
        """Run `policy` for one complete, randomly sampled episode, and return the decisions that it made."""
        episode = self._sample_episode(rng, tasks_per_device, self._randomise_scenarios)
        _, view_size = episode.sim.views.shape
        decision_log = create_decision_log(MAX_DECISIONS_PER_TASK * len(episode.arrivals), view_size)
        record_episode(episode.sim, compile_policy(policy), episode.arrivals, decision_log, rng)
        choices, decisions, _ = decision_log.take_decisions()
        outcomes = episode.get_outcomes()
        latencies_by_task_s = outcomes["latency_s"][outcomes["id"].argsort()]
        normalised_latencies = latencies_by_task_s[decisions["task_id"]] / decisions["mean_service_s"]
        return EpisodeTrace(choices, decisions["action"], decisions["device"], normalised_latencies)

    def measure_policy(self, policy: Policy, seed: int, tasks_per_device: int) -> PolicyMeasurement:
        """Return the task count, mean latency and energy per task of one simulated episode under `policy`.

        The episode uses the rig's devices and demand. If the problem was created with `randomise_scenarios=True`, at
        most `MAX_TRAINING_DEVICES` devices are simulated.
        """
        rng = np.random.default_rng(seed)
        episode = self._sample_episode(rng, tasks_per_device, may_randomise=False)
        run_policy(episode.sim, compile_policy(policy), episode.arrivals, np.inf, rng)
        task_count = len(episode.arrivals)
        mean_latency_s = float(episode.get_outcomes()["latency_s"].mean())
        return PolicyMeasurement(task_count, mean_latency_s, float(episode.sim.scalars["energy_j"][0]) / task_count)

    def _start_episode(self) -> Episode:
        episode = self._sample_episode(self._rng, TASKS_PER_DEVICE, self._randomise_scenarios)
        self._advance_episode(episode, action=0)  # No task is pending yet, so the action is ignored.
        return episode

    def _advance_episode(self, episode: Episode, action: int) -> None:
        episode.pending_task_slot = step_episode(
            episode.sim, episode.arrivals, self._log, episode.pending_task_slot, action, self._rng
        )

    def _collect_choices(self) -> Choices:
        choices, decisions, self._regrets = self._log.take_decisions()
        self.decisions = decisions
        """The record of each episode's pending decision, whose `device` field says which device makes it."""
        self._row_offsets = choices.row_offsets
        return choices

    def _sample_episode(self, rng: np.random.Generator, tasks_per_device: int, may_randomise: bool) -> Episode:
        network = self._network
        demand = self._demand
        if may_randomise and rng.random() < _RANDOMISED_EPISODE_FRACTION:
            network = _randomise_network(network, rng)
            demand = _randomise_demand(demand, rng)
        elif self._randomise_scenarios and len(network.devices) > MAX_TRAINING_DEVICES:
            network = _reduce_network(network, demand, rng)
        task_count = tasks_per_device * len(network.devices)
        workload = MeshWorkload(demand, network)
        workload.reset(int(rng.integers(2**63)))
        arrivals = workload.take(0)
        until_s = 0.0
        while len(arrivals) < task_count:
            until_s += (1.2 * task_count - len(arrivals)) / workload.total_rate
            arrivals = np.concatenate([arrivals, workload.take(until_s)])
        sim = create_simulation_state(network, demand, rng).prepare_for_arrivals(task_count)
        return Episode(sim, arrivals[:task_count])


def _randomise_network(network: Network, rng: np.random.Generator) -> Network:
    """Return a variant of `network` with a random device count and density.

    Each device's `arrival_rate` is cleared. With probability 0.5, the devices also get random speeds and worker counts.
    """
    device_count = round(2 * (MAX_TRAINING_DEVICES / 2) ** rng.random())  # Log-uniform, from 2 to the maximum.
    side_factor = rng.uniform(0.3, 1.4)
    network = _resize_network(network, device_count, side_factor, rng)
    devices = [replace(device, arrival_rate=None) for device in network.devices]
    if rng.random() < 0.5:
        speed_sigma = rng.uniform(0, 1.2)
        speed_factors = rng.lognormal(0, speed_sigma, device_count).tolist()
        worker_counts = rng.choice([1, 2, 4, 16], device_count, p=[0.7, 0.1, 0.15, 0.05]).tolist()
        devices = [
            replace(device, cpu_hz=speed_factor * device.cpu_hz, workers=worker_count)
            for device, speed_factor, worker_count in zip(devices, speed_factors, worker_counts, strict=True)
        ]
    return replace(network, devices=devices)


def _randomise_demand(demand: Demand, rng: np.random.Generator) -> Demand:
    """Return `demand` with its task size, task duration, load and burstiness scaled by random factors.

    If `demand.mean_load` is 0, `calm_load` and `burst_load` are first reset to their default values.
    """
    if not demand.mean_load:  # the rig's tasks come only from `arrival_rate`, which a random network does not keep
        default_demand = Demand()
        demand = replace(demand, calm_load=default_demand.calm_load, burst_load=default_demand.burst_load)
    size_factor = 10 ** rng.uniform(-2, 1.5)
    load_factor = rng.uniform(0.2, 1.1)
    duration_factor = 10 ** rng.uniform(-0.7, 0.7)
    burstiness = 10 ** max(rng.uniform(-1.5, 1.5), 0)
    return replace(
        demand,
        size_bytes=tuple(size_factor * duration_factor * range_bound for range_bound in demand.size_bytes),
        cycles=tuple(duration_factor * range_bound for range_bound in demand.cycles),
        calm_load=load_factor * demand.calm_load,
        burst_load=load_factor * burstiness * demand.burst_load,
        burst_s=demand.burst_s / burstiness,
    )


def _reduce_network(network: Network, demand: Demand, rng: np.random.Generator) -> Network:
    """Resample `network` to `MAX_TRAINING_DEVICES` devices, of which at least one generates tasks under `demand`."""
    while True:
        reduced_network = _resize_network(network, MAX_TRAINING_DEVICES, 1.0, rng)
        if demand.compute_arrival_rates(reduced_network).any():
            return reduced_network


def _resize_network(network: Network, device_count: int, side_factor: float, rng: np.random.Generator) -> Network:
    """Return a network of `device_count` devices, sampled with replacement from those of `network`.

    The devices' fixed positions are cleared. The side of the area, `side_m`, is scaled to keep the device density, and
    is then multiplied by `side_factor`.
    """
    device_indices = rng.integers(len(network.devices), size=device_count)
    devices = [replace(network.devices[device_index], x_m=None, y_m=None) for device_index in device_indices]
    side_m = side_factor * network.side_m * (device_count / len(network.devices)) ** 0.5
    return replace(network, devices=devices, side_m=side_m)
