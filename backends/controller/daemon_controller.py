"""The base class of the `zmq` backends, which controls deployed daemons or starts daemons on the local machine."""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic, sleep
from typing import Any, override

from msgspec.structs import replace

from hwctl.backends.controller import health_checks
from hwctl.backends.controller.load_generator import LoadGenerator
from hwctl.backends.controller.options import ZmqOptions
from hwctl.backends.controller.report_collector import ReportAccumulator, request_reports
from hwctl.backends.controller.status import watch_nodes
from hwctl.backends.net.client.io_thread import ClientIoThread
from hwctl.backends.net.config import ClientConfig, HandlerConfig, read_config
from hwctl.backends.net.daemon.node_metrics import NodeReport
from hwctl.backends.net.daemon.worker_pool import LOAD_TIMEOUT_S
from hwctl.backends.net.deployment.deployment import (
    Deployment,
    NodeDeployment,
    bundle_handler_files,
    resolve_handler_paths,
)
from hwctl.backends.net.deployment.local_daemons import MAX_PROCESSES, LocalDaemons
from hwctl.backends.net.deployment.systemd import UNIT_FILE, render_unit_file
from hwctl.backends.net.keys import find_exposed_keys
from hwctl.core.config.rig import Rig
from hwctl.core.errors import BackendError, FaultsUnsupported, InputError, collect_errors
from hwctl.core.seeds import Seeds
from hwctl.core.support.imports import import_object
from hwctl.core.workload import Workload
from hwctl.domains.tasks.backend import TaskBackend
from hwctl.domains.tasks.deployment import NodeStatus
from hwctl.domains.tasks.types import Outage
from hwctl.domains.tasks.workloads import GeneratedWorkload


