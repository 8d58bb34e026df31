"""Status queries for deployed daemons."""

from collections.abc import Generator
from contextlib import closing

from hwctl.api.rigs import RigLike, load_rig
from hwctl.api.run import open_backend
from hwctl.core.config.rig import RigOverrides
from hwctl.core.errors import InputError
from hwctl.domains.tasks.deployment import NodeMonitor, NodeStatus


def watch(rig: RigLike, *, set: RigOverrides | None = None) -> Generator[list[NodeStatus]]:
    """Poll the status of a rig's deployed nodes about once per second.

    Polling changes nothing on the nodes, so a controller may be running at the same time.

    Args:
        rig: The path of a rig file, or a loaded rig, whose `backend.zmq.addresses` lists the deployed nodes.
        set: Overrides of rig values, by dotted key.

    Returns:
        An infinite generator of lists with one status per node. Rates and latencies cover up to the last 10 s. Close
        the generator to disconnect.

    Raises:
        InputError: The rig is invalid, or its domain has no daemons. The first iteration also raises it if the rig has
            no addresses or has not been deployed.
    """
    rig = load_rig(rig, set)
    backend = open_backend(rig, rig.domain.live_backend or "sim")
    if not isinstance(backend, NodeMonitor):
        raise InputError(f'domain "{rig.domain.name}" has no daemons to monitor')
    return backend.watch()


def status(rig: RigLike, *, set: RigOverrides | None = None) -> list[NodeStatus]:
    """Measure the status of a rig's deployed nodes over the next second.

    Args:
        rig: The path of a rig file, or a loaded rig, whose `backend.zmq.addresses` lists the deployed nodes.
        set: Overrides of rig values, by dotted key.

    Returns:
        One status per node. An unreachable node has the state `"down"` or `"refused"`.

    Raises:
        InputError: The rig is invalid, has no addresses or has not been deployed, or its domain has no daemons.
    """
    with closing(watch(rig, set=set)) as status_snapshots:
        return next(status_snapshots)
