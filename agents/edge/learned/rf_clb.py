"""RF-CLB, a balancer in which each node selects its own load transfers. It is a baseline in Zheng et al. (2025)."""

from collections import deque
from collections.abc import Generator
from typing import Annotated, Any, cast, override

import numpy as np
from msgspec import Meta

from hwctl.agents.edge.balancer import BalancerOptions
from hwctl.agents.edge.learned.base import CHECKPOINT_DIRECTORY, DistributedBalancer
from hwctl.agents.learn.scoring_agent import require_learn_extra
from hwctl.agents.learn.settings import PositiveCount, PositiveFraction
from hwctl.core.budget import Budget
from hwctl.core.errors import InputError
from hwctl.core.jit.arrays import FeatureArray, FloatArray, IntArray, RecordArray
from hwctl.core.jit.kernel import kernel
from hwctl.core.training.array_specs import ArraySpec, Dimension
from hwctl.core.training.checkpoints import Checkpoint
from hwctl.core.training.problem import Choices, ProblemFactory
from hwctl.domains.edge.problem import ClusterSource, LocalBalancingProblem
from hwctl.domains.edge.training import load_transfers
from hwctl.domains.edge.training.features import LOCAL_FEATURE_COUNT, LOCAL_STATE_FEATURE_COUNT, STOP_ROUTE

HORIZON = 3
"""The maximum number of moves in an episode of tabular Q-learning."""
EXPLORATION_PROBABILITY = 0.3
_SQUASH_SCALE = 0.05
"""The regression predicts `asinh(Q / _SQUASH_SCALE)`."""
_PARALLEL_EPISODE_COUNT = 32
_ROLLOUT_STEPS = 400
"""The number of steps of each episode between two fits of the regression."""
_LABEL_INTERVAL_STEPS = 8
"""The number of steps between two states whose moves are labelled with Q values."""
_INFERENCE_BATCH_SIZE = 256


