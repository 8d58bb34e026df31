"""The loop that trains a torch network and copies its parameters to an agent's NumPy weights."""

from collections.abc import Callable, Generator
from contextlib import closing

import torch
from torch import nn

from hwctl.core.training.trained_agent import Weights


def run_training_loop(
    weights: Weights,
    build_network: Callable[[], nn.Module],
    train_network: Callable[[nn.Module], Generator[int]],
    seed: int,
    key_prefix: str = "",
) -> Generator[int]:
    """Build a network and train it on one thread, copying its state dict into `weights` after each round.

    Args:
        weights: The agent's parameter arrays by key, which are updated in place. If `weights` already holds this
            network's parameters, training resumes from them.
        build_network: A function that creates the untrained network.
        train_network: A generator function that trains the given network, and yields each round's number of steps.
        seed: The seed of the initial parameters. The global torch generator is restored afterwards.
        key_prefix: The prefix of this network's keys in `weights`, for an agent that has several networks.

    Yields:
        The number of steps in each round.
    """
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = build_network()
    parameter_names = list(network.state_dict())
    if any(key_prefix + parameter_name in weights for parameter_name in parameter_names):
        network.load_state_dict(
            {parameter_name: torch.tensor(weights[key_prefix + parameter_name]) for parameter_name in parameter_names}
        )
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # the networks are so small that more threads are slower
    try:
        with closing(train_network(network)) as training_rounds:
            for step_count in training_rounds:
                state_dict = network.state_dict()
                weights.update(
                    {
                        key_prefix + parameter_name: tensor.numpy().copy()
                        for parameter_name, tensor in state_dict.items()
                    }
                )
                yield step_count
    finally:
        torch.set_num_threads(original_thread_count)