class DaemonController[Observation, Action](TaskBackend[Observation, Action]):
    """The base class of the `zmq` backends, which connects to live daemons, submits load and collects their reports.

    It starts the daemons on this machine unless `options.addresses` lists deployed ones. Each domain's subclass builds
    the daemons' configs, and sends the agent's actions to the daemons.
    """

    Options = ZmqOptions
    required_packages = ("pyzmq",)
    directory_options = ("deployment",)
    options: ZmqOptions
    real = True
    _resources: ExitStack | None = None
    _io_thread: ClientIoThread
    """The connections for commands and reports."""
    _load_generator: LoadGenerator | None

    def __init__(self, rig: Rig, options: ZmqOptions, workload: Workload | None = None) -> None:
        options.check_node_names(rig)
        super().__init__(rig, options, workload)

    @property
    def client_config(self) -> Path:
        """The path of the `client.toml` with which `hwctl.Client` connects to the daemons.

        Raises:
            BackendError: The backend is not running, because `reset` has not been called or it has been closed.
        """
        if self._resources is None:
            raise BackendError("the daemons are not running; call reset() first")
        return self._deployment.client_config_path

    def deploy(self, out: Path | None, force: bool) -> Path:
        """Write the keys, configs, handler files and systemd units of all nodes, for `hwctl deploy`.

        Args:
            out: The output directory, or None for the rig's deployment directory.
            force: Whether to overwrite files that the user has edited.

        Returns:
            The directory that contains the files.
        """
        self.options.check_addresses(self.rig)
        deployment = Deployment(out or self._deployment_directory)
        node_deployments = {}
        for node_id, node_deployment in self._build_complete_deployments(self.options.addresses).items():
            bundled_deployment = bundle_handler_files(node_deployment)
            bundled_deployment.extra_files[UNIT_FILE] = render_unit_file(
                node_deployment.config, self.options.build_host_config(node_id)
            )
            node_deployments[node_id] = bundled_deployment
        deployment.write(node_deployments, force)
        return deployment.directory

    def watch(self) -> Generator[list[NodeStatus]]:
        """Yield the status of every deployed node about once per second, for `hwctl status`."""
        if not self.options.addresses:
            raise InputError(f"{self.rig.path} has no backend.zmq.addresses, so it has no deployed nodes to show")
        with closing(self._connect_to_deployed_daemons()) as io_thread:
            io_thread.wait_for_nodes(self.ids, min(self.options.connect_s, 1.0))
            yield from watch_nodes(io_thread)

    @override
    def diagnose(self) -> list[str]:
        error_messages: list[str] = []
        for node_id in self.ids:
            with collect_errors(error_messages):
                handler_configs = self._resolve_user_handlers(node_id)
                if not self.options.addresses:
                    # A deployed node has its own packages, so a local import proves nothing.
                    for handler_config in handler_configs.values():
                        import_object(handler_config.call, Path())
        with collect_errors(error_messages):
            if self.options.addresses:
                self._diagnose_deployed_daemons(error_messages)
            else:
                self._check_local_setup()
        return list(dict.fromkeys(error_messages))

    @override
    def _check_fault(self, fault: Outage) -> None:
        super()._check_fault(fault)
        if self.options.addresses:
            raise FaultsUnsupported(f"{self.rig.path}: faults cannot be injected into daemons that hwctl did not start")

    @override
    def _should_generate_load(self) -> bool:
        return self.options.should_generate_load

    @override
    def _start(self, seeds: Seeds) -> Observation:
        observation = super()._start(seeds)
        self._started_s = monotonic()  # The clock starts last, because the first observation may compile kernels.
        if self.workload is not None:
            period_s = self.rig.system.period_s
            # The factor keeps a rounding error in the division from adding a step.
            step_count = self.horizon.steps or math.ceil((self.horizon.duration_s or 0) / period_s * (1 - 1e-12))
            duration_s = step_count * period_s if step_count else math.inf
            self._load_generator = LoadGenerator(
                self._task_io_thread, self.workload, self._build_emulated_payload, self._started_s, duration_s
            )
        return observation

    @override
    def _open(self, seed: int) -> None:
        resources = ExitStack()
        self._resources = resources
        self._report_accumulator = ReportAccumulator(self.meter)
        self._load_generator = None
        if self.options.addresses:
            self._io_thread = resources.enter_context(closing(self._connect_to_deployed_daemons()))
            self._wait_for_deployed_daemons()
        else:
            self._start_local_daemons(resources)
            self._io_thread = self._start_io_thread(resources)
            self._wait_for_local_daemons()
        if self.workload is not None:
            # Tasks use separate connections, so that no report waits behind them.
            self._task_io_thread = self._start_io_thread(resources)
            self._task_io_thread.wait_for_nodes(list(self._io_thread.heartbeats), self.options.connect_s)

    @override
    def _stop(self) -> None:
        resources = self._resources
        if resources is None:
            return
        self._resources = None
        with resources:
            if self._load_generator is not None:
                self._load_generator.stop()

    @override
    def _run_until(self, time_s: float) -> None:
        sleep(max(self._started_s + time_s - monotonic(), 0))
        self._collect_task_outcomes()

    @override
    def _switch(self, node: int, on: bool) -> None:
        if on:
            self._local_daemons.start_daemon(self.ids[node])
        else:
            self._local_daemons.kill_daemon(self.ids[node])
            self._report_accumulator.mark_dead(node)

    @override
    def _read(self) -> list[bool]:
        reports = request_reports(self._io_thread)
        for node_index, node_id in enumerate(self.ids):
            if node_id in reports:
                self._report_accumulator.add_report(node_index, reports[node_id])
            else:
                self._report_accumulator.mark_unreachable(node_index)
        return [node_id in reports and reports[node_id].state == "ready" for node_id in self.ids]

    @override
    def _finish(self) -> None:
        if self._load_generator is not None:
            self._load_generator.wait_until_done()
            self._collect_task_outcomes()
        self._read()

    @property
    def _deployment_directory(self) -> Path:
        return self.rig.output_directory / self.options.deployment

    def _collect_task_outcomes(self) -> None:
        if self._load_generator is not None:
            submitted_count, outcomes = self._load_generator.collect_outcomes()
            self.meter.tasks += submitted_count
            self._deliver(outcomes)

    def _resolve_user_handlers(self, node_id: str) -> dict[str, HandlerConfig]:
        return resolve_handler_paths(self.options.build_host_config(node_id).handlers, self.rig.path)

    def _build_complete_deployments(self, addresses: Mapping[str, str]) -> dict[str, NodeDeployment]:
        """Return the deployments from `_build_node_deployments`, with the settings in `options` added to each config.

        Those settings are the user's handlers, `drain_s` and `max_queue_bytes`.
        """
        deployments = {}
        for node_id, node_deployment in self._build_node_deployments(addresses).items():
            config = replace(
                node_deployment.config,
                handlers=node_deployment.config.handlers | self._resolve_user_handlers(node_id),
                drain_s=self.options.drain_s,
                max_queue_bytes=self.options.max_queue_bytes,
            )
            deployments[node_id] = NodeDeployment(config, node_deployment.peer_delays_s)
        return deployments

    def _start_io_thread(self, resources: ExitStack) -> ClientIoThread:
        io_thread = ClientIoThread.from_config(self._deployment.controller_config_path)
        return resources.enter_context(closing(io_thread))

    def _check_local_setup(self) -> None:
        """Check that the rig's daemons can be started on this machine.

        Raises:
            InputError: A handler's file is missing, or the daemons and their workers exceed `MAX_PROCESSES` processes.
        """
        for node_id in self.ids:
            self._resolve_user_handlers(node_id)
        process_count = len(self.ids) + sum(self._worker_counts)
        if process_count > MAX_PROCESSES:
            raise InputError(
                f"{self.rig.path}: the daemons and workers need {process_count:,} processes, but the limit on one "
                f"machine is {MAX_PROCESSES}; use the sim backend, or set backend.zmq.addresses"
            )

    def _start_local_daemons(self, resources: ExitStack) -> None:
        self._check_local_setup()
        self._local_daemons = resources.enter_context(closing(LocalDaemons(self.ids)))
        self._deployment = self._local_daemons.deployment
        self._deployment.write(self._build_complete_deployments(self._local_daemons.addresses))
        for node_id in self.ids:
            self._local_daemons.start_daemon(node_id)

    def _wait_for_local_daemons(self) -> None:
        """Wait until every daemon is ready and connected to all its peers. Raise `BackendError` on a timeout."""
        deadline_s = monotonic() + LOAD_TIMEOUT_S
        while monotonic() < deadline_s:
            self._local_daemons.raise_if_exited(self.rig.path)
            down_connections = self._io_thread.wait_for_nodes(self.ids, 0.1)
            if not down_connections:
                reports = request_reports(self._io_thread)
                if len(reports) == len(self.ids) and all(map(_is_ready_and_connected, reports.values())):
                    return
            sleep(0.02)
        raise BackendError(f"the daemons did not become ready within {LOAD_TIMEOUT_S:g} s")

    def _connect_to_deployed_daemons(self) -> ClientIoThread:
        self.options.check_addresses(self.rig)
        for fault in self.rig.faults:
            self._check_fault(fault)
        self._deployment = Deployment(self._deployment_directory)
        config_path = self._deployment.controller_config_path
        if not config_path.exists():
            raise InputError(
                f"{config_path} is missing; run `hwctl deploy`, or set backend.zmq.deployment to its output directory"
            )
        deployed_addresses = {
            node_id: peer_config.address
            for node_id, peer_config in read_config(config_path, ClientConfig).nodes.items()
        }
        if deployed_addresses != self.options.addresses:
            raise InputError(f"the addresses in {config_path} differ from those in {self.rig.path}; run `hwctl deploy`")
        return ClientIoThread.from_config(config_path)

    def _wait_for_deployed_daemons(self) -> None:
        """Wait up to `options.connect_s` seconds for the deployed daemons, then check their configs against the rig.

        Unreachable daemons are tolerated as long as at least one daemon connects.

        Raises:
            BackendError: No daemon connected, a daemon refused the handshake, or a daemon's config differs from the
                rig in a way that prevents a run.
        """
        down_connections = self._io_thread.wait_for_nodes(self.ids, self.options.connect_s)
        are_all_down = len(down_connections) == len(self.ids)
        error_messages = [
            connection.error_message for connection in down_connections if connection.is_refused or are_all_down
        ]
        for node_id, report in request_reports(self._io_thread).items():
            error_messages += health_checks.find_config_errors(self._build_expected_config(node_id), report)
        if error_messages:
            raise BackendError("\n".join(error_messages))

    def _diagnose_deployed_daemons(self, error_messages: list[str]) -> None:
        """Check the key files' permissions and each daemon's health. Append any problems to `error_messages`."""
        error_messages += find_exposed_keys(self._deployment_directory)
        with closing(self._connect_to_deployed_daemons()) as io_thread:
            down_connections = io_thread.wait_for_nodes(self.ids, self.options.connect_s)
            error_messages += map(health_checks.describe_unreachable, down_connections)
            reports = request_reports(io_thread)
        for node_id, report in reports.items():
            expected_config = self._build_expected_config(node_id)
            error_messages += health_checks.find_config_errors(expected_config, report)
            error_messages += health_checks.find_health_warnings(expected_config, report, reports)

    def _build_expected_config(self, node_id: str) -> health_checks.ExpectedConfig:
        return health_checks.ExpectedConfig(
            node=node_id,
            worker_count=self._worker_counts[self.node_indices[node_id]],
            peers=self._get_required_peers(node_id),
            handlers=self.options.build_host_config(node_id).handlers,
            has_generated_load=isinstance(self.workload, GeneratedWorkload),
        )

    @property
    @abstractmethod
    def _worker_counts(self) -> list[int]:
        """The number of workers of each node, in the order of `ids`."""

    @abstractmethod
    def _get_required_peers(self, node_id: str) -> set[str]:
        """Return the ids of the peers that a deployed node must have in its config.

        A subclass must implement this. It returns an empty set if the node can work without any particular peer.

        Args:
            node_id: The id of the deployed node.
        """

    @abstractmethod
    def _build_node_deployments(self, addresses: Mapping[str, str]) -> dict[str, NodeDeployment]:
        """Return the `NodeDeployment` of each node, by node id.

        A subclass must implement this. It omits the user's handlers, which `_build_complete_deployments` adds. It
        enables emulated link delays only for local daemons, that is, if `options.addresses` is empty.

        Args:
            addresses: The address on which each node's daemon listens, by node id.
        """

    @abstractmethod
    def _build_emulated_payload(self, relative_work: float, relative_size: float) -> Any:
        """Return the argument that `EMULATED_HANDLER` receives for one generated task. A subclass must implement this.

        Args:
            relative_work: The task's compute cost, as a multiple of the workload's mean compute cost.
            relative_size: The task's data size, as a multiple of the workload's mean data size.
        """


def _is_ready_and_connected(report: NodeReport) -> bool:
    return report.state == "ready" and None not in report.peer_delays_s.values()
