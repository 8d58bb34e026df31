"""Construction of agents and backends from a spec, which is a class, a registered name or an import reference."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hwctl.core import registry
from hwctl.core.agent import Agent, Learner
from hwctl.core.backend import Backend, RunContext
from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.config.rig import Rig
from hwctl.core.config.secrets import check_not_redacted
from hwctl.core.errors import AgentError, HwctlError, InputError
from hwctl.core.options import Options, convert
from hwctl.core.seeds import split_seed
from hwctl.core.support.imports import ImportReference, import_object
from hwctl.core.support.user_errors import UserCodeGuard
from hwctl.core.training.trained_agent import Trained
from hwctl.core.workload import Workload

AnyAgent = Agent[Any, Any, Any]
AnyBackend = Backend[Any, Any]
AgentLike = str | type[AnyAgent]
"""An agent class, or a registered name, `module:Class` or `file.py:Class` with an optional `@CHECKPOINT` suffix."""
BackendLike = str | type[AnyBackend]
"""A backend class, or a registered name, `module:Class` or `file.py:Class`."""


class AgentFactory(NamedTuple):
    """An agent class with its validated options and checkpoint, from which each run builds a new agent."""

    name: str
    agent_class: type[AnyAgent]
    options: Options
    checkpoint: Path | None

    def build(self, rig: Rig, seed: int, untrained: bool = False, context: RunContext | None = None) -> AnyAgent:
        """Construct an agent and load its checkpoint.

        Args:
            rig: The rig whose system the agent controls.
            seed: The run's seed, from which the agent's seed is derived.
            untrained: Whether to skip the agent class's `default_checkpoint`, in order to train from scratch.
                `self.checkpoint` is still loaded if it is set.
            context: The settings of the run, which are stored in `Agent.context`. The default is `RunContext()`.

        Returns:
            The new agent.

        Raises:
            InputError: If an option is a redacted secret, or if the checkpoint is missing, is invalid or is given for
                an agent that is not a `Learner`.
            AgentError: If the agent raises an exception that is not an `HwctlError`.
            HwctlError: If the agent raises an `HwctlError`, which propagates unchanged.
        """
        check_not_redacted(self.options, rig.path, "agent")
        with UserCodeGuard(AgentError, f"the agent {self.name} could not be built", passthrough=(HwctlError,)):
            agent = self.agent_class(self.options, rig.system, split_seed(seed).agent)
            agent.base_directory = rig.path.parent
            agent.context = context or RunContext()
            checkpoint_path = self.checkpoint
            if checkpoint_path is None and not untrained:
                checkpoint_path = self._get_default_checkpoint(rig)
            if checkpoint_path and isinstance(agent, Learner):
                agent.load(checkpoint_path)
            elif self.checkpoint:
                raise InputError(f"the agent {self.name} does not learn, so it takes no checkpoint")
            return agent

    def _get_default_checkpoint(self, rig: Rig) -> Path | None:
        """Return the agent class's default checkpoint, or None if the class does not derive from `Trained`.

        Raises:
            InputError: If a `Trained` class has no default checkpoint. The message shows how to train one.
        """
        if not issubclass(self.agent_class, Trained):
            return None
        if self.agent_class.default_checkpoint is None:
            is_builtin_rig = rig.path.parent == rig.domain.rigs
            rig_argument = rig.path.stem if is_builtin_rig else str(rig.path)
            train_command = f"hwctl train {shlex.quote(rig_argument)} --agent {shlex.quote(self.name)} --out FILE"
            raise InputError(
                f"the agent {self.name} is not trained; run {train_command}, and then name it as {self.name}@FILE"
            )
        return self.agent_class.default_checkpoint


def get_spec_name(spec: str | type) -> str:
    """Return the display name of an agent or backend: `spec` if it is a string, or its `__name__` if it is a class."""
    return spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)


def create_agent_factories(
    rig: Rig, agents: list[AgentLike], other_option_names: Iterable[str] = ()
) -> list[AgentFactory]:
    """Load each agent's class and validate its options.

    The rig's `[agent]` table applies only to the agent that it names. Each of the caller's `agent.KEY` overrides
    applies to every agent that has an option of that name.

    Args:
        rig: The rig that supplies the options and overrides.
        agents: The agents to load, each as a class, a registered name or an import reference.
        other_option_names: The option names of the run's other agents, such as a shadow agent. An override of such an
            option is accepted even if none of `agents` has the option.

    Returns:
        One factory per agent, in the same order.

    Raises:
        InputError: If a spec or an option is invalid, or an override matches no agent's options.
    """
    agent_specs = [AgentSpec.parse(agent) for agent in agents]
    base_directories = [rig.path.parent if agent == rig.agent else Path() for agent in agents]
    agent_classes = [
        _load_class(rig, "agent", agent_spec.target, Agent, base_directory)
        for agent_spec, base_directory in zip(agent_specs, base_directories, strict=True)
    ]
    all_option_names = set(other_option_names)
    for agent_class in agent_classes:
        all_option_names.update(agent_class.Options.__struct_fields__)
    rig_target = AgentSpec.parse(rig.agent).target
    factories = []
    for agent, agent_spec, base_directory, agent_class in zip(
        agents, agent_specs, base_directories, agent_classes, strict=True
    ):
        option_names = agent_class.Options.__struct_fields__
        # A key that no agent has is kept, so that `convert` reports it.
        raw_options = {
            option_name: value
            for option_name, value in rig.agent_settings.items()
            if option_name in option_names or option_name not in all_option_names
        }
        if agent_spec.target == rig_target:
            raw_options = rig.agent_options | raw_options
        options = convert(raw_options, agent_class.Options, rig.path, "agent")
        checkpoint_path = base_directory / agent_spec.checkpoint if agent_spec.checkpoint else None
        factories.append(AgentFactory(get_spec_name(agent), agent_class, options, checkpoint_path))
    return factories


def build_backend(rig: Rig, spec: BackendLike, workload: Workload | None = None) -> AnyBackend:
    """Construct the backend that `spec` names, with the options in the rig's `[backend.NAME]` table."""
    backend_class = load_backend_class(rig, spec)
    backend_name = get_spec_name(spec)
    options = convert(
        rig.backend_options.get(backend_name, {}), backend_class.Options, rig.path, f"backend.{backend_name}"
    )
    check_not_redacted(options, rig.path, f"backend.{backend_name}")
    backend: AnyBackend = backend_class(rig, options, workload)
    return backend


