"""Base classes for agents, which map observations to actions."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct, field

from hwctl.core import options
from hwctl.core.backend import RunContext, Step
from hwctl.core.metrics import MetricSummary


class Evaluation(Struct, frozen=True):
    """One point of a learning curve: the agent's score on fixed evaluation episodes."""

    steps: int
    """The number of training steps so far, including those before any resume."""
    training_s: float
    """The training time so far in seconds, including the time before any resume."""
    score: float
    """The mean of the problem's objective over the evaluation episodes."""
    ci95: float
    """The half-width of the 95% confidence interval of `score`."""


class TrainingHistory(Struct, frozen=True, omit_defaults=True):
    """The learning curve and Pareto front from an agent's training. Runs and comparisons store them for reports."""

    learning_curve: list[Evaluation] = field(default_factory=list, name="curve")
    """The evaluations made during training, in chronological order."""
    pareto_front: list[MetricSummary] = field(default_factory=list, name="front")
    """The metrics of each trade-off between objectives that the agent can be configured for."""


class Agent[System, Observation, Action](ABC):
    """A controller that maps observations to actions.

    An agent receives only observations, so the same agent runs on a simulator and on a real backend. A subclass must
    define `act`, and may define `observe` and a nested `Options` class.

    Args:
        options: The agent's validated options, an instance of its `Options` class.
        system: The rig's `[system]` table, as the domain's system type.
        seed: The seed for the agent's random number generators.
    """

    Options: ClassVar[type[options.Options]] = options.Options
    """The schema of the rig's `[agent]` table. By default, the agent has no options."""
    requires_true_state: ClassVar[bool] = False
    """Whether the agent needs state that only a simulator knows. Such an agent is rejected on a real backend."""
    base_directory = Path()
    """The directory that relative paths in `options` are resolved against. It is set after `__init__` returns."""
    context = RunContext()
    """The settings of the run for which the agent was built. It is set once, after `__init__` returns."""

    def __init__(self, options: Any, system: System, seed: int) -> None:
        self.options = options
        """The agent's validated options."""
        self.system = system
        """The description of the controlled system."""
        self.seed = seed
        """The seed for the agent's random number generators."""

    @abstractmethod
    def act(self, observation: Observation) -> Action | None:
        """Choose the action for the next step.

        Every agent must implement this method. If it raises an exception, the run ends with `AgentError`, and the
        backend enters its safe state.

        Args:
            observation: The backend's latest observation.

        Returns:
            The action to apply, or None to keep the previous action in effect. In the quantum domain, None means wait.
        """

    def observe(self, step: Step[Observation, Action]) -> None:
        """Process the result of the last action. The control loop calls this method after every step.

        The default does nothing. An agent that learns online overrides it to update its policy.

        Args:
            step: The applied action, its reward and metrics, and the next observation.
        """

    @property
    def training_history(self) -> TrainingHistory:
        """The learning curve and Pareto front from the agent's training.

        The default is an empty history. A trained agent overrides this property so that reports can plot its training.
        """
        return TrainingHistory()


class Learner[System, Observation, Action](Agent[System, Observation, Action]):
    """An agent that can be trained with `hwctl train`, and loaded from a checkpoint with `--agent NAME@FILE`.

    A subclass must define `save` and `load` as well as `act`. The constructor arguments are those of `Agent`.
    """

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the agent's learned state to a checkpoint.

        Every learner must implement this method. It must write a file that `load` can read.

        Args:
            path: The checkpoint file to create or replace.
        """

    @abstractmethod
    def load(self, path: Path) -> None:
        """Restore the agent's learned state from a checkpoint.

        Every learner must implement this method. hwctl calls it after it has constructed the agent.

        Args:
            path: A checkpoint file that `save` wrote.

        Raises:
            InputError: If the file is missing, damaged or written by another agent.
        """