class RfClb(DistributedBalancer):
    """A balancer that learns each node's load transfers by tabular Q-learning and support vector regression.

    The regression is fitted to the tabular Q values, and generalises them to unseen states.
    """

    class Options(BalancerOptions, frozen=True):
        """The options of `rf-clb`: those of every balancer, plus the Q-learning and regression hyperparameters."""

        clusters: ClusterSource = "random"
        """Whether to train on random clusters or on the rig's cluster."""
        episodes: PositiveCount = 100
        """The number of Q-learning episodes for each labelled state of a node."""
        learning_rate: PositiveFraction = 0.1
        """The learning rate of Q-learning."""
        discount: PositiveFraction = 0.9
        """The discount factor of Q-learning, per move."""
        samples: PositiveCount = 6000
        """The number of most recent Q values to which the regression is fitted."""
        smoothness: Annotated[float, Meta(gt=0, le=1e6, description="a number above 0")] = 5.0
        """The bandwidth of the Gaussian kernel, in standard deviations of the features."""
        penalty: Annotated[float, Meta(gt=0, le=1e6, description="a number above 0")] = 10.0
        """The regularisation parameter C of the regression."""

    options: Options
    checkpoint_name = "RfClb"
    default_checkpoint = CHECKPOINT_DIRECTORY / "rf-clb.safetensors"

    @override
    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        input_count = LOCAL_FEATURE_COUNT + LOCAL_STATE_FEATURE_COUNT
        support_vector_count = Dimension("support vector count", min_size=0)
        checkpoint.check_arrays(
            {
                "scale": ArraySpec((input_count,)),
                "support": ArraySpec((support_vector_count, input_count)),
                "coefficients": ArraySpec((support_vector_count,)),
                "intercept": ArraySpec((1,)),
            }
        )

    @override
    def score_candidates(self, choices: Choices) -> FloatArray:
        scores = np.zeros(len(choices.candidates))
        move_row_indices = _find_move_rows(choices)
        regression_inputs = _build_regression_inputs(choices)[move_row_indices] * self.weights["scale"]
        support_vectors = self.weights["support"]
        half_squared_norms = np.square(support_vectors).sum(axis=1) / 2
        for batch_start in range(0, len(regression_inputs), _INFERENCE_BATCH_SIZE):
            batch_slice = slice(batch_start, batch_start + _INFERENCE_BATCH_SIZE)
            input_batch = regression_inputs[batch_slice]
            # The Gaussian kernel exp(-|x - s|^2 / 2), with the square expanded so that it is one matrix product.
            exponents = input_batch @ support_vectors.T
            exponents -= half_squared_norms
            exponents -= np.square(input_batch).sum(axis=1, keepdims=True) / 2
            kernel_sums = np.exp(exponents, out=exponents) @ self.weights["coefficients"]
            scores[move_row_indices[batch_slice]] = kernel_sums + self.weights["intercept"]
        return scores

    @override
    def train(self, problems: ProblemFactory, budget: Budget, seed: int) -> Generator[int]:
        """Alternate between collecting Q values and fitting a support vector regression to them.

        Each round runs epsilon-greedy episodes. At regular intervals, tabular Q-learning computes the Q value of each
        legal load transfer in the current states. These values are the regression's targets.

        Args:
            problems: A function that creates a `LocalBalancingProblem` with the given number of parallel episodes.
            budget: Unused, because no hyperparameter follows a schedule.
            seed: The seed of the episodes and the exploration.

        Yields:
            The number of environment steps of each round.

        Raises:
            InputError: No node has a legal move.
        """
        with require_learn_extra():
            from sklearn.svm import SVR

        rng = np.random.default_rng(seed)
        problem = cast(LocalBalancingProblem, problems(_PARALLEL_EPISODE_COUNT))
        candidate_batch = problem.reset(int(rng.integers(2**63)))
        training_samples: deque[tuple[FeatureArray, float]] = deque(maxlen=self.options.samples)
        while True:
            for step_index in range(_ROLLOUT_STEPS):
                if step_index % _LABEL_INTERVAL_STEPS == 0:
                    move_row_indices = _find_move_rows(candidate_batch)
                    q_values = self._compute_candidate_q_values(problem, rng)
                    training_samples += zip(
                        _build_regression_inputs(candidate_batch)[move_row_indices],
                        q_values[move_row_indices],
                        strict=True,
                    )
                is_exploring = rng.random(len(candidate_batch)) < EXPLORATION_PROBABILITY
                policy_actions = self.choose(candidate_batch) if self.weights else rng.integers(candidate_batch.counts)
                actions = np.where(is_exploring, rng.integers(candidate_batch.counts), policy_actions)
                candidate_batch = problem.step(actions).choices
            if not training_samples:
                raise InputError("no node of this cluster has a legal move, so there is nothing to learn")
            regression_inputs, target_q_values = zip(*training_samples, strict=True)
            regression = SVR(gamma=0.5, C=self.options.penalty, epsilon=0.3)
            self.fit_regression(regression, np.array(regression_inputs), np.array(target_q_values))
            yield _PARALLEL_EPISODE_COUNT * _ROLLOUT_STEPS

    def _compute_candidate_q_values(self, problem: LocalBalancingProblem, rng: np.random.Generator) -> FloatArray:
        """Return the Q value of each action that is currently available in `problem`, concatenated over its episodes.

        The values come from `learn_q_values`, which starts with an empty Q-table for each episode.
        """
        candidate_batch, route_indices = problem.candidate_moves
        route_indices_by_episode = np.split(route_indices, candidate_batch.row_offsets[1:])
        episode_inputs = zip(*problem.flow_states, route_indices_by_episode, problem.step_sizes, strict=True)
        q_values = [
            learn_q_values(
                nodes,
                routes,
                candidate_route_indices[candidate_route_indices != STOP_ROUTE],
                step_size,
                self.options.episodes,
                self.options.learning_rate,
                self.options.discount,
                rng,
            )
            for nodes, routes, candidate_route_indices, step_size in episode_inputs
        ]
        return np.concatenate(q_values)

    def fit_regression(self, regression: Any, inputs: FeatureArray, q_values: FloatArray) -> None:
        """Fit `regression` to the training samples, and store its parameters in `self.weights`.

        The regression learns to predict `asinh(q_values / _SQUASH_SCALE)` from `inputs`, whose columns are rescaled
        first. `regression` must be a scikit-learn `SVR` with a Gaussian kernel and `gamma=0.5`, because
        `score_candidates` evaluates that kernel.
        """
        feature_scales = 1 / (self.options.smoothness * np.maximum(inputs.std(axis=0), 0.1))
        regression.fit(inputs * feature_scales, np.arcsinh(q_values / _SQUASH_SCALE))
        weights = {
            "scale": feature_scales,
            "support": regression.support_vectors_,
            "coefficients": regression.dual_coef_[0],
            "intercept": regression.intercept_,
        }
        self.weights = {array_name: array.astype(np.float32) for array_name, array in weights.items()}


