"""Lazy loading of executors by name, so that Qiskit and PennyLane are imported only when they are used."""

from pkgutil import resolve_name

from hwctl.agents.vqc.circuit import CircuitConfig, Executor
from hwctl.core import registry

_EXECUTORS = {
    "native": ("NativeExecutor", []),
    "qiskit": ("QiskitExecutor", ["quantum"]),
    "pennylane": ("PennyLaneExecutor", ["pennylane"]),
}
"""The class name and required extras of each executor, by the name of its module."""


def create_executor(config: CircuitConfig) -> Executor:
    """Create the executor that `config` names, or raise `InputError` if its package is not installed."""
    class_name, required_extras = _EXECUTORS[config.executor]
    try:
        executor_class: type[Executor] = resolve_name(f"hwctl.agents.vqc.executors.{config.executor}:{class_name}")
    except ModuleNotFoundError as error:
        raise registry.make_missing_package_error(f'the executor "{config.executor}"', error, required_extras) from None
    return executor_class(config)
