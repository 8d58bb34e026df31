"""The `zmq` backend of the mesh domain."""

from collections.abc import Mapping
from time import monotonic
from typing import override

import msgspec
import numpy as np

from hwctl.backends.controller.daemon_controller import DaemonController
from hwctl.backends.mesh.messages import PeerOptions, SetPolicy
from hwctl.backends.mesh.peer_table import warm_up_kernels
from hwctl.backends.net.config import DaemonConfig, HandlerConfig
from hwctl.backends.net.deployment.deployment import NodeDeployment
from hwctl.core.errors import InputError
from hwctl.core.factory import create_agent_factories
from hwctl.core.seeds import Seeds
from hwctl.domains.mesh.backend import Mesh
from hwctl.domains.mesh.policy.scoring import CompiledPolicy, validate_policy
from hwctl.domains.mesh.simulation import radio
from hwctl.domains.mesh.types import EARLIEST_FINISH, MeshParameters, Observation, Policy
from hwctl.domains.tasks.workloads import EMULATED_HANDLER

MAX_LOCAL_PEERS = 50
"""The maximum number of peers on one machine, each of which needs about 180 MB of memory."""
MAX_PEERS = 200
"""The maximum number of peers in a live mesh, in which each has a connection to every other."""


class ZmqMesh(DaemonController[Observation, Policy], Mesh):
    """The mesh domain's `zmq` backend, which controls live daemons over CURVE-encrypted ZeroMQ.

    The backend only installs a policy and collects metrics. Each daemon applies the policy to its own tasks.
    """

    _tracks: list[tuple[float, float, float, float]]
    """The value of `PeerOptions.tracks` for peers on this machine."""

    @override
    def _start(self, seeds: Seeds) -> Observation:
        self._absent_devices: set[str] = set()
        observation = super()._start(seeds)
        self._install(self._policy, self._compiled_policy)
        return observation

    @override
    def _open(self, seed: int) -> None:
        if not self.options.addresses:
            warm_up_kernels()  # This fills the cache, so that the peers do not each compile the kernels.
            trajectories = radio.sample_trajectories(self.network, self.network.devices, np.random.default_rng(seed))
            self._tracks = trajectories[["start_x", "start_y", "velocity_x", "velocity_y"]].tolist()
        super()._open(seed)

    @override
    def _install(self, policy: Policy, compiled_policy: CompiledPolicy) -> None:
        for device_id in self.ids:
            if device_id not in self._absent_devices:
                self._io_thread.send_command(device_id, SetPolicy(policy, monotonic() - self._started_s))

    @override
    def _switch(self, node: int, on: bool) -> None:
        device_id = self.ids[node]
        if on:
            self._absent_devices.discard(device_id)
            self._install(self._policy, self._compiled_policy)
            return
        self._absent_devices.add(device_id)
        super()._switch(node, False)
        # A peer starts slowly, so one that will rejoin is restarted now. It stays silent until it receives a policy.
        if any(transition.node == device_id for transition in self._pending_transitions):
            super()._switch(node, True)

    @override
    def _read(self) -> list[bool]:
        is_device_ready = super()._read()
        return [
            is_ready and device_id not in self._absent_devices
            for device_id, is_ready in zip(self.ids, is_device_ready, strict=True)
        ]

    @override
    def _check_local_setup(self) -> None:
        self._check_peer_count(MAX_LOCAL_PEERS, "on one machine")
        super()._check_local_setup()

    def _check_peer_count(self, max_peer_count: int, limit_scope: str) -> None:
        if len(self.ids) > max_peer_count:
            raise InputError(
                f"{self.rig.path}: {len(self.ids):,} peers are over the limit of {max_peer_count} {limit_scope}; "
                "use the sim backend"
            )

    @property
    @override
    def _worker_counts(self) -> list[int]:
        return [device.workers for device in self.network.devices]

    @override
    def _get_required_peers(self, node_id: str) -> set[str]:
        return set()  # A mesh relays around a missing link.

    @override
    def _build_emulated_payload(self, relative_work: float, relative_size: float) -> tuple[float, float, bytes]:
        cycles = relative_work * self.rig.workload.mean_cycles
        size_bytes = relative_size * self.rig.workload.mean_bytes
        # A real link must carry the bytes. An emulated link derives its delay from `size_bytes` instead.
        padding = bytes(int(size_bytes)) if self.options.addresses else b""
        return cycles, size_bytes, padding

    @override
    def _build_node_deployments(self, addresses: Mapping[str, str]) -> dict[str, NodeDeployment]:
        self._check_peer_count(MAX_PEERS, "in a live mesh")
        is_local = not self.options.addresses
        mesh_parameters = MeshParameters(
            **{field_name: getattr(self.network, field_name) for field_name in MeshParameters.__struct_fields__}
        )
        policy = EARLIEST_FINISH if is_local else self._build_deployed_policy()
        tracks = self._tracks if is_local else []
        deployments = {}
        for device in self.network.devices:
            handlers: dict[str, str | HandlerConfig] = {}
            if is_local or self.options.should_generate_load:
                _, max_cycles = self.rig.workload.cycles
                timeout_s = min(60 + 100 * max_cycles / device.cpu_hz, 1e9)
                handlers[EMULATED_HANDLER] = HandlerConfig(
                    "hwctl.backends.mesh.emulated:work", timeout_s, {"cpu_hz": device.cpu_hz}
                )
            config = DaemonConfig(
                domain="mesh",
                id=device.id,
                listen=addresses[device.id],
                workers=device.workers,
                max_wait_s=self.network.max_wait_s,
                handlers=handlers,
                options=msgspec.to_builtins(PeerOptions(device.cpu_hz, policy, mesh_parameters, self.ids, tracks)),
            )
            deployments[device.id] = NodeDeployment(
                config, {peer_id: 0.0 for peer_id in self.ids if peer_id != device.id}
            )
        return deployments

    def _build_deployed_policy(self) -> Policy:
        """Return the policy that deployed peers follow until a controller installs another.

        The rig's agent chooses the policy, given an observation in which every device is up and has an empty queue. If
        the agent returns None, the policy is `EARLIEST_FINISH`.

        Raises:
            InputError: If the agent needs state that only a simulator has.
        """
        [agent_factory] = create_agent_factories(self.rig, [self.rig.agent])
        agent = agent_factory.build(self.rig, 0)
        if agent.requires_true_state:
            raise InputError(f"{self.rig.path}: {self.rig.agent} needs the true state, and cannot be deployed")
        device_count = len(self.ids)
        idle_observation = Observation(
            up=[True] * device_count, queue=[0] * device_count, latency_s=[None] * device_count, policy=""
        )
        return validate_policy(agent.act(idle_observation) or EARLIEST_FINISH)
