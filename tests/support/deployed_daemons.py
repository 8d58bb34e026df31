"""A deployment of two edge nodes on loopback, whose daemons a test starts as an operator would."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tomli_w

import hwctl
from tests.support.processes import find_free_addresses, start_process

CLIENT_CONFIG_PATH = Path("deploy/client/client.toml")


@contextmanager
def deploy_two_nodes():
    """Write and deploy a rig.toml with two linked nodes, "a" and "b".

    Yield a function that takes a node id, starts that node's daemon and returns its process. The daemons are killed on
    exit.
    """
    shutil.copy(Path(__file__).with_name("handlers.py"), ".")
    zmq_options = {
        "addresses": dict(zip("ab", find_free_addresses(2), strict=True)),
        "handlers": {
            handler_name: f"handlers.py:{handler_name}"
            for handler_name in ("echo", "get_node_id", "make_zeros", "trigger_failure")
        },
        "connect_s": 1,
        "drain_s": 1,
    }
    system_table = {
        "nodes": [{"id": node_id, "service_rate": 100, "arrival_rate": 50} for node_id in "ab"],
        "links": [{"a": "a", "b": "b", "delay_s": 0.01}],
        "period_s": 0.2,
    }
    Path("rig.toml").write_text(
        tomli_w.dumps({"domain": "edge", "system": system_table, "backend": {"zmq": zmq_options}})
    )
    hwctl.deploy("rig.toml")
    with ExitStack() as stack:

        def start_daemon(node_id):
            config_path = f"deploy/nodes/{node_id}/daemon.toml"
            process = stack.enter_context(start_process("hwctl", "daemon", config_path, stderr=subprocess.PIPE))
            assert "listening" in process.stderr.readline()
            return process

        yield start_daemon
