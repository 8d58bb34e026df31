"""The scheduler that maximises each task's fidelity at the expense of the fleet's throughput."""

import math
from typing import override

from hwctl.agents.quantum.ranking import Scheduler
from hwctl.core import options
from hwctl.domains.quantum.types import Assign, Decision, Observation, Offer, Wait


class BestFidelity(Scheduler):
    """A scheduler that makes each task wait for the qubits that give it the highest predicted fidelity.

    A task starts on the best free qubits as soon as one of these conditions holds:

    - Its fidelity on those qubits is within `options.tolerance` of its best possible fidelity.
    - Further waiting could make it miss its deadline.
    - No task is running on any node.
    """

    class Options(options.Options, frozen=True):
        """The options of `best-fidelity`, which set how much fidelity a task may lose to start sooner."""

        tolerance: options.Fraction = 0.001
        """The largest loss of predicted fidelity that the agent accepts instead of waiting."""

    options: Options

    @override
    def act(self, observation: Observation) -> Decision:
        best_offers: dict[int, Offer] = {}
        for offer in sorted(observation.offers, key=lambda offer: offer.fidelity):
            best_offers[offer.task] = offer
        is_fleet_idle = not any(node.running for node in observation.nodes)
        max_wait_s = max(node.longest_left_s for node in observation.nodes)
        for task in sorted(observation.tasks, key=lambda task: (-task.priority, task.deadline_s or math.inf)):
            if task.id not in best_offers:
                continue
            offer = best_offers[task.id]
            # In the worst case, every pending task needs the same qubits and runs first.
            latest_end_s = observation.time_s + max_wait_s + observation.pending * offer.duration_s
            is_urgent = task.deadline_s is not None and latest_end_s > task.deadline_s
            is_within_tolerance = offer.fidelity >= task.best_fidelity - self.options.tolerance
            if is_within_tolerance or is_urgent or is_fleet_idle:
                return Assign(offer.task, offer.node)
        return Wait()
