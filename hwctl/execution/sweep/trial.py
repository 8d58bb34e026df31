"""Trials: picklable descriptions of a comparison's runs, which any process can execute."""

import hashlib
import importlib
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, reduce
from importlib import metadata
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, field, json
from msgspec.structs import asdict, replace

from hwctl.core.agent import TrainingHistory
from hwctl.core.backend import RunContext
from hwctl.core.config.agent_spec import AgentSpec
from hwctl.core.config.rig import Rig
from hwctl.core.factory import (
    AgentFactory,
    AgentLike,
    BackendLike,
    build_backend,
    create_agent_factories,
    get_spec_name,
    load_backend_class,
)
from hwctl.core.loop import run_loop
from hwctl.core.support import codec, file_access, user_modules
from hwctl.core.support.file_access import FileAccessLog, FileVersions
from hwctl.core.support.imports import ImportReference
from hwctl.execution.runner import resolve_horizon
from hwctl.execution.sweep.file_dependencies import FileDependencies
from hwctl.execution.sweep.value_digest import ValueHasher, is_defined_in_main

_FINGERPRINT_LENGTH = 24


class TrialResult(Struct, frozen=True, omit_defaults=True):
    """The metrics and the agent's training history from one run of a comparison, as stored in `trials.jsonl`."""

    metrics: dict[str, int | float | None]
    """The metrics of the complete run."""
    training_history: TrainingHistory = field(name="learning")
    """The agent's learning curve and Pareto front, if it has them."""
    files: FileVersions = {}
    """The files that the trial read, with their versions."""


class _TrialInputs(NamedTuple):
    """The inputs of a trial that are known before it runs."""

    dependencies: FileDependencies
    fingerprint: str
    """A hash of the configuration and of the contents of its source and option files."""
    source_versions: FileVersions
    application_module_names: list[str]
    """The modules that the application imported itself, and whose loaded state `fingerprint` covers."""


class CodeDigest(NamedTuple):
    """A hash of the user code that is loaded in the calling process, with the arguments that reproduce it."""

    digest: str | None
    application_module_names: list[str]
    ignore_absolute_paths: bool


