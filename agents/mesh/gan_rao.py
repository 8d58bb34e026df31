"""GAN-RAO (Liu et al.): devices learn to imitate an expert, and NSGA-II then trades latency against energy."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Annotated, NamedTuple, cast, override

import numpy as np
from msgspec import Meta

from hwctl.agents.learn import settings
from hwctl.agents.learn.scoring_agent import ScoringAgent, require_learn_extra
from hwctl.agents.learn.settings import PositiveCount, PositiveFraction
from hwctl.agents.mesh.trained_policy import CHECKPOINT_DIRECTORY, TrainedPolicyAgent, export_perceptron
from hwctl.core.agent import TrainingHistory
from hwctl.core.budget import Budget, BudgetStage
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FloatArray
from hwctl.core.metrics import MetricSummary
from hwctl.core.options import Fraction, PositiveSeconds
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import ProblemFactory
from hwctl.domains.mesh.problem import OffloadingProblem
from hwctl.domains.mesh.types import Network, NonNegative, Observation, PerceptronWidth, Policy

if TYPE_CHECKING:
    from torch import nn

RewardWeight = Annotated[float, Meta(ge=0, le=100, description="a number from 0 to 100")]

_FRONT_KEY = "front"
"""The name of the checkpoint's array that holds the Pareto front."""
# The columns of that array: the two objectives, and then the search parameters.
_LATENCY_COLUMN, _ENERGY_COLUMN, _FIRST_PARAMETER_COLUMN = range(3)
_PARAMETER_COUNT = 4
_FRONT_SPEC = ArraySpec((Dimension("point count", min_size=0), _FIRST_PARAMETER_COLUMN + _PARAMETER_COUNT), np.float64)


class ParetoPoint(NamedTuple):
    """A policy on the latency-energy Pareto front, with its mean latency and energy as measured during training."""

    latency_s: float
    """The mean latency of a task, in seconds."""
    energy_j: float
    """The mean energy per task, in joules."""
    policy: Policy
    """The policy that achieves these values."""


