"""Separate seeds for a run's workload, system and agent.

The agent's random draws do not affect the other two, so agents that run with the same seed face the same random events.
"""

from typing import NamedTuple

from hwctl.core.errors import InputError


class Seeds(NamedTuple):
    """The independent 64-bit seeds for the workload, the simulated system and the agent of one run."""

    workload: int
    """The seed for generating tasks."""
    system: int
    """The seed for the simulated system's randomness, such as service times."""
    agent: int
    """The seed for the agent."""


def check_seed(seed: int) -> None:
    """Raise InputError unless `seed` is an integer from 0 to 2**63 - 1."""
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**63:
        raise InputError(f"the seed is {seed}; expected an integer from 0 to 2**63 - 1")


def split_seed(seed: int) -> Seeds:
    """Derive three independent seeds from one. Raise InputError if `seed` is not an integer from 0 to 2**63 - 1."""
    from numpy.random import SeedSequence  # daemons import this module, and must not load NumPy

    check_seed(seed)
    child_sequences = SeedSequence(int(seed)).spawn(len(Seeds._fields))
    return Seeds(*(int(child_sequence.generate_state(1, "uint64")[0]) for child_sequence in child_sequences))
