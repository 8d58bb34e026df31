import threading
from functools import partial

import pytest

import hwctl
from hwctl.backends.edge.sim import SimCluster
from hwctl.core import registry
from hwctl.domains.edge import Plan
from hwctl.testing import CHECKS, check_backend

SMALL_CLUSTER_OVERRIDES = {"system.nodes": 3, "system.period_s": 0.1}


def list_local_backends(domain):
    """Return a domain's backend names, except `remote`, which is covered in tests/backends/remote."""
    return [name for name in registry.list_names("backend", domain) if name != "remote"]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("backend", list_local_backends("edge"))
def test_edge_backend_conforms(backend, check):
    check(partial(hwctl.open_backend, "edge", backend, set=SMALL_CLUSTER_OVERRIDES))


@pytest.mark.full
def test_mesh_zmq_backend_conforms():
    check_backend(hwctl.load_rig("mesh", {"system.devices": 2, "system.period_s": 0.1}), "zmq")


@pytest.mark.parametrize("rig", ["usb", "usb-paper", "mesh", "mesh-paper"])
def test_simulator_conforms(rig):
    check_backend(rig, "sim")


@pytest.mark.parametrize("backend", list_local_backends("quantum"))
def test_quantum_backend_conforms(backend):
    check_backend("quantum", backend)


class UnseededCluster(SimCluster):
    def _open(self, seed):
        super()._open(None)


class PlanResettingCluster(SimCluster):
    def _apply(self, action):
        return super()._apply(Plan() if action is None else action)


class NonValidatingCluster(SimCluster):
    def _apply(self, action):
        return super()._apply(action if isinstance(action, Plan) else None)


class ThreadLeakingCluster(SimCluster):
    def _stop(self):
        threading.Timer(0.5, int).start()


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (UnseededCluster, "one seed gave two different runs"),
        (PlanResettingCluster, "applied another action"),
        (NonValidatingCluster, "raised no ActionError"),
        (ThreadLeakingCluster, "still running after close"),
    ],
)
def test_check_backend_detects_violation(backend, message):
    with pytest.raises(AssertionError, match=message):
        check_backend("edge", backend)
