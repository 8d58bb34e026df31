"""An independent SimPy model of the mesh under the earliest-finish policy. It uses only hwctl's `Network` type."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import simpy

from hwctl.domains.mesh import Network


class MeshTask(NamedTuple):
    arrival_s: float
    origin: int
    cycles: float
    size_bytes: float


class ViewEntry(NamedTuple):
    hops: int
    s_per_byte: float
    next_hop: int
    cpu_free_s: float
    """The time at which the device's queue becomes empty, according to its last report."""


def simulate_mesh(
    network: Network, initial_positions: list[complex], tasks: list[MeshTask], seed: int = 0
) -> tuple[list[float], float]:
    """Simulate `tasks` with one worker per device. Return their latencies and the total energy in joules."""
    model = _MeshModel(network, initial_positions, seed)
    model.env.process(model.run_gossip())
    model.env.run(model.env.process(model.submit_tasks(tasks)))
    return model.latencies_s, model.energy_j


class _MeshModel:
    """A SimPy simulation of mobile devices that gossip their queue state and offload tasks to each other.

    Positions and velocities are complex numbers, `x + yj`.
    """

    def __init__(self, network: Network, initial_positions: list[complex], seed: int) -> None:
        rng = random.Random(seed)
        self.env = simpy.Environment()
        self.latencies_s: list[float] = []
        self.energy_j = 0.0
        self._network = network
        self._devices = range(len(initial_positions))
        self._cpu_hz = [device.cpu_hz for device in network.devices]
        self._initial_positions = initial_positions
        self._velocities = [
            rng.uniform(*network.speed_m_per_s) * math.e ** (2j * math.pi * rng.random()) for _ in self._devices
        ]
        self._cpus = [simpy.Resource(self.env) for _ in self._devices]
        self._cpu_free_s = [0.0 for _ in self._devices]
        self._links: dict[tuple[int, int], simpy.Resource] = defaultdict(lambda: simpy.Resource(self.env))
        self._link_free_s: dict[tuple[int, int], float] = defaultdict(float)
        self._link_s_per_byte: list[dict[int, float]] = [{} for _ in self._devices]
        self._views: list[dict[int, ViewEntry]] = [{} for _ in self._devices]
        self._sent_work_s: list[deque[dict[int, float]]] = [
            deque([{}], maxlen=network.max_hops + 1) for _ in self._devices
        ]
        """The work that each device sent to each target, in each of the latest slots."""

    def run_gossip(self) -> Iterator[simpy.Event]:
        messages: list[list[tuple[int, ViewEntry]]] = [[] for _ in self._devices]
        while True:
            self._update_links()
            for device_index in self._devices:
                self._views[device_index] = self._merge_messages(device_index, messages)
                self._sent_work_s[device_index].append({})
            for device_index, view in enumerate(self._views):
                local_entry = ViewEntry(0, 0.0, device_index, self._cpu_free_s[device_index])
                relayed_entries = [
                    (peer_index, entry) for peer_index, entry in view.items() if entry.hops < self._network.max_hops
                ]
                messages[device_index] = [(device_index, local_entry), *relayed_entries]
            yield self.env.timeout(self._network.slot_s)

    def submit_tasks(self, tasks: list[MeshTask]) -> Iterator[simpy.Event]:
        processes = []
        for task in tasks:
            yield self.env.timeout(max(task.arrival_s - self.env.now, 0))
            processes.append(self.env.process(self._run_task(task)))
        yield self.env.all_of(processes)

    def _compute_position(self, device_index: int) -> complex:
        side_m = self._network.side_m
        unreflected_position = self._initial_positions[device_index] + self._velocities[device_index] * self.env.now
        x_m, y_m = (
            side_m - abs(coordinate_m % (2 * side_m) - side_m)
            for coordinate_m in (unreflected_position.real, unreflected_position.imag)
        )
        return complex(x_m, y_m)

    def _update_links(self) -> None:
        network = self._network
        snr_at_1_m = 10 ** ((network.power_dbm - network.loss_db - network.noise_dbm) / 10)
        positions = [self._compute_position(device_index) for device_index in self._devices]
        s_per_byte: list[dict[int, float]] = [{} for _ in self._devices]
        for device_index in self._devices:
            for peer_index in range(device_index):
                distance_m = abs(positions[device_index] - positions[peer_index])
                if distance_m <= network.range_m:
                    snr = snr_at_1_m * max(distance_m, 1) ** -network.loss_exponent
                    bits_per_s = network.bandwidth_hz * math.log2(1 + snr)
                    s_per_byte[device_index][peer_index] = s_per_byte[peer_index][device_index] = 8 / bits_per_s
        self._link_s_per_byte = s_per_byte

    def _merge_messages(self, device_index: int, messages: list[list[tuple[int, ViewEntry]]]) -> dict[int, ViewEntry]:
        view: dict[int, ViewEntry] = {}
        for neighbour_index, link_s_per_byte in self._link_s_per_byte[device_index].items():
            for peer_index, entry in messages[neighbour_index]:
                hop_count = entry.hops + 1
                s_per_byte = entry.s_per_byte + link_s_per_byte
                best_entry = view.get(peer_index)
                if peer_index != device_index and (
                    best_entry is None or (hop_count, s_per_byte) < (best_entry.hops, best_entry.s_per_byte)
                ):
                    view[peer_index] = ViewEntry(hop_count, s_per_byte, neighbour_index, entry.cpu_free_s)
        return view

    def _choose_target(self, task: MeshTask) -> int:
        _, origin_index, cycles, size_bytes = task
        now_s = self.env.now
        target_index = origin_index
        earliest_finish_s = max(self._cpu_free_s[origin_index], now_s) + cycles / self._cpu_hz[origin_index]
        for peer_index, entry in self._views[origin_index].items():
            delivery_s = max(self._link_free_s[origin_index, entry.next_hop], now_s) + size_bytes * entry.s_per_byte
            finish_s = max(delivery_s, entry.cpu_free_s) + cycles / self._cpu_hz[peer_index]
            if finish_s >= earliest_finish_s:
                continue
            unreported_work_by_slot = list(self._sent_work_s[origin_index])[-entry.hops - 1 :]
            finish_s += sum(sent_work_s.get(peer_index, 0) for sent_work_s in unreported_work_by_slot)
            if finish_s < earliest_finish_s:
                target_index = peer_index
                earliest_finish_s = finish_s
        return target_index

    def _run_task(self, task: MeshTask) -> Iterator[simpy.Event]:
        env = self.env
        arrival_s = env.now
        target_index = self._choose_target(task)
        sent_work_s = self._sent_work_s[task.origin][-1]
        sent_work_s[target_index] = sent_work_s.get(target_index, 0) + task.cycles / self._cpu_hz[target_index]

        device_index = task.origin
        while device_index != target_index and target_index in self._views[device_index]:
            next_hop_index = self._views[device_index][target_index].next_hop
            airtime_s = task.size_bytes * self._link_s_per_byte[device_index][next_hop_index]
            self._link_free_s[device_index, next_hop_index] = (
                max(self._link_free_s[device_index, next_hop_index], env.now) + airtime_s
            )
            self.energy_j += self._network.radio_w * airtime_s
            with self._links[device_index, next_hop_index].request() as request:
                yield request
                yield env.timeout(airtime_s)
            device_index = next_hop_index

        service_s = task.cycles / self._cpu_hz[device_index]
        self._cpu_free_s[device_index] = max(self._cpu_free_s[device_index], env.now) + service_s
        self.energy_j += self._network.capacitance_f * self._cpu_hz[device_index] ** 2 * task.cycles
        with self._cpus[device_index].request() as request:
            yield request
            yield env.timeout(service_s)
        self.latencies_s.append(env.now - arrival_s)
