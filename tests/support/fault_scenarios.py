"""Scenarios that inject faults into a cluster of daemons on virtual hosts, while it is under constant load."""

import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple, override

import psutil
import tomli_w

import hwctl
from tests.support.network_namespaces import create_virtual_network
from tests.support.processes import start_process, wait_until

NODES = ("a", "b", "c")
CONTROLLER = "controller"
PAYLOAD = bytes(range(200)) * 1000
CLIENT_CONFIG_PATH = "deploy/client/client.toml"
EXECUTION_LOG_PATH = Path("executions.log")


class TaskResponse(NamedTuple):
    """A response to a submitted task, received at time `received_s`.

    If the task succeeded, `task_index` and `node` identify the task and the node that ran it. If it failed, `error`
    holds the exception.
    """

    received_s: float
    error: BaseException | None = None
    task_index: int | None = None
    node: str | None = None


@dataclass
class TaskRecord:
    """A task's submission time and its responses. Every response is kept, so that a test can detect duplicates."""

    sent_s: float
    responses: list[TaskResponse] = field(default_factory=list)

    def record_response(self, future):
        if error := future.exception():
            self.responses.append(TaskResponse(time.monotonic(), error))
        else:
            task_index, node_id = future.result()
            self.responses.append(TaskResponse(time.monotonic(), task_index=task_index, node=node_id))


class Fault(NamedTuple):
    """The functions that inject and repair a fault. The cluster has recovered once `node` executes a task again."""

    node: str
    inject: Callable[[], Any]
    repair: Callable[[], Any] | None = None


class FaultResult(NamedTuple):
    """The tasks that were submitted around one fault, and the time that the cluster took to recover.

    `tasks` covers the time from 0.5 s before the injection until shortly after the recovery. `recovery_s` starts at the
    repair, or at the injection if the fault has no repair. It ends when `Fault.node` executes a task again.
    """

    tasks: list[TaskRecord]
    recovery_s: float


class ScenarioResult(NamedTuple):
    """The result of `run_fault_scenario`: all tasks, how often each was executed, and a `FaultResult` per fault."""

    tasks: list[TaskRecord]
    execution_counts: Counter[int]
    fault_results: dict[str, FaultResult]


class ConstantLoad(threading.Thread):
    """A thread that submits `rate_hz` tasks per second, without waiting for their results.

    Each task has a 200 kB payload. The tasks go to `entry_nodes` in rotation.
    """

    def __init__(self, client, rate_hz, entry_nodes=NODES, **submit_options):
        super().__init__()
        self.tasks: list[TaskRecord] = []
        self.stop_event = threading.Event()
        self._client = client
        self._rate_hz = rate_hz
        self._entry_nodes = cycle(entry_nodes)
        self._submit_options = submit_options

    @override
    def run(self):
        started_s = time.monotonic()
        while True:
            task_index = len(self.tasks)
            due_s = started_s + task_index / self._rate_hz
            if self.stop_event.wait(max(due_s - time.monotonic(), 0)):
                return
            task = TaskRecord(time.monotonic())
            self.tasks.append(task)
            node_id = next(self._entry_nodes)
            future = self._client.submit("model", [task_index, PAYLOAD], node=node_id, **self._submit_options)
            future.add_done_callback(task.record_response)

    def wait_for_responses(self):
        """Wait for responses to all tasks submitted so far, and to the next `2 * len(NODES)` tasks."""
        task_count = len(self.tasks) + 2 * len(NODES)
        wait_until(lambda: len(self.tasks) > task_count and all(task.responses for task in self.tasks[:task_count]))

    def wait_for_execution_on(self, node):
        """Wait until `node` has executed a task that was submitted after this call."""
        first_index = len(self.tasks)
        wait_until(
            lambda: any(response.node == node for task in self.tasks[first_index:] for response in task.responses)
        )


