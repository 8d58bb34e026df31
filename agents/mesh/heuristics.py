"""The agents whose policies are fixed linear functions of a few features."""

from typing import Annotated, ClassVar, override

from msgspec import Meta
from msgspec.structs import replace

from hwctl.core import options
from hwctl.core.agent import Agent
from hwctl.domains.mesh.policy.features import PRIVILEGED_FEATURE
from hwctl.domains.mesh.types import EARLIEST_FINISH, Network, NonNegative, Observation, Policy

_TIE_BREAK_S = 1e-7
"""The scale of the terms that break ties between equal queues: in favour of the local device, and then at random."""


class HeuristicAgent(Agent[Network, Observation, Policy]):
    """The base class of the untrained mesh agents, which return the same offloading `Policy` at every step."""

    policy: ClassVar[Policy]

    @override
    def act(self, observation: Observation) -> Policy:
        return self.policy


class Expert(HeuristicAgent):
    """An oracle that selects the device that would finish the task first, from the true state of every queue.

    Only the simulator provides that state.
    """

    policy = Policy("expert", {PRIVILEGED_FEATURE: -1.0})
    requires_true_state = True


class EarliestFinish(HeuristicAgent):
    """A heuristic that sends each task to the device that is estimated to finish it first.

    The estimate uses the state that other devices have gossiped, plus the tasks that the sender has recently assigned.
    """

    class Options(options.Options, frozen=True):
        """The options of `earliest-finish`, which add noise and a transfer penalty to the estimated finish times."""

        noise_s: NonNegative = 0.0
        """The scale of the noise on finish times, which spreads the choices of devices with the same stale gossip."""
        transfer: Annotated[float, Meta(ge=0, le=100, description="a number from 0 to 100")] = 0.0
        """The additional weight on transfer time, which favours nearby devices."""

    options: Options

    @override
    def act(self, observation: Observation) -> Policy:
        feature_weights = EARLIEST_FINISH.weights | {"transfer_s": -self.options.transfer}
        return replace(EARLIEST_FINISH, weights=feature_weights, noise=self.options.noise_s)


class LeastLoaded(HeuristicAgent):
    """A heuristic that runs each task locally or on a direct neighbour, whichever reports the shortest queue."""

    policy = Policy("least-loaded", {"backlog_s": -1.0, "remote": -100 * _TIE_BREAK_S}, noise=_TIE_BREAK_S, max_hops=1)


class TwoChoices(HeuristicAgent):
    """A heuristic that samples two devices, and sends the task to the one that reports the shorter queue.

    The sample is drawn from the device that created the task and its direct neighbours.
    """

    policy = replace(LeastLoaded.policy, name="two-choices", sample=2)


class Random(HeuristicAgent):
    """A baseline that runs each task on a uniformly random device: the task's creator or one of its neighbours."""

    policy = Policy("random", max_hops=1, sample=1)


class Local(HeuristicAgent):
    """No offloading: every task runs on the device that created it."""

    policy = Policy("local", max_hops=0)
