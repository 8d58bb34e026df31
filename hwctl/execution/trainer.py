"""The algorithm-independent training loop, which handles the budget, evaluations and checkpoints."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from threadpoolctl import threadpool_limits

from hwctl.core.agent import Evaluation, Learner
from hwctl.core.backend import RunContext
from hwctl.core.budget import Budget
from hwctl.core.config.rig import Rig
from hwctl.core.errors import AgentError, HwctlError, InputError
from hwctl.core.factory import AgentLike, build_backend, create_agent_factories
from hwctl.core.horizon import Horizon
from hwctl.core.loop import run_loop
from hwctl.core.results.confidence_intervals import compute_interval
from hwctl.core.seeds import split_seed
from hwctl.core.support.locks import lock_output_file
from hwctl.core.support.user_errors import UserCodeGuard
from hwctl.core.training.problem import evaluate_policy
from hwctl.core.training.trained_agent import Trained
from hwctl.execution.runner import ProgressCallback

DEFAULT_MINUTES = 0.5
EVALUATION_COUNT = 10
"""The maximum number of evaluations in one training."""
CHECKPOINT_INTERVAL_S = 10.0
_MAX_BUDGET = 1e18
"""The exclusive upper bound of `minutes` and `steps`."""
_EVALUATION_SEED = 2**63
"""The seed of the evaluation episodes. It exceeds every training seed, so those episodes are never trained on."""

_AnyLearner = Learner[Any, Any, Any]


class TrainingResult(Struct, frozen=True):
    """The result of `hwctl.train`: the checkpoint's path, the number of training steps and the learning curve."""

    agent: str
    """The name of the agent, as it was specified."""
    checkpoint: Path
    """The path of the written checkpoint."""
    steps: int
    """The number of environment steps in this training, excluding any before it was resumed."""
    objective: str | None = None
    """The name of the quantity that the scores in `curve` measure, or None for an agent that learns online."""
    curve: list[Evaluation] = []
    """The learning curve, including the evaluations of earlier trainings. Empty for an agent that learns online."""


def train_agent(
    rig: Rig,
    *,
    out: Path,
    agent: AgentLike | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: bool = False,
    force: bool = False,
    progress: ProgressCallback | None = None,
    on_evaluation: Callable[[Evaluation], None] | None = None,
) -> TrainingResult:
    """Train an agent on the loaded `rig`, and write its checkpoint to `out`. See `hwctl.train` for the arguments."""
    _check_budget(minutes, steps)
    with lock_output_file(out, force=True):
        if out.exists() and not (resume or force):
            raise InputError(f"{out} exists; choose another file, or use --resume to continue or --force to replace it")
        agent_name, learner = _build_learner(rig, agent, seed, resume_path=out if resume else None)
        evaluator = _Evaluator(rig, learner, on_evaluation) if isinstance(learner, Trained) else None
        budget = Budget(steps, 60 * (minutes or DEFAULT_MINUTES))
        with (
            _save_on_completion(learner, out, budget),
            UserCodeGuard(AgentError, "training failed", passthrough=(HwctlError, OSError)),
        ):
            training_rounds = (
                evaluator.start_training(budget, seed) if evaluator else _iter_online_rounds(rig, learner, seed)
            )
            with closing(training_rounds):
                _run_rounds(training_rounds, learner, evaluator, budget, out, progress)
            if evaluator:
                evaluator.evaluate(budget)
    if evaluator:
        return TrainingResult(agent_name, out, budget.spent_steps, evaluator.objective, evaluator.learning_curve)
    return TrainingResult(agent_name, out, budget.spent_steps)


@contextmanager
def _save_on_completion(learner: _AnyLearner, checkpoint_path: Path, budget: Budget) -> Iterator[None]:
    """Save `learner` to `checkpoint_path` when the `with` block ends without an exception.

    Raises:
        KeyboardInterrupt: The block was interrupted. `learner` is saved first if `budget` has any spent steps.
    """
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if budget.spent_steps:
            learner.save(checkpoint_path)
            interrupt.add_note(
                f"The checkpoint after {budget.spent_steps:,} steps is {checkpoint_path}; use --resume to continue"
            )
        raise
    learner.save(checkpoint_path)


def _check_budget(minutes: float | None, steps: int | None) -> None:
    budget_limits = [budget_limit for budget_limit in (minutes, steps) if budget_limit is not None]
    if len(budget_limits) > 1 or not all(0 < budget_limit < _MAX_BUDGET for budget_limit in budget_limits):
        raise InputError("specify either minutes or steps, with a value greater than zero")


def _build_learner(rig: Rig, agent: AgentLike | None, seed: int, resume_path: Path | None) -> tuple[str, _AnyLearner]:
    """Build `agent`, or the rig's agent if it is None, and load the checkpoint at `resume_path` if one is given.

    Returns:
        The agent's name and its instance.

    Raises:
        InputError: The agent is not a `Learner`, or it is specified with `@FILE` although `resume_path` is given.
    """
    [factory] = create_agent_factories(rig, [agent or rig.agent])
    if resume_path:
        if factory.checkpoint:
            raise InputError(f"--resume continues from {resume_path}, so specify the agent without @FILE")
        factory = factory._replace(checkpoint=resume_path)
    learner = factory.build(rig, seed, untrained=True)
    if not isinstance(learner, Learner):
        raise InputError(f"the agent {factory.name} is not trainable")
    return factory.name, learner


