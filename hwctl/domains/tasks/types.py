"""Constrained types for the attributes of nodes, and the fault type of the edge and mesh domains."""

from typing import Annotated

from msgspec import Meta

from hwctl.core.options import Options, PositiveSeconds, Seconds

NodeId = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f]{1,80}\Z", description="an id: text of up to 80 characters")]
ArrivalRate = Annotated[float, Meta(ge=0, le=1e9, description="tasks per second, zero or more")]
ServiceScv = Annotated[float, Meta(ge=0, le=100, description="a number from 0 to 100")]
"""The squared coefficient of variation of service times: 0 is constant, and 1 is exponential."""
WorkerCount = Annotated[int, Meta(ge=1, le=4096, description="a whole number from 1 to 4096")]


class Outage(Options, frozen=True):
    """A fault in which a node crashes, loses the tasks that it holds, and optionally restarts."""

    node: NodeId
    """The id of the node."""
    at_s: Seconds
    """The time of the crash, in seconds since the start of the run."""
    for_s: PositiveSeconds | None = None
    """The duration of the outage in seconds. With the default, None, the node never restarts."""
