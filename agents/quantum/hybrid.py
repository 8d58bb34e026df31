"""The trained schedulers whose network contains a variational quantum circuit."""

from hwctl.agents.quantum.learned import CHECKPOINT_DIRECTORY, TrainedScheduler
from hwctl.agents.vqc import settings
from hwctl.agents.vqc.agent import HybridAgent
from hwctl.domains.quantum.types import Decision, Fleet, Observation


class VqcPpo(TrainedScheduler, HybridAgent[Fleet, Observation, Decision]):
    """A variant of the `ppo` scheduler whose network encodes the state features with a variational quantum circuit."""

    algorithm = "ppo"
    Options = settings.HybridPpoOptions
    default_checkpoint = CHECKPOINT_DIRECTORY / "vqc-ppo.safetensors"


class VqcDqn(TrainedScheduler, HybridAgent[Fleet, Observation, Decision]):
    """A variant of the `dqn` scheduler whose network encodes the state features with a variational quantum circuit."""

    algorithm = "dqn"
    Options = settings.HybridDqnOptions
    default_checkpoint = CHECKPOINT_DIRECTORY / "vqc-dqn.safetensors"


class VqcA2c(TrainedScheduler, HybridAgent[Fleet, Observation, Decision]):
    """A variant of the `a2c` scheduler whose network encodes the state features with a variational quantum circuit."""

    algorithm = "a2c"
    Options = settings.HybridA2cOptions
    default_checkpoint = CHECKPOINT_DIRECTORY / "vqc-a2c.safetensors"


class VqcA3c(TrainedScheduler, HybridAgent[Fleet, Observation, Decision]):
    """A variant of the `a3c` scheduler whose network encodes the state features with a variational quantum circuit."""

    algorithm = "a3c"
    Options = settings.HybridA3cOptions
    default_checkpoint = CHECKPOINT_DIRECTORY / "vqc-a3c.safetensors"