def _run_rounds(
    training_rounds: Generator[int],
    learner: _AnyLearner,
    evaluator: _Evaluator | None,
    budget: Budget,
    checkpoint_path: Path,
    report_progress: ProgressCallback | None,
) -> None:
    """Advance training until the budget is spent, with periodic evaluations and checkpoints.

    Args:
        training_rounds: A generator that runs one training round per iteration, and yields the round's count of
            environment steps.
        learner: The agent that `training_rounds` trains.
        evaluator: The agent's evaluator, or None if the agent learns online.
        budget: The training limit, in steps or seconds. Each round's step count is added to `budget.spent_steps`.
        checkpoint_path: The file to which `learner` is saved about every `CHECKPOINT_INTERVAL_S` seconds.
        report_progress: A callback that receives the spent fraction of `budget`.
    """
    # A new checkpoint is written after the first round, but an existing one is kept for a full interval.
    next_checkpoint_s = CHECKPOINT_INTERVAL_S if checkpoint_path.exists() else 0.0
    for step_count in training_rounds:
        budget.spent_steps += step_count
        if not budget.spent_steps:
            continue
        if budget.fraction == 1:
            return
        if report_progress:
            report_progress(budget.fraction)
        if evaluator and evaluator.is_due(budget):
            evaluator.evaluate(budget)
        if budget.spent_s > next_checkpoint_s:
            learner.save(checkpoint_path)
            next_checkpoint_s = budget.spent_s + CHECKPOINT_INTERVAL_S


class _Evaluator:
    """A helper that starts a `Trained` agent's training, and scores the agent on held-out episodes.

    Args:
        rig: The rig that defines the training environment.
        learner: The agent, whose learning curve receives the scores.
        on_evaluation: A callback that receives each new point of the learning curve.
    """

    def __init__(
        self, rig: Rig, learner: Trained[Any, Any, Any], on_evaluation: Callable[[Evaluation], None] | None
    ) -> None:
        self._learner = learner
        self._on_evaluation = on_evaluation
        self._create_problem = learner.create_problem_factory(rig)
        episode_count = self._create_problem(1).evaluation_episodes
        self._problem = self._create_problem(episode_count)
        # Take the first candidate in every episode, which compiles the problem before the budget's clock starts.
        self._problem.step(0 * self._problem.reset(0).counts)
        self._resume_point = learner.learning_curve[-1] if learner.learning_curve else Evaluation(0, 0, 0, 0)
        self._next_evaluation_fraction = 1 / EVALUATION_COUNT
        self._total_evaluation_s = 0.0

    @property
    def objective(self) -> str:
        """The name of the quantity that the scores measure."""
        return self._problem.objective

    @property
    def learning_curve(self) -> list[Evaluation]:
        """All evaluations of the agent, including those of earlier trainings."""
        return self._learner.learning_curve

    def start_training(self, budget: Budget, seed: int) -> Generator[int]:
        """Return a generator that runs one training round per iteration, and yields that round's step count."""
        # The earlier step count is part of the seed, so that a resumed training gets new episodes.
        rng = np.random.default_rng([split_seed(seed).workload, self._resume_point.steps])
        return self._learner.train(self._create_problem, budget, int(rng.integers(2**63)))

    def is_due(self, budget: Budget) -> bool:
        """Return whether the next evaluation should run now.

        An evaluation is due after each `1 / EVALUATION_COUNT` of `budget`. If `budget` is a time limit, the evaluation
        is postponed while earlier evaluations account for 10% or more of the elapsed time.
        """
        if budget.fraction < self._next_evaluation_fraction:
            return False
        return bool(budget.steps) or self._total_evaluation_s < budget.spent_s / 10

    def evaluate(self, budget: Budget) -> None:
        """Score the agent on the held-out episodes, and append the result to its learning curve."""
        started_s = budget.spent_s
        with threadpool_limits(1):  # The matrices are so small that BLAS threads only contend with each other.
            score_interval = compute_interval(
                evaluate_policy(self._problem, self._learner.choose, _EVALUATION_SEED).tolist()
            )
        self._total_evaluation_s += budget.spent_s - started_s
        evaluation = Evaluation(
            steps=self._resume_point.steps + budget.spent_steps,
            training_s=self._resume_point.training_s + started_s,
            score=score_interval.mean or 0,
            ci95=score_interval.ci95 or 0,
        )
        self.learning_curve.append(evaluation)
        self._next_evaluation_fraction = (int(budget.fraction * EVALUATION_COUNT) + 1) / EVALUATION_COUNT
        if self._on_evaluation:
            self._on_evaluation(evaluation)


def _iter_online_rounds(rig: Rig, learner: _AnyLearner, seed: int) -> Generator[int]:
    """Train an online learner by running simulated episodes indefinitely. Yield 1 (the step count) after each step."""
    backend = build_backend(rig, "sim")
    context = RunContext(output_mode="discard")
    # These seeds are far from those of runs and comparisons, so that an agent is not evaluated on its training data.
    first_seed = 2**62 + split_seed(seed).workload % 2**61
    for episode_seed in count(first_seed):
        with closing(run_loop(backend, learner, episode_seed, Horizon(), context)) as step_records:
            for _ in step_records:
                yield 1
