"""The options of the agents that contain a circuit: each learning algorithm's settings plus the circuit's."""

from typing import Any

from msgspec import defstruct

from hwctl.agents.learn import settings
from hwctl.agents.vqc.circuit import CircuitConfig, Encoding, ExecutorName, LayerCount, QubitCount, ShotCount
from hwctl.core.options import Seconds

_CIRCUIT_FIELDS = [
    ("qubits", QubitCount | None, None),
    ("layers", LayerCount | None, None),
    ("encoding", Encoding | None, None),
    ("executor", ExecutorName, "native"),
    ("device", Any, None),
    ("shots", ShotCount | None, None),
    ("max_qpu_s", Seconds, 0.0),
]


def _validate_executor_options(options: Any) -> None:
    CircuitConfig(n_qubits=1, n_layers=1, executor=options.executor, device=options.device, shots=options.shots)


def _define_options_class(name: str, base_class: Any) -> Any:
    """Return a subclass of the algorithm settings `base_class` that also has the circuit options, `_CIRCUIT_FIELDS`.

    A mixin would not work, because a msgspec struct can inherit fields from only one base class.
    """
    namespace = {"__post_init__": _validate_executor_options}
    return defstruct(name, _CIRCUIT_FIELDS, bases=(base_class,), module=__name__, namespace=namespace)


HybridPpoOptions = _define_options_class("HybridPpoOptions", settings.Ppo)
HybridDqnOptions = _define_options_class("HybridDqnOptions", settings.Dqn)
HybridA2cOptions = _define_options_class("HybridA2cOptions", settings.A2c)
HybridA3cOptions = _define_options_class("HybridA3cOptions", settings.A3c)
