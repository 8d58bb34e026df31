"""The options in a rig's `[backend.zmq]` table."""

from hwctl.backends.net.config import (
    DEFAULT_DRAIN_S,
    DEFAULT_MAX_QUEUE_BYTES,
    Address,
    ByteCount,
    HandlerConfig,
)
from hwctl.backends.net.deployment.systemd import HostConfig
from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError, check_known
from hwctl.core.options import Options, PositiveSeconds, Seconds


class ZmqOptions(Options, frozen=True):
    """The `[backend.zmq]` table of a rig, which sets the daemons' addresses, handlers, host settings and limits."""

    addresses: dict[str, Address] = {}
    """The `host:port` of each node's daemon. If it is empty, the backend starts daemons on the local machine."""
    handlers: dict[str, str | HandlerConfig] = {}
    """The handlers of all nodes, by name."""
    every_node: HostConfig = HostConfig()
    """The host settings of all nodes."""
    nodes: dict[str, HostConfig] = {}
    """The host settings of individual nodes, which are merged into `every_node`."""
    generate: bool | None = None
    """Whether to submit the rig's demand as generated load. By default, only local daemons receive it."""
    deployment: str = "deploy"
    """The directory that `hwctl deploy` writes, and from which the controller reads its key."""
    connect_s: PositiveSeconds = 5.0
    """The time to wait for deployed daemons. The run then starts without those that are down, unless all are."""
    drain_s: Seconds = DEFAULT_DRAIN_S
    """The time that a daemon has to finish its tasks after a termination signal."""
    max_queue_bytes: ByteCount = DEFAULT_MAX_QUEUE_BYTES
    """The maximum total size of the tasks in a node's queue."""

    @property
    def should_generate_load(self) -> bool:
        """Whether to submit generated tasks. This is `generate` if that is set, and otherwise `not addresses`."""
        if self.generate is None:
            return not self.addresses
        return self.generate

    def build_host_config(self, node: str) -> HostConfig:
        """Return the host settings of `node`, by merging `handlers`, `every_node` and `nodes[node]` in that order.

        Lists are concatenated, and handlers are merged by name. If two sources set the same handler or scalar value,
        the later source takes precedence.
        """
        return HostConfig(self.handlers) | self.every_node | self.nodes.get(node, HostConfig())

    def check_node_names(self, rig: Rig) -> None:
        """Raise `InputError` if `addresses` or `nodes` names a node that is not in `rig`."""
        node_ids = rig.system.ids
        for option_name, values_by_node_id in (("addresses", self.addresses), ("nodes", self.nodes)):
            for node_id in values_by_node_id.keys() - node_ids:
                check_known(f"{rig.path}: backend.zmq.{option_name}", "node", node_id, node_ids)

    def check_addresses(self, rig: Rig) -> None:
        """Raise `InputError` unless `addresses` has a distinct address for every node of `rig`."""
        error_prefix = f"{rig.path}: backend.zmq.addresses"
        for node_id in rig.system.ids:
            if node_id not in self.addresses:
                raise InputError(f'{error_prefix} lacks the node "{node_id}"; every node needs a host:port')
        if len(set(self.addresses.values())) < len(self.addresses):
            raise InputError(f"{error_prefix} gives two nodes the same address")