@dataclass(frozen=True)
class TrialConfig:
    """All inputs of one run of a comparison except its seed: the rig, agent, backend, run length and checkpoint."""

    rig: Rig
    """The rig of the sweep point, with only the `agent.*` overrides that `agent` accepts."""
    agent: AgentLike
    backend: BackendLike
    steps: int | None
    duration: str | float | None
    checkpoint: Path | None = None
    """The checkpoint that retraining produced, if any."""

    def create_agent_factory(self) -> AgentFactory:
        """Create the factory for the agent, using the retrained checkpoint if there is one."""
        [factory] = create_agent_factories(self.rig, [self.agent])
        return factory._replace(checkpoint=self.checkpoint or factory.checkpoint)

    @property
    def dependencies(self) -> FileDependencies:
        """The user's files that the agent, the backend, their options and the workload name."""
        return self._inputs.dependencies

    @property
    def fingerprint(self) -> str:
        """A hash of this configuration and the contents of its source and option files. It is computed only once."""
        return self._inputs.fingerprint

    @property
    def source_versions(self) -> FileVersions:
        """The versions of the source files that `fingerprint` covers."""
        return self._inputs.source_versions

    def compute_code_digest(self, ignore_absolute_paths: bool = False) -> CodeDigest:
        """Hash the loaded user code that the agent, the backend and their options refer to, except that of `__main__`.

        Args:
            ignore_absolute_paths: Whether to exclude absolute paths from the hash, so that a copy of the code in
                another directory has the same digest.

        Returns:
            The digest, which a worker passes to `matches_code_digest`.
        """
        module_names = self._inputs.application_module_names
        return CodeDigest(self._hash_code(module_names, ignore_absolute_paths), module_names, ignore_absolute_paths)

    def matches_code_digest(self, expected: CodeDigest) -> bool:
        """Return whether this process imports the same code and module state as the one that computed `expected`."""
        if expected.application_module_names:  # Importing the plugins adds their directories to `sys.path`.
            self.create_agent_factory()
            load_backend_class(self.rig, self.backend)
        try:
            with FileAccessLog():
                digest = self._hash_code(expected.application_module_names, expected.ignore_absolute_paths)
        except ImportError:
            return False
        return digest == expected.digest

    def call_with_file_tracking[T](self, function: Callable[[], T]) -> tuple[T, FileVersions]:
        """Call `function`, which runs or trains this configuration, and record the files that it reads.

        Two other kinds of file are also recorded:

        - Files that the user's modules read on import or in an earlier trial.
        - Files that string literals in the user's code name, unless that code wrote them.

        Returns:
            The result of `function`, and the version of each recorded file by path.
        """
        dependencies = self.dependencies
        # Native code may read these without being observed.
        literal_versions = {str(path): file_access.get_file_version(str(path)) for path in dependencies.literal_files}
        with FileAccessLog() as access_log:
            result = function()
        # A module may have kept what it read, or a file that it opened for writing, on import or in an earlier trial.
        module_file_versions = file_access.collect_module_files([*dependencies.module_keys, *access_log.versions])
        module_written_paths = file_access.collect_written_paths([*dependencies.module_keys, *module_file_versions])
        written_paths = set(map(os.path.realpath, access_log.written_paths | module_written_paths))
        file_versions = {
            path: version for path, version in literal_versions.items() if os.path.realpath(path) not in written_paths
        }
        for path, version in (*module_file_versions.items(), *access_log.versions.items()):
            if version != file_access.PRESENT or path not in file_versions:
                file_versions[path] = version
        return result, file_versions

    def _hash_code(self, module_names: list[str], ignore_absolute_paths: bool) -> str | None:
        """Hash the modules `module_names`, and the user's definitions that this configuration holds as objects."""
        modules = [importlib.import_module(module_name) for module_name in module_names]
        hasher = ValueHasher(ignore_inaccessible_state=True)
        hasher.compute_digest((self.agent, self.backend, self.rig.agent_settings, self.rig.backend_options))
        definitions = [definition for definition in hasher.user_definitions if not is_defined_in_main(definition)]
        definitions.sort(key=lambda definition: getattr(definition, "__qualname__", ""))
        return ValueHasher(ignore_absolute_paths, ignore_inaccessible_state=True).compute_digest([definitions, modules])

    @cached_property
    def _inputs(self) -> _TrialInputs:
        rig = self.rig
        agent_factory = self.create_agent_factory()
        backend_name = get_spec_name(self.backend)
        backend_options = rig.backend_options.get(backend_name)
        plugin_classes = (agent_factory.agent_class, load_backend_class(rig, self.backend))
        dependencies = self._find_named_files(agent_factory, plugin_classes, backend_options)

        # JSON does not distinguish objects, and the files of code that the application imported may have changed.
        option_tables = (asdict(agent_factory.options), backend_options)
        objects_to_hash: list[Any] = [value for value in option_tables if not _is_json_lossless(value)]
        objects_to_hash += [spec for spec in (self.agent, self.backend) if isinstance(spec, type)]
        application_modules = user_modules.list_application_modules(
            dependencies.source_files - self._find_passed_sources(plugin_classes)
        )
        objects_to_hash += application_modules
        hasher = ValueHasher()
        object_digests = [hasher.compute_digest(value) or os.urandom(16).hex() for value in objects_to_hash]
        for definition in hasher.user_definitions:
            dependencies.add_definition(definition)

        plugin_source_paths = [
            Path(source_file)
            for plugin_class in plugin_classes
            if not plugin_class.__module__.startswith("hwctl.")
            and (source_file := user_modules.get_defining_namespace(plugin_class).get("__file__"))
        ]
        fingerprinted_paths = {*dependencies.source_files, *dependencies.option_files, *plugin_source_paths}
        file_digests = [(path.name, file_access.get_file_version(str(path))) for path in sorted(fingerprinted_paths)]
        # Stored results are looked up by this hash. Changing the order or nesting of the inputs invalidates them.
        fingerprint_inputs = (
            metadata.version("hwctl"),
            (rig.system, rig.workload, rig.faults, rig.horizon, self.steps, self.duration),
            (get_spec_name(self.agent), agent_factory.options),
            backend_name,
            backend_options,
            [*file_digests, *object_digests],
        )
        fingerprint = hashlib.sha256(codec.encode(fingerprint_inputs)).hexdigest()[:_FINGERPRINT_LENGTH]
        source_versions = {path: file_access.get_file_version(path) for path in map(str, dependencies.source_files)}
        module_names = [module.__name__ for module in application_modules if module.__name__ != "__main__"]
        return _TrialInputs(dependencies, fingerprint, source_versions, module_names)

    def _find_named_files(
        self, agent_factory: AgentFactory, plugin_classes: tuple[type, ...], backend_options: dict[str, Any] | None
    ) -> FileDependencies:
        """Find the user's files that this configuration names.

        Returns:
            The sources of `plugin_classes` (the agent and backend classes), the agent's checkpoint, and the files that
            the options of `agent_factory`, `backend_options` and the rig's workload refer to.
        """
        dependencies = FileDependencies()
        for plugin_class in plugin_classes:
            dependencies.add_definition(plugin_class)
        rig_directory = self.rig.path.parent
        agent_target = AgentSpec.parse(self.agent).target
        if isinstance(agent_target, ImportReference) and agent_target.path:
            dependencies.add_option_file(agent_target.path, rig_directory if self.agent == self.rig.agent else Path())
        backend_reference = ImportReference.match(get_spec_name(self.backend))
        if backend_reference and backend_reference.path:
            dependencies.add_option_file(backend_reference.path, Path())
        checkpoint_path = agent_factory.checkpoint or getattr(agent_factory.agent_class, "default_checkpoint", None)
        if checkpoint_path and file_access.is_user_path(str(Path(checkpoint_path).absolute())):
            dependencies.add_option_file(Path(checkpoint_path), Path())
        dependencies.add_referenced_files((agent_factory.options, backend_options, self.rig.workload), rig_directory)
        return dependencies

    def _find_passed_sources(self, plugin_classes: tuple[type, ...]) -> set[Path]:
        """Return the source files of the agent and the backend, if the caller passed them as classes instead of names.

        `plugin_classes` is the pair (agent class, backend class).
        """
        dependencies = FileDependencies()
        for plugin_spec, plugin_class in zip((self.agent, self.backend), plugin_classes, strict=True):
            if plugin_spec is plugin_class:
                dependencies.add_definition(plugin_class)
        return dependencies.source_files


