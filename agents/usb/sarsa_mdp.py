"""The two Markov decision processes that the SARSA agent can solve: their states, actions and rewards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from operator import mul
from typing import ClassVar, NamedTuple, override

from hwctl.agents.usb.mix_builder import MixBuilder
from hwctl.core.backend import Step
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.types import Mix, Observation

State = tuple[int, ...]


class SarsaMdp(ABC):
    """The interface that defines the states, actions, rewards and hyperparameters with which `Sarsa` learns.

    Each subclass is one formulation of USB scheduling as a Markov decision process (MDP).
    """

    discount: ClassVar[float]
    windows_per_decision: ClassVar[int] = 1
    """The number of windows for which a selected action is repeated."""
    initial_q_value: ClassVar[float] = 0.0
    """The Q-value of an action that has not been tried."""
    action_count: int
    state_length: int
    """The number of integers in a state."""

    def __init__(self, frame_budget: FrameBudget) -> None:
        self._frame_budget = frame_budget

    @abstractmethod
    def get_state(self, observation: Observation) -> State:
        """Return the current state as a tuple of integers, which is the key of a row in the Q-table."""

    def get_legal_actions(self, state: State) -> Sequence[int]:
        """Return the indices of the actions that are allowed in `state`.

        The default allows all `action_count` actions. An override must return at least one index.

        Args:
            state: A state that `get_state` returned.
        """
        return range(self.action_count)

    @abstractmethod
    def apply_action(self, state: State, action: int, observation: Observation) -> Mix:
        """Convert `action` to the schedule for the next control step. Every subclass must implement this method.

        Args:
            state: The state in which `action` was selected.
            action: One of the indices in `get_legal_actions(state)`.
            observation: The current state of each endpoint's queue.

        Returns:
            Each endpoint's number of transactions per frame.
        """

    @abstractmethod
    def compute_reward(self, state: State, step: Step[Observation, Mix]) -> float:
        """Compute the reward for one completed control step. Every subclass must implement this method.

        An implementation may also update its own counters, so call this exactly once per step.

        Args:
            state: The state in which the step's action was selected.
            step: The record of the completed control step.

        Returns:
            The reward, which is higher for a better step.
        """

    @abstractmethod
    def get_learning_rate(self, update_count: int) -> float:
        """Return the learning rate for a state-action pair. `update_count` is 1 at the pair's first update."""

    @abstractmethod
    def get_epsilon(self, decision_count: int) -> float:
        """Return the probability of a random action after `decision_count` decisions."""


class PaperMdp(SarsaMdp):
    """The Markov decision process of Zhang and Jiang (2014), whose state is each endpoint's transactions per frame.

    With n endpoints, there are 2n + 1 actions:

    - Action 0 changes nothing.
    - Actions 1 to n each add one transaction to an endpoint.
    - The last n actions do the same, and also remove other endpoints' transactions until the rest fit in a frame.

    The reward is the increase in scheduled payload, as a fraction of a frame. It ignores the queues, so this process
    suits only endpoints that always have data.
    """

    discount = 0.9
    initial_q_value = 0.02
    """About the reward for one packet. With zero, a bad random action leaves about 1 seed in 500 below the optimum."""

    def __init__(self, frame_budget: FrameBudget) -> None:
        super().__init__(frame_budget)
        self._endpoints = [frame_budget.endpoints[endpoint_index] for endpoint_index in frame_budget.scheduled_indices]
        self._transaction_bytes = [
            frame_budget.transaction_bytes[endpoint_index] for endpoint_index in frame_budget.scheduled_indices
        ]
        endpoint_count = len(self._endpoints)
        self._eviction_order = sorted(range(endpoint_count), key=self._transaction_bytes.__getitem__)
        self._transaction_counts: State = (0,) * endpoint_count
        self.action_count = 1 + 2 * endpoint_count
        self.state_length = endpoint_count

    @override
    def get_state(self, observation: Observation) -> State:
        return self._transaction_counts

    @override
    def get_legal_actions(self, state: State) -> Sequence[int]:
        return [
            action
            for action in range(self.action_count)
            if self._is_within_budget(self._compute_next_state(state, action))
        ]

    @override
    def apply_action(self, state: State, action: int, observation: Observation) -> Mix:
        self._transaction_counts = self._compute_next_state(state, action)
        return [
            (endpoint.name, float(transaction_count))
            for endpoint, transaction_count in zip(self._endpoints, self._transaction_counts, strict=True)
        ]

    @override
    def compute_reward(self, state: State, step: Step[Observation, Mix]) -> float:
        added_bytes = sum(
            endpoint.packet_bytes * (new_count - old_count)
            for endpoint, old_count, new_count in zip(self._endpoints, state, self._transaction_counts, strict=True)
        )
        return added_bytes / self._frame_budget.timing.frame_bytes

    @override
    def get_learning_rate(self, update_count: int) -> float:
        return 0.5

    @override
    def get_epsilon(self, decision_count: int) -> float:
        return 0.01 * 0.99**decision_count

    def _compute_next_state(self, state: State, action: int) -> State:
        """Return each endpoint's transactions per frame after `action` is taken in `state`.

        With `n = len(state)` endpoints:

        - Action 0 changes nothing.
        - Actions 1 to n add one transaction to endpoint `action - 1`.
        - Actions n + 1 to 2n add one transaction to endpoint `action - n - 1`. While the frame is over its budget, they
          also remove the other endpoints' transactions, smallest first.
        """
        if action == 0:
            return state
        is_replacement, incremented_index = divmod(action - 1, len(state))
        transaction_counts = list(state)
        transaction_counts[incremented_index] += 1
        if is_replacement:  # Removing only one transaction would stall learning at 70% bus utilisation.
            for endpoint_index in self._eviction_order:
                while (
                    endpoint_index != incremented_index
                    and transaction_counts[endpoint_index]
                    and not self._is_within_budget(transaction_counts)
                ):
                    transaction_counts[endpoint_index] -= 1
        return tuple(transaction_counts)

    def _is_within_budget(self, transaction_counts: Iterable[int]) -> bool:
        required_frame_bytes = sum(map(mul, transaction_counts, self._transaction_bytes, strict=True))
        return self._frame_budget.window_frames * required_frame_bytes <= self._frame_budget.schedulable_bytes


