"""The base class for agents that are trained offline on their domain's `Problem`."""

from abc import abstractmethod
from collections.abc import Generator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, override

import numpy as np

from hwctl.core.agent import Evaluation, Learner, TrainingHistory
from hwctl.core.budget import Budget
from hwctl.core.config.rig import Rig
from hwctl.core.errors import AgentError, InputError
from hwctl.core.jit.arrays import IntArray
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from hwctl.core.training.problem import Choices, ProblemFactory

Weights = dict[str, Any]
"""NumPy arrays by name."""
_LEARNING_CURVE_KEY = "learning_curve"
_LEARNING_CURVE_COLUMN_COUNT = 4
_LEARNING_CURVE_SPEC = ArraySpec((Dimension("evaluation count", min_size=0), _LEARNING_CURVE_COLUMN_COUNT), np.float64)


class Trained[System, Observation, Action](Learner[System, Observation, Action]):
    """The base class for agents that `hwctl train` trains offline, in a vectorised environment (a `Problem`).

    A subclass must define `train`, `choose` and `act`, and keep everything that it learns in `weights`. This class
    saves and loads checkpoints, and stores the learning curve.

    Args:
        options: The agent's validated options, an instance of its `Options` class.
        system: The rig's `[system]` table, as the domain's system type.
        seed: The seed for the agent's random number generators.
    """

    default_checkpoint: ClassVar[Path | None] = None
    """The checkpoint to load if the user names none. Without either, the agent can be trained but cannot run."""
    checkpoint_name: ClassVar[str]
    """The name that identifies this class in checkpoint files. It defaults to the class name, and is not inherited."""

    def __init__(self, options: Any, system: System, seed: int) -> None:
        super().__init__(options, system, seed)
        self.weights: Weights = {}
        """The learned NumPy arrays by name. It is empty until the agent is trained or loads a checkpoint."""
        self.learning_curve: list[Evaluation] = []
        """The evaluations made during training, in chronological order."""

    @abstractmethod
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        """Train the agent, updating `weights` and yielding after each round of training.

        The generator never ends by itself. The caller stops iterating when `budget` is spent.

        Args:
            problems: A function that creates a `Problem` with the given number of episodes.
            budget: The training limit, whose `fraction` can drive schedules such as a decaying learning rate.
            seed: The seed for the training's episodes and other random numbers.

        Yields:
            The number of steps in each round, summed over episodes, after `weights` has been updated.
        """

    @abstractmethod
    def choose(self, choices: Choices) -> IntArray:
        """Select a candidate action for each episode in `choices`, using the current `weights` and no exploration.

        Args:
            choices: The pending decision of each episode.

        Returns:
            The index of the selected candidate within each episode.
        """

    @property
    @override
    def training_history(self) -> TrainingHistory:
        return TrainingHistory(self.learning_curve)

    @override
    def save(self, path: Path) -> None:
        """Atomically write `weights` and `learning_curve` to a safetensors checkpoint.

        Args:
            path: The checkpoint file to create or replace.

        Raises:
            AgentError: If a weight is NaN or infinite. The file is then unchanged.
        """
        if not all(np.isfinite(array).all() for array in self.weights.values()):
            raise AgentError(f"some weights are NaN or infinite, so {path} is left as it was")
        curve_rows = [
            (evaluation.steps, evaluation.training_s, evaluation.score, evaluation.ci95)
            for evaluation in self.learning_curve
        ]
        curve_array = np.array(curve_rows).reshape(-1, _LEARNING_CURVE_COLUMN_COUNT)
        write_checkpoint(path, self.weights | {_LEARNING_CURVE_KEY: curve_array}, self._checkpoint_identity)

    @override
    def load(self, path: Path) -> None:
        """Replace `weights` and `learning_curve` with those in a checkpoint.

        Args:
            path: A checkpoint file that `save` wrote.

        Raises:
            InputError: If the file is missing or damaged, has a newer format, or is for another agent or domain.
        """
        checkpoint = read_checkpoint(path, self._checkpoint_identity)
        checkpoint.arrays.setdefault(_LEARNING_CURVE_KEY, np.empty((0, _LEARNING_CURVE_COLUMN_COUNT)))
        checkpoint.check_arrays({_LEARNING_CURVE_KEY: _LEARNING_CURVE_SPEC})
        curve_rows = checkpoint.arrays.pop(_LEARNING_CURVE_KEY).tolist()
        self.check_checkpoint(checkpoint)
        self.weights = checkpoint.arrays
        self.learning_curve = [Evaluation(int(step_count), *other_fields) for step_count, *other_fields in curve_rows]

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Validate a checkpoint before `load` uses it. The default accepts any arrays.

        Args:
            checkpoint: The stored weights. An override passes their expected shapes to `checkpoint.check_arrays`.

        Raises:
            InputError: If the agent cannot use the weights.
        """

    def create_problem_factory(self, rig: Rig) -> ProblemFactory:
        """Return a factory for the training environment. By default, it creates the `Problem` of the rig's domain.

        Args:
            rig: The rig to train on.

        Returns:
            A function that creates a `Problem` with the given number of episodes.

        Raises:
            InputError: If the rig's domain has no `Problem`.
        """
        if rig.domain.problem is None:
            raise InputError(f'domain "{rig.domain.name}" has no Problem to train on')
        return partial(resolve_name(rig.domain.problem), rig)

    @property
    def checkpoint_agent_name(self) -> str:
        """The agent name that is stored in checkpoints. An agent loads only checkpoints with the same name."""
        return _get_checkpoint_name(type(self))

    @property
    def _checkpoint_identity(self) -> str:
        return f"the agent {self.checkpoint_agent_name} for a {_get_checkpoint_name(type(self.system))}"


def _get_checkpoint_name(cls: type) -> str:
    """Return the name that identifies an agent or system class in checkpoints.

    This is the class's own `checkpoint_name`, or else its `__name__`. Built-in classes set `checkpoint_name`, so that
    renaming them does not invalidate checkpoints.
    """
    return str(vars(cls).get("checkpoint_name", cls.__name__))