def _build_regression_inputs(candidate_batch: Choices) -> FeatureArray:
    return np.hstack([candidate_batch.candidates, candidate_batch.states[candidate_batch.owners]])


def _find_move_rows(candidate_batch: Choices) -> IntArray:
    """Return the indices of the rows of `candidate_batch.candidates` that are load transfers.

    This excludes each episode's last row, which is the stop action.
    """
    return np.flatnonzero(np.diff(candidate_batch.owners, append=-1) == 0)


@kernel
def learn_q_values(
    nodes: RecordArray,
    routes: RecordArray,
    route_indices: IntArray,
    step_size: float,
    episode_count: int,
    learning_rate: float,
    discount: float,
    rng: np.random.Generator,
) -> FloatArray:
    """Learn the Q values of one node's moves (load transfers) by tabular Q-learning (Watkins, 1989).

    The other nodes make no moves. A state is the sequence of moves so far. An episode ends after `HORIZON` moves, or
    with the stop action, which transfers nothing.

    Args:
        nodes: The node records of a `FlowState`, which are not modified.
        routes: The route records of that `FlowState`, which are not modified.
        route_indices: For each of the node's moves, the index in `routes` of the route along which it transfers load.
        step_size: The maximum load of one move, as a fraction of the smaller spare capacity of the link's two nodes.
        episode_count: The number of episodes to run. Each starts from the plan in `nodes` and `routes`.
        learning_rate: The fraction of the temporal-difference error that each update adds to a Q value.
        discount: The factor, from 0 to 1, by which an update multiplies the next state's highest Q value.
        rng: The random number generator for exploration.

    Returns:
        The initial state's Q values: one for each move, and then zero for the stop action.
    """
    move_count = len(route_indices)
    stop_action = move_count
    action_count = move_count + 1
    q_table = {0: np.zeros(action_count)}
    if move_count == 0:
        return q_table[0]
    episode_nodes = nodes.copy()
    episode_routes = routes.copy()
    node_index = load_transfers.get_move_owner(routes, route_indices[0])
    for _ in range(episode_count):
        episode_nodes[:] = nodes
        episode_routes[:] = routes
        state_key = 0
        for step_index in range(HORIZON):
            q_values = q_table[state_key]
            is_exploring = step_index == 0 or rng.random() < EXPLORATION_PROBABILITY
            action = rng.integers(0, move_count) if is_exploring else q_values.argmax()
            if action == stop_action:
                break
            reward = load_transfers.apply_local_move(
                episode_nodes, episode_routes, route_indices[action], step_size, node_index
            )
            state_key = state_key * action_count + int(action) + 1  # the moves are the digits of the state's key
            if state_key not in q_table:
                q_table[state_key] = np.zeros(action_count)
            q_values[action] += learning_rate * (reward + discount * q_table[state_key].max() - q_values[action])
    return q_table[0]