class SchedulingRule(NamedTuple):
    """A rule for the order in which queued packets get bus time. Each action of `RuleSelectionMdp` selects one rule.

    An endpoint is deferred if its oldest packet is older than `max_age_deadlines` times its deadline. The order is:

    1. The urgent packets of the endpoints that are not deferred.
    2. The remaining packets of those endpoints.
    3. The packets of the deferred endpoints.
    """

    urgent_windows: float
    """The number of windows before its deadline at which a packet is served first, by value density."""
    max_age_deadlines: float
    """The age of an endpoint's oldest packet, in multiples of its deadline, above which it is served last."""
    allocate_remaining: Callable[[MixBuilder, Iterable[int]], None]
    """The `MixBuilder` method that allocates the packets that are not urgent."""


class RuleSelectionMdp(SarsaMdp):
    """A Markov decision process in which an action selects one of `RULES` for `windows_per_decision` control steps.

    The state is normally the number of endpoints with overdue data, capped at 2. It is `ON_TIME_STATE` instead until
    data is first late, and again after `ON_TIME_THRESHOLD_WINDOWS` consecutive steps without late data.
    `ON_TIME_STATE` allows only `URGENT_FIRST_ACTION`, because exploring cannot improve the reward and could lose data.
    """

    RULES = (
        SchedulingRule(1, 1.5, MixBuilder.allocate_by_age),
        SchedulingRule(1, 1.5, MixBuilder.allocate_by_backlog),
        SchedulingRule(3, 1, MixBuilder.allocate_by_backlog),
        SchedulingRule(3, 1.5, MixBuilder.allocate_by_age),
        SchedulingRule(4, 1.5, MixBuilder.allocate_by_backlog),
        SchedulingRule(4, math.inf, MixBuilder.allocate_by_deadline),
    )
    URGENT_FIRST_ACTION = len(RULES) - 1
    ON_TIME_STATE = (-1,)
    ON_TIME_THRESHOLD_WINDOWS = 250
    THROUGHPUT_WEIGHT = 0.45
    """The weight of throughput in the reward. Loss and throughput both rise with demand, so combining them cancels much
    of the variance that demand causes."""

    discount = 0.5
    windows_per_decision = 32
    action_count = len(RULES)
    state_length = len(ON_TIME_STATE)

    _on_time_window_count = ON_TIME_THRESHOLD_WINDOWS

    @override
    def get_state(self, observation: Observation) -> State:
        if self._on_time_window_count >= self.ON_TIME_THRESHOLD_WINDOWS:
            return self.ON_TIME_STATE
        overdue_endpoint_count = sum(map(bool, observation.overdue_bytes))
        return (min(overdue_endpoint_count, 2),)

    @override
    def get_legal_actions(self, state: State) -> Sequence[int]:
        if state == self.ON_TIME_STATE:
            return (self.URGENT_FIRST_ACTION,)
        return range(self.action_count)

    @override
    def apply_action(self, state: State, action: int, observation: Observation) -> Mix:
        rule = self.RULES[action]
        mix_builder = MixBuilder(self._frame_budget, observation)
        deadlines_s = self._frame_budget.deadlines_s
        normal_endpoint_indices = []
        deferred_endpoint_indices = []
        for endpoint_index in mix_builder.active_indices:
            if queue_segments := observation.queue[endpoint_index]:
                oldest_age_s, _, _ = queue_segments[0]
                if oldest_age_s > rule.max_age_deadlines * deadlines_s[endpoint_index]:
                    deferred_endpoint_indices.append(endpoint_index)
                    continue
            normal_endpoint_indices.append(endpoint_index)
        mix_builder.allocate_urgent_packets(normal_endpoint_indices, rule.urgent_windows)
        rule.allocate_remaining(mix_builder, normal_endpoint_indices)
        rule.allocate_remaining(mix_builder, deferred_endpoint_indices)
        return mix_builder.build()

    @override
    def compute_reward(self, state: State, step: Step[Observation, Mix]) -> float:
        frame_budget = self._frame_budget
        self._on_time_window_count = 0 if step.reward < -1e-9 else self._on_time_window_count + 1
        weighted_bytes = sum(
            endpoint.weight * moved_bytes
            for endpoint, moved_bytes in zip(frame_budget.endpoints, step.observation.moved_bytes, strict=True)
        )
        weighted_throughput = weighted_bytes / (frame_budget.window_frames * frame_budget.timing.frame_bytes)
        return self.THROUGHPUT_WEIGHT * weighted_throughput + (1 - self.THROUGHPUT_WEIGHT) * step.reward

    @override
    def get_learning_rate(self, update_count: int) -> float:
        return max(1 / update_count, 1e-3)

    @override
    def get_epsilon(self, decision_count: int) -> float:
        return max(100 / (100 + decision_count), 0.03)
