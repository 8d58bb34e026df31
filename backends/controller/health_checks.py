"""Checks of a deployed daemon against the rig. Each message states an error and how to fix it."""

from collections.abc import Collection
from importlib.metadata import version
from typing import NamedTuple

from hwctl.backends.net.daemon.node_metrics import NodeReport
from hwctl.backends.net.protocol.client_connection import ClientConnection
from hwctl.domains.tasks.workloads import EMULATED_HANDLER

_REDEPLOY_HINT = "run `hwctl deploy`, copy the node's directory to it, and restart its daemon"


class ExpectedConfig(NamedTuple):
    """The worker count, peers and handlers that the rig requires of one node, to compare with the node's report."""

    node: str
    worker_count: int
    peers: set[str]
    handlers: Collection[str]
    has_generated_load: bool


def describe_unreachable(connection: ClientConnection) -> str:
    """Return a message that states why `connection` is down and suggests a fix."""
    fix_hint = _REDEPLOY_HINT if connection.is_refused else "start its daemon, and check the address and any firewall"
    return f"{connection.error_message}; {fix_hint}"


def find_config_errors(expected: ExpectedConfig, report: NodeReport) -> list[str]:
    """Return an error message for each way in which a node's `report` differs from `expected` and prevents a run.

    Three differences are detected:

    - The run generates tasks, but the node lacks `EMULATED_HANDLER`.
    - The node lacks at least one of `expected.peers`.
    - The node's worker count is not `expected.worker_count`.
    """
    difference_descriptions = []
    if expected.has_generated_load and EMULATED_HANDLER not in report.handlers:
        difference_descriptions.append("without generate = true")
    if missing_peer_ids := expected.peers - report.peer_delays_s.keys():
        difference_descriptions.append(f'without its link to "{min(missing_peer_ids)}"')
    if report.worker_count != expected.worker_count:
        difference_descriptions.append(f"with {report.worker_count} of its {expected.worker_count} workers")
    return [
        f'node "{expected.node}" was deployed {difference_description}; {_REDEPLOY_HINT}'
        for difference_description in difference_descriptions
    ]


def find_health_warnings(expected: ExpectedConfig, report: NodeReport, reachable_nodes: Collection[str]) -> list[str]:
    """Describe the conditions of a node that degrade a run, but do not prevent it.

    Args:
        expected: The configuration that the rig requires of the node.
        report: The node's report.
        reachable_nodes: The ids of the nodes that the controller can reach. Only lost links to these nodes are
            reported.

    Returns:
        One message for each condition.
    """
    warning_messages = [
        f'was deployed without the handler "{handler_name}"; {_REDEPLOY_HINT}'
        for handler_name in expected.handlers
        if handler_name not in report.handlers
    ]
    warning_messages += [
        f'cannot reach "{peer_id}"; check the network, and that both nodes have the same deployment'
        for peer_id, delay_s in report.peer_delays_s.items()
        if delay_s is None and peer_id in reachable_nodes
    ]
    warning_messages += [
        f'has a handler, "{handler_name}", that raises repeatedly; see its log'
        for handler_name in report.failing_handlers
    ]
    if report.state != "ready":
        warning_messages.append(f"is {report.state}; if that persists, see its log")
    local_version = version("hwctl")
    if report.version != local_version:
        warning_messages.append(
            f"runs hwctl {report.version}; install the local version, {local_version}, and restart it"
        )
    return [f'node "{expected.node}" {warning_message}' for warning_message in warning_messages]