def _is_json_lossless(value: Any) -> bool:
    """Return whether the JSON encoding of `value` loses no information."""
    return repr(json.decode(codec.encode(value))) == repr(value)


class SweepEntry(NamedTuple):
    """A `TrialConfig` with the sweep point index, agent name and training seed under which its results are reported."""

    point_index: int
    agent_name: str
    config: TrialConfig
    training_seed: int | None = None
    """The seed with which the agent was retrained, or None if it was not."""


@dataclass(frozen=True)
class Trial:
    """One run of a comparison: a `TrialConfig` and the seed to run it with."""

    config: TrialConfig
    seed: int
    budget_fraction: float
    """The fraction that this run may spend of any budget in the agent's or backend's options, such as QPU time."""

    def run(self) -> TrialResult:
        """Execute the run without recording it or keeping the workload's output files, and return its result."""
        result, file_versions = self.config.call_with_file_tracking(self._run_loop)
        return replace(result, files=file_versions)

    def _run_loop(self) -> TrialResult:
        config = self.config
        context = RunContext(output_mode="discard", budget_fraction=self.budget_fraction)
        agent = config.create_agent_factory().build(config.rig, self.seed, context=context)
        backend = build_backend(config.rig, config.backend)
        horizon = resolve_horizon(backend, config.steps, config.duration)
        with closing(run_loop(backend, agent, self.seed, horizon, context)) as step_records:
            total_metrics = reduce(add, (record.metrics for record in step_records))
        return TrialResult(total_metrics.summary(), agent.training_history)