class GanRao(TrainedPolicyAgent, ScoringAgent[Network, Observation, Policy]):
    """An offloading agent whose neural network imitates the `expert` agent.

    The network sees only what a device knows locally or from its peers' gossip messages. Training also finds a Pareto
    front of policies that trade latency against energy. The options `max_energy_j` and `max_latency_s` select a policy
    from that front.
    """

    class Options(settings.Ppo, frozen=True):
        """The options of `gan-rao`: the energy and latency limits that select a policy, and the training settings."""

        max_energy_j: NonNegative | None = None
        """The limit on the mean energy per task. The agent uses the fastest point within it."""
        max_latency_s: PositiveSeconds | None = None
        """The limit on the mean latency. If it is set, the agent uses the lowest-energy point within both limits."""
        width: PerceptronWidth = 32
        episodes: PositiveCount = 4
        rollout: PositiveCount = 150
        """The number of tasks per device in an episode."""
        learning_rate: PositiveFraction = 6e-3
        batch: PositiveCount = 1024
        discount: PositiveFraction = 0.7
        trace: Fraction = 0.8
        entropy: Fraction = 0.0
        epochs: PositiveCount = 1
        imitation: RewardWeight = 0.3
        """The initial weight of the discriminator's reward."""
        latency: RewardWeight = 1.0
        """The weight of the measured latency in the reward."""
        cloning: Fraction = 0.05
        """The fraction of the training budget for behavioural cloning, before GAIL."""
        searching: Fraction = 0.4
        """The fraction of the training budget for the search of the Pareto front, after GAIL."""

        def __post_init__(self) -> None:
            if self.cloning + self.searching > 1:
                raise ValueError("cloning and searching are fractions of one budget, so their sum must be at most 1")

    options: Options
    algorithm = "gan-rao"
    default_checkpoint = CHECKPOINT_DIRECTORY / "gan-rao.safetensors"

    @property
    def front(self) -> list[ParetoPoint]:
        """The points of the latency-energy Pareto front, fastest first.

        The list is empty if training stopped before its last stage, which searches for the front.
        """
        return [
            ParetoPoint(
                latency_s=float(front_row[_LATENCY_COLUMN]),
                energy_j=float(front_row[_ENERGY_COLUMN]),
                policy=self._build_parameterised_policy(front_row[_FIRST_PARAMETER_COLUMN:]),
            )
            for front_row in self.weights.get(_FRONT_KEY, [])
        ]

    @property
    @override
    def training_history(self) -> TrainingHistory:
        pareto_front: list[MetricSummary] = [
            {"mean_latency_s": point.latency_s, "energy_per_task_j": point.energy_j} for point in self.front
        ]
        return TrainingHistory(self.learning_curve, pareto_front)

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().check_checkpoint(checkpoint)
        if _FRONT_KEY in checkpoint.arrays:
            checkpoint.check_arrays({_FRONT_KEY: _FRONT_SPEC})

    @override
    def build_policy(self) -> Policy:
        """Return the policy on the Pareto front that best fits `options.max_energy_j` and `options.max_latency_s`.

        - If `max_latency_s` is set, the result is the lowest-energy policy within the limits.
        - If only `max_energy_j` is set, the result is the fastest policy within that limit.
        - If neither is set, the result is the fastest policy. Without a front, it is the unmodified network's policy.

        Raises:
            InputError: A limit is set, and the checkpoint has no front or no point within the limits.
        """
        max_energy_j = self.options.max_energy_j
        max_latency_s = self.options.max_latency_s
        pareto_front = self.front
        if max_energy_j is None and max_latency_s is None:
            return (
                pareto_front[0].policy if pareto_front else self._build_parameterised_policy(np.zeros(_PARAMETER_COUNT))
            )
        if not pareto_front:
            raise InputError(
                "agent.max_energy_j and agent.max_latency_s need a Pareto front, but this checkpoint's training "
                "stopped before the search for one; train it longer"
            )
        feasible_points = [
            point
            for point in pareto_front
            if (max_energy_j is None or point.energy_j <= max_energy_j)
            and (max_latency_s is None or point.latency_s <= max_latency_s)
        ]
        if not feasible_points:
            front_description = ", ".join(
                f"{point.latency_s:.3g} s at {point.energy_j:.3g} J" for point in pareto_front
            )
            raise InputError(
                f"no point of the front is within agent.max_energy_j and max_latency_s; it has {front_description}"
            )
        return feasible_points[0].policy if max_latency_s is None else feasible_points[-1].policy

    @override
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        """Train the network to imitate the `expert` agent, then search for the latency-energy Pareto front.

        The stages are behavioural cloning, generative adversarial imitation learning (GAIL) and the genetic algorithm
        NSGA-II. Cloning is skipped if the agent already has weights.

        Yields:
            The number of simulated tasks in each round.
        """
        with require_learn_extra():
            from hwctl.agents.learn.training_loop import run_training_loop
            from hwctl.agents.mesh.imitation import clone_expert, train_gail
            from hwctl.agents.mesh.pareto_front import search_pareto_front

        options = self.options
        rng = np.random.default_rng(seed)
        problem = cast(OffloadingProblem, problems(1))
        cloning_end_fraction = 0 if self.weights else options.cloning
        gail_end_fraction = 1 - options.searching
        self.weights.pop(_FRONT_KEY, None)

        def train_network(network: nn.Module) -> Generator[int]:
            yield 0  # An empty round stores the initial weights, in case the next two stages have no budget.
            yield from clone_expert(network, problem, options, BudgetStage(budget, 0, cloning_end_fraction), rng)
            yield from train_gail(
                network, problem, options, BudgetStage(budget, cloning_end_fraction, gail_end_fraction), rng
            )

        yield from run_training_loop(self.weights, lambda: self.build_network(problem.reset(0)), train_network, seed)
        search_budget = BudgetStage(budget, gail_end_fraction, 1)
        for task_count, pareto_front in search_pareto_front(
            self._build_parameterised_policy, problem, search_budget, rng
        ):
            self.weights[_FRONT_KEY] = pareto_front
            yield task_count

    def _build_parameterised_policy(self, search_parameters: FloatArray) -> Policy:
        """Return a policy that scores each candidate device by the network's output, minus penalties, plus noise.

        `search_parameters` holds the four values that the Pareto front search varies: the square root of the energy
        penalty's weight, the penalty for offloading, the penalty per hop, and the noise scale.
        """
        sqrt_energy_weight, offload_cost, hop_cost, noise_scale = search_parameters.tolist()
        feature_weights = {"energy_ratio": -(sqrt_energy_weight**2), "remote": -offload_cost, "hops": -hop_cost}
        return Policy("gan-rao", feature_weights, export_perceptron(self.weights), noise=noise_scale)