class DeployedCluster:
    """A running cluster that consists of a controller process and one daemon per virtual host.

    Closing `exit_stack` kills these processes.
    """

    def __init__(self, domain, network, exit_stack, run_s, load_s):
        self.network = network
        self.processes = {}
        self._exit_stack = exit_stack
        shutil.copy(Path(__file__).with_name("handlers.py"), ".")
        handler_options = {"load_s": load_s, "run_s": run_s, "log_path": str(EXECUTION_LOG_PATH.resolve())}
        zmq_options = {
            "addresses": {node_id: f"{network.ip_addresses[node_id]}:7400" for node_id in NODES},
            "handlers": {"model": {"call": "handlers.py:Model", "options": handler_options}},
        }
        rig_tables = {"domain": domain, "system": {"period_s": 1}, "backend": {"zmq": zmq_options}}
        Path("rig.toml").write_text(tomli_w.dumps(rig_tables))
        hwctl.deploy("rig.toml")
        for node_id in NODES:
            self.start_daemon(node_id)
        wait_until(lambda: all(status.state == "ready" for status in hwctl.status("rig.toml")), 200)
        self.start_controller()

    def start_daemon(self, node):
        command = (*self.network.get_command_prefix(node), "hwctl", "daemon", f"deploy/nodes/{node}/daemon.toml")
        self._start_logged_process(node, command)

    def start_controller(self):
        command = ("hwctl", "run", "rig.toml", "--backend=zmq", "--duration=forever", "--out=run")
        self._start_logged_process(CONTROLLER, command)
        steps_path = Path("run/steps.jsonl")
        wait_until(lambda: steps_path.exists() and steps_path.stat().st_size, 200)

    def send_signal(self, name, signal_number):
        self.processes[name].send_signal(signal_number)

    def stop_process(self, name, signal_number):
        self.send_signal(name, signal_number)
        self.processes[name].wait()

    def kill_worker(self, node):
        worker_process = psutil.Process(self.processes[node].pid).children()[0]
        worker_process.kill()

    def build_faults(self):
        """Return the faults to inject, by name."""
        return {
            "kill -9 of a worker": Fault("a", partial(self.kill_worker, "a")),
            "kill -9 of a daemon": Fault(
                "b", partial(self.stop_process, "b", signal.SIGKILL), partial(self.start_daemon, "b")
            ),
            "a frozen daemon": Fault(
                "c", partial(self.send_signal, "c", signal.SIGSTOP), partial(self.send_signal, "c", signal.SIGCONT)
            ),
            "a partition": Fault(
                "a", partial(self.network.disconnect_host, "a"), partial(self.network.connect_host, "a")
            ),
            "SIGTERM, and a restart": Fault(
                "c", partial(self.stop_process, "c", signal.SIGTERM), partial(self.start_daemon, "c")
            ),
            "kill -9 of the controller": Fault("b", partial(self.stop_process, CONTROLLER, signal.SIGKILL)),
        }

    def _start_logged_process(self, process_name, command):
        with Path(f"{process_name}.log").open("a") as log_file:
            process_context = start_process(*command, stdout=log_file, stderr=subprocess.STDOUT)
            self.processes[process_name] = self._exit_stack.enter_context(process_context)


@contextmanager
def start_cluster(domain, run_s=0.04, load_s=1.0):
    """Start a `DeployedCluster` on a new virtual network, yield it, and kill its processes on exit.

    Its task handler takes `load_s` seconds to start, and `run_s` seconds per task.
    """
    with create_virtual_network(NODES) as network, ExitStack() as exit_stack:
        yield DeployedCluster(domain, network, exit_stack, run_s, load_s)


@contextmanager
def generate_load(rate_hz, **load_options):
    """Start a `ConstantLoad` thread and yield it. On exit, stop it and wait for the outstanding responses."""
    with hwctl.Client(CLIENT_CONFIG_PATH) as client:
        load_generator = ConstantLoad(client, rate_hz, **load_options)
        load_generator.start()
        try:
            yield load_generator
        finally:
            load_generator.stop_event.set()
            load_generator.join()


def run_fault_scenario(domain, fault_duration_s=0.0, load_s=1.0, rate_hz=35, **load_options):
    """Inject each fault in sequence into a cluster under load.

    Args:
        domain: The domain of the cluster, "edge" or "mesh".
        fault_duration_s: The minimum time from the injection of a fault to its repair, in seconds.
        load_s: The time that each worker takes to construct its task handler, in seconds.
        rate_hz: The number of tasks that the client submits per second, across all nodes.
        **load_options: Keyword arguments for `ConstantLoad`: `entry_nodes`, or options of `Client.submit`.

    Returns:
        All submitted tasks, the number of times that each was executed, and a `FaultResult` per fault.
    """
    fault_results = {}
    with start_cluster(domain, load_s=load_s) as cluster, generate_load(rate_hz, **load_options) as load_generator:
        for fault_name, fault in cluster.build_faults().items():
            load_generator.wait_for_responses()
            first_index = max(len(load_generator.tasks) - rate_hz // 2, 0)  # This includes the tasks of the last 0.5 s.
            recovery_start_s = time.monotonic()
            fault.inject()
            load_generator.wait_for_responses()
            time.sleep(fault_duration_s)
            if fault.repair:
                recovery_start_s = time.monotonic()
                fault.repair()
            load_generator.wait_for_execution_on(fault.node)
            recovery_s = time.monotonic() - recovery_start_s
            load_generator.wait_for_responses()
            fault_results[fault_name] = FaultResult(load_generator.tasks[first_index:], recovery_s)
    execution_counts = Counter(int(line) for line in EXECUTION_LOG_PATH.read_text().split() if line != "load")
    return ScenarioResult(load_generator.tasks, execution_counts, fault_results)
