"""The `Domain` plugin interface, which keeps the commands independent of any particular domain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hwctl.core.metrics import Tally


class Scenario(NamedTuple):
    """The domain-specific tables of a rig. `Domain.read` receives them as raw TOML data and returns them typed."""

    system: Any
    """The `[system]` table."""
    workload: Any
    """The `[workload]` table."""
    faults: list[Any]
    """The `[[faults]]` entries."""
    backend_tables: dict[str, Any] = {}
    """The raw `[backend.NAME]` tables, by backend name. `Domain.read` may consult them, and need not return them."""


@dataclass(frozen=True)
class Domain:
    """A plugin that describes one category of system, such as edge clusters: its types, built-in rigs and components.

    A package registers an instance in the entry point group `hwctl.domains`. Each field is a constructor argument.
    """

    name: str
    """The value of a rig's `domain` key, which is also the name of the entry point."""
    read: Callable[[Scenario, Path], Scenario]
    """The parser for a rig's raw tables, which also receives the rig's path.

    It validates the tables, loads the files that they name and returns typed values, or raises `InputError`.
    """
    system: type
    """The type of the parsed `[system]` table."""
    workload: Any
    """The type of the parsed `[workload]` table."""
    fault: type
    """The type of one parsed `[[faults]]` entry."""
    observation: type
    """The type of an observation."""
    action: Any
    """The type of an action, which may be a union."""
    tally: type[Tally]
    """The type of a step's metrics."""
    rigs: Path
    """The directory of built-in rigs. `hwctl init` and `hwctl demo` use the one that is named after the domain."""
    agents: tuple[str, ...]
    """The name of the default agent, followed by the names of its baselines."""
    headline: tuple[str, ...]
    """The names of the metrics that a comparison shows, starting with the objective."""
    live_backend: str | None = None
    """The name of the real backend that runs without hardware, if there is one."""
    live_demo_arguments: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `compare` that shorten the live comparison in `hwctl demo`."""
    demo_duration_s: float | None = None
    """The duration in seconds of each simulated run in `hwctl demo`, or None for the rig's default length."""
    device_backend: str = "sim"
    """The name of the backend that generates a rig for `hwctl init --device`."""
    problem: str | None = None
    """The `Problem` subclass for training, as `module:Class`. Its constructor takes a rig and an episode count."""
    fit: str | None = None
    """The `FitFunction` for `hwctl calibrate`, as `module:function`."""
    action_comparator: str = "hwctl.core.results.action_diff:ActionComparator"
    """The `ActionComparator` class for replays and shadows, as `module:Class`."""
    plotter: str | None = None
    """The `RunPlotter` subclass for reports, as `module:Class`."""
    idle_action: Any = None
    """The action that `step(None)` applies. It is None if `step(None)` keeps the previous action in effect."""
