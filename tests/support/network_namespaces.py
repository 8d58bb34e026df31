"""Virtual hosts on the local machine: network namespaces on an isolated bridge."""

import ctypes
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

WORKSTATION = "workstation"
"""The host on which the test itself runs."""
_SWITCH = "switch"
"""The namespace that contains the bridge."""
_CLONE_NEWNET = 0x40000000


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class VirtualNetwork:
    """A set of virtual hosts, each with its own network namespace and IP address.

    Besides `host_names`, it includes the host `WORKSTATION`, on which the test itself runs.
    """

    def __init__(self, host_names):
        self.namespace_prefix = f"hwctl{os.getpid()}-"
        self.ip_addresses = {host: f"192.0.2.{octet}" for octet, host in enumerate([WORKSTATION, *host_names], 10)}

    def get_namespace(self, host):
        return self.namespace_prefix + host

    def get_command_prefix(self, host):
        """Return the arguments to put before a command in order to run it on `host`."""
        return "ip", "netns", "exec", self.get_namespace(host)

    def connect_host(self, host):
        run_ip(f"-n {self.get_namespace(_SWITCH)} link set dev {host} master bridge0")

    def disconnect_host(self, host):
        """Detach `host` from the bridge, so that its packets are dropped silently."""
        run_ip(f"-n {self.get_namespace(_SWITCH)} link set dev {host} nomaster")

    def limit_bandwidth(self, host, mbit_per_s):
        """Limit the link of `host` to `mbit_per_s` in each direction."""
        for namespace_host, interface_name in ((host, "eth0"), (_SWITCH, host)):
            command = f"tc qdisc replace dev {interface_name} root tbf rate {mbit_per_s}mbit burst 64k latency 100ms"
            subprocess.run([*self.get_command_prefix(namespace_host), *command.split()], check=True)

    def remove_host(self, host):
        """Kill the processes in the namespace of `host`, except the current process, and delete the namespace."""
        pids = subprocess.check_output(["ip", "netns", "pids", self.get_namespace(host)]).split()
        for pid in set(map(int, pids)) - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        run_ip(f"netns del {self.get_namespace(host)}")


def _enter_namespace(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the namespace")


@contextmanager
def create_virtual_network(host_names):
    """Create and yield a `VirtualNetwork`. On exit, kill the processes on its hosts and delete its namespaces.

    Within the block, this thread and the processes that it starts run on the host `WORKSTATION`.
    """
    network = VirtualNetwork(host_names)
    switch_namespace = network.get_namespace(_SWITCH)
    with ExitStack() as stack:
        for host in (_SWITCH, *network.ip_addresses):
            run_ip(f"netns add {network.get_namespace(host)}")
            stack.callback(network.remove_host, host)
        run_ip(f"-n {switch_namespace} link add name bridge0 up type bridge")
        for host, ip_address in network.ip_addresses.items():
            namespace = network.get_namespace(host)
            run_ip(f"-n {switch_namespace} link add name {host} up type veth peer name eth0 netns {namespace}")
            network.connect_host(host)
            run_ip(f"-n {namespace} address add {ip_address}/24 dev eth0")
            run_ip(f"-n {namespace} link set eth0 up")
            run_ip(f"-n {namespace} link set lo up")
        original_namespace_file = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        stack.callback(_enter_namespace, original_namespace_file)
        workstation_namespace_file = stack.enter_context(Path("/run/netns", network.get_namespace(WORKSTATION)).open())
        _enter_namespace(workstation_namespace_file)
        yield network
