"""The base class of agents that train a `Scorer` network with PPO, DQN, A2C or A3C. Only training needs torch."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, override

from hwctl.agents.learn import settings
from hwctl.agents.learn.numpy_inference import compute_scores
from hwctl.agents.learn.scorer_specs import FeatureCounts, build_scorer_specs
from hwctl.core import registry
from hwctl.core.budget import Budget
from hwctl.core.jit.arrays import IntArray
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import Choices, ProblemFactory
from hwctl.core.training.trained_agent import Trained

if TYPE_CHECKING:
    from torch import nn


class ScoringAgent[System, Observation, Action](Trained[System, Observation, Action]):
    """A trained agent that scores each candidate action with a neural network, and selects the highest-scoring one."""

    algorithm: ClassVar[str]
    """The name of the algorithm's module in `hwctl.agents.learn`, and of the function in that module."""
    options: settings.AlgorithmSettings
    """The algorithm's hyperparameters."""
    feature_counts: ClassVar[FeatureCounts | None] = None
    """The input sizes of the `Scorer`, against which checkpoints are validated. With None, they are not validated."""

    @property
    @override
    def checkpoint_agent_name(self) -> str:
        return self.algorithm.capitalize()

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self.feature_counts:
            checkpoint.check_arrays(build_scorer_specs(self.feature_counts))

    @override
    def choose(self, choices: Choices) -> IntArray:
        return choices.best(compute_scores(self.weights, choices))

    @override
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        with require_learn_extra():
            from hwctl.agents.learn.training_loop import run_training_loop

            run_algorithm = resolve_name(f"hwctl.agents.learn.{self.algorithm}:{self.algorithm}")
        example_choices = problems(1).reset(0)
        yield from run_training_loop(
            self.weights,
            build_network=partial(self.build_network, example_choices),
            train_network=lambda network: run_algorithm(network, problems, self.options, budget, seed),
            seed=seed,
        )

    def build_network(self, example_choices: Choices) -> nn.Module:
        """Create the untrained network, which is a `Scorer` by default.

        An override must return a module that maps `Choices` to a `NetworkOutput`. If the module's parameter names or
        shapes differ from those of a `Scorer`, also override `choose` and `check_checkpoint`.

        Args:
            example_choices: Any `Choices` of the problem. The default reads only its numbers of feature columns.

        Returns:
            The network. If the agent already has `weights`, the network's parameters must have the same shapes.
        """
        from hwctl.agents.learn.networks import Scorer

        return Scorer(example_choices, self.hidden_width)

    @property
    def hidden_width(self) -> int:
        """The width of the network's hidden layers, from `weights` if the agent has any, else `options.width`."""
        if "state.bias" in self.weights:
            return len(self.weights["state.bias"])
        return self.options.width


@contextmanager
def require_learn_extra() -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block into an error that says how to install the `learn` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise registry.make_missing_package_error("training", error, ["learn"]) from None