def load_configured_backends(rig: Rig) -> dict[str, type[AnyBackend]]:
    """Return the classes of the backends that have a non-empty `[backend.NAME]` table in `rig`, by name.

    A backend is omitted if it is not installed, or if it needs optional dependencies, which are slow to import.
    """
    backend_classes = {}
    for backend_name, raw_options in rig.backend_options.items():
        # Importing an extra takes seconds, and a simulation never needs it.
        if raw_options == {} or registry.needs_extra("backend", backend_name, rig.domain.name):
            continue
        with suppress(InputError):  # the backend is not installed here, so its table is meant for another machine
            backend_classes[backend_name] = registry.load_plugin("backend", backend_name, rig.domain.name)
    return backend_classes


def check_backend_options(rig: Rig) -> None:
    """Validate the rig's `[backend.NAME]` tables, so that errors are reported before those backends are used.

    A backend is skipped if it needs an optional extra or is not installed.
    """
    for backend_name, backend_class in load_configured_backends(rig).items():
        convert(rig.backend_options[backend_name], backend_class.Options, rig.path, f"backend.{backend_name}")


def load_backend_class(rig: Rig, backend: BackendLike) -> type[AnyBackend]:
    """Return the class that `backend` names in the domain of `rig`, or raise InputError."""
    target = (ImportReference.match(backend) or backend) if isinstance(backend, str) else backend
    backend_class: type[AnyBackend] = _load_class(rig, "backend", target, Backend, Path())
    return backend_class


def _load_class(
    rig: Rig,
    plugin_type: registry.PluginType,
    target: str | ImportReference | type,
    base_class: type,
    base_directory: Path,
) -> Any:
    """Return the agent or backend class that `target` names, importing it if necessary.

    A `file.py:Class` target is resolved relative to `base_directory`.

    Raises:
        InputError: If the class cannot be loaded, is not a subclass of `base_class`, or has abstract methods.
    """
    if isinstance(target, ImportReference):
        loaded_class = import_object(target, base_directory)
    elif isinstance(target, str):
        loaded_class = registry.load_plugin(plugin_type, target, rig.domain.name)
    else:
        loaded_class = target
    target_name = getattr(target, "__name__", str(target))
    if isinstance(loaded_class, base_class):
        raise InputError(
            f"pass the {plugin_type}'s class, {type(loaded_class).__name__}, since each run needs a new instance"
        )
    if not isinstance(loaded_class, type) or not issubclass(loaded_class, base_class):
        raise InputError(f"the {plugin_type} {target_name} must be a subclass of hwctl.{base_class.__name__}")
    if missing_method_names := getattr(loaded_class, "__abstractmethods__", None):
        raise InputError(f"the {plugin_type} {target_name} must define {', '.join(sorted(missing_method_names))}")
    return loaded_class
