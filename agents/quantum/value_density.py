"""The value-density scheduler: the greedy heuristic for the knapsack problem, with admission control."""

from typing import Annotated, override

from msgspec import Meta
from msgspec.structs import replace

from hwctl.agents.quantum.ranking import RankingScheduler
from hwctl.core import options
from hwctl.domains.quantum.types import Decision, NodeView, Observation, Offer, Reject, TaskView

_GATE_ERROR_UNIT = 0.01


class ValueDensity(RankingScheduler):
    """A scheduler that runs tasks in descending order of value density: `priority / (qubits * work_s)`.

    A task with a deadline is rejected if its density is below the threshold that `options.min_density` sets. A task
    without a deadline is never rejected. The scheduler prefers noisy nodes, which keeps the low-error nodes free for
    the tasks that need them.
    """

    class Options(options.Options, frozen=True):
        """The options of `value-density`: the threshold for rejecting tasks, and the preference for noisy nodes."""

        min_density: Annotated[float, Meta(ge=0, le=1e12, description="a number, zero or more")] = 0.04
        """The admission threshold, relative to the priority per qubit-second of a typical task on one qubit."""
        spare_clean: Annotated[float, Meta(ge=0, le=1e12, description="a number, zero or more")] = 100.0
        """The number of extra unused qubits that the agent accepts to avoid a node whose gate error is 0.01 lower."""

    options: Options

    @override
    def act(self, observation: Observation) -> Decision | None:
        tasks_by_id = {task.id: task for task in observation.tasks}
        min_density = self.options.min_density * observation.typical_priority / observation.typical_work_s

        def is_admissible(task: TaskView, qubit_count: int) -> bool:
            return task.deadline_s is None or _compute_density(task, qubit_count) >= min_density

        for task in observation.tasks:
            if not is_admissible(task, task.width):
                return Reject(task.id)
        offers = [offer for offer in observation.offers if is_admissible(tasks_by_id[offer.task], offer.held)]
        return super().act(replace(observation, offers=offers))

    @override
    def rank_offer(self, offer: Offer, task: TaskView, node: NodeView) -> tuple[float, ...]:
        unused_qubit_count = node.free - offer.held
        noisy_node_bonus = self.options.spare_clean * node.gate_error / _GATE_ERROR_UNIT
        return -_compute_density(task, offer.held), unused_qubit_count - noisy_node_bonus


def _compute_density(task: TaskView, qubit_count: int) -> float:
    """Return the priority per qubit-second of `task` when it occupies `qubit_count` qubits."""
    return task.priority / (qubit_count * task.work_s)
