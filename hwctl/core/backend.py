"""The base class for backends, which give access to a simulated or real system."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from hwctl.core import options
from hwctl.core.config.rig import Rig
from hwctl.core.config.secrets import redact_secrets
from hwctl.core.errors import ActionError, BackendError, FaultsUnsupported, InputError
from hwctl.core.horizon import Horizon
from hwctl.core.metrics import Tally
from hwctl.core.seeds import Seeds, split_seed
from hwctl.core.support.formatting import format_label
from hwctl.core.workload import Workload

OutputMode = Literal["new", "replace", "discard"]


class Step[Observation, Action](Struct, frozen=True):
    """The result of `Backend.step`: the next observation, the applied action, the reward, the metrics and `done`."""

    observation: Observation
    """The observation at the end of the step."""
    action: Action
    """The action that the backend applied, which may differ from the requested one."""
    reward: float
    """The domain's reward for the step. Higher is better."""
    metrics: Tally
    """The step's measurements, which can be added to those of other steps with `+`."""
    done: bool
    """Whether the run has ended. If so, the backend is already closed."""


class Event(Struct, frozen=True):
    """A discrete occurrence during a run, such as a fault or a lost node."""

    time_s: float
    """The time on the backend's clock, in seconds from the start of the run."""
    kind: str
    """The event type, such as "fault"."""
    details: dict[str, Any]
    """JSON-serialisable values, whose keys depend on the event type."""

    @property
    def is_machine_readable(self) -> bool:
        """Whether `details` contains a list, which marks the event as data for programs instead of for display."""
        return any(isinstance(value, list) for value in self.details.values())

    @property
    def details_text(self) -> str:
        """The `details` as one line of comma-separated `label value` pairs.

        Entries whose value is a list are omitted. Secrets inside nested dicts are redacted.
        """
        return ", ".join(
            f"{format_label(name)} {redact_secrets(value)}"
            for name, value in self.details.items()
            if not isinstance(value, list)
        )


def _ignore_event(event: Event) -> None:
    pass


@dataclass(frozen=True)
class RunContext:
    """The caller's settings for one run. They are passed to `Backend.reset`, and do not carry over to the next run."""

    output_mode: OutputMode = "new"
    """How the workload writes its output files.

    "new" rejects an existing file, "replace" overwrites it, and "discard" writes no files.
    """
    budget_fraction: float = 1.0
    """The fraction of a configured spending limit, such as the option `max_qpu_s`, that this run may use."""
    on_event: Callable[[Event], None] = _ignore_event
    """The callback that receives each event as it occurs."""
    detach: bool = False
    """Whether the run ends once its work has been submitted to a provider. The caller must collect the results."""


class Backend[Observation, Action](ABC):
    """A simulated or real system that an agent controls step by step.

    Each domain has an abstract subclass that implements the domain's rules. Concrete backends derive from that subclass
    and add a clock and I/O.

    A subclass must define `make_safe`, `_start`, `_apply`, `_advance` and `_drain`. A backend is a context manager that
    calls `close` on exit.

    Args:
        rig: The rig that describes the system.
        options: The backend's validated options, an instance of its `Options` class.
        workload: The source of the system's work, such as tasks. With the default of None, the domain builds the
            workload from the rig's `[workload]` table.
    """

    Options: ClassVar[type[options.Options]] = options.Options
    """The schema of the rig's `[backend.NAME]` table. By default, the backend has no options."""
    required_packages: ClassVar[tuple[str, ...]] = ()
    """The distributions that the backend needs beyond hwctl's own dependencies. A run records their versions."""
    directory_options: ClassVar[tuple[str, ...]] = ()
    """The names of the options whose values are directories relative to the rig file.

    When hwctl writes a copy of the rig elsewhere, it adjusts these values so that they refer to the same directories.
    """
    real = False
    """Whether the metrics are measured on a real system, as opposed to modelled."""
    costs_money = False
    """Whether a run is billed. If so, `hwctl.run` always records it."""
    exclusive = False
    """Whether the backend supports only one run at a time even though it is not `real`."""
    default_context = RunContext()
    """The context of a run whose `reset` call passes none."""

    def __init__(self, rig: Rig, options: Any, workload: Workload | None = None) -> None:
        self.rig = rig
        """The rig that describes the system."""
        self.options = options
        """The backend's validated options."""
        self.workload = workload
        """The source of work, if there is one."""
        self.horizon = Horizon()
        """The length of the current run."""
        self.step_count = 0
        """The number of steps started since `reset`."""
        self.time_s = 0.0
        """The backend's clock, in seconds since `reset`."""
        self._context = self.default_context
        self._running = False
        self._faults_by_step: defaultdict[int, list[Any]] = defaultdict(list)

    @property
    def context(self) -> RunContext:
        """The settings of the current or latest run."""
        return self._context

    def prepare(self) -> None:
        """Initialise the attributes whose values require I/O. The default implementation does nothing.

        hwctl calls this method before it reads an attribute such as `real`. An override must be idempotent, because
        hwctl may call it more than once. For example, the remote backend queries its server here to set `real`.
        """

    def reset(self, seed: int = 0, horizon: Horizon | None = None, context: RunContext | None = None) -> Observation:
        """Start a new run, after closing any run in progress.

        Args:
            seed: The run's seed, from which the seeds of the workload and the system are derived. The default is 0.
            horizon: The length of the run. With the default of None, the run continues until the workload is
                exhausted or the backend is closed.
            context: The settings of this run. The default is `default_context`.

        Returns:
            The first observation.

        Raises:
            InputError: If `seed` is not an integer from 0 to 2**63 - 1, or the backend cannot run the rig.
            BackendError: If the system cannot be reached or started.
        """
        self.close()
        self._context = context or self.default_context
        self.horizon = horizon or Horizon()
        self.step_count = 0
        self.time_s = 0.0
        seeds = split_seed(seed)
        if self.workload is not None:
            self.workload.reset(seeds.workload)
        try:
            observation = self._start(seeds)
        except BaseException:
            self._stop()
            raise
        self._running = True
        return observation

    def step(self, action: Action | None = None) -> Step[Observation, Action]:
        """Apply an action and advance the system by one step. A real backend blocks until the step ends.

        The last step of a run also waits for the work in progress, includes it in the metrics, and closes the backend.

        Args:
            action: The action to apply. The default of None keeps the previous action in effect. In the quantum domain,
                None means wait.

        Returns:
            The next observation, the applied action, the reward, the metrics, and whether the run has ended.

        Raises:
            ActionError: If `action` is invalid. The backend enters its safe state, and the run can continue.
            BackendError: If the backend is not running, or the system fails.
        """
        if not self._running:
            raise BackendError("the backend is not running; call reset() first")
        try:
            applied_action = self._apply(action)
        except ActionError:
            self.make_safe()
            raise
        self.step_count += 1
        for fault in self._faults_by_step.pop(self.step_count, ()):
            self._inject_fault(replace(fault, at_s=self.time_s))
        observation, reward, metrics = self._advance()
        is_workload_exhausted = self.workload is not None and self.workload.exhausted
        is_run_done = is_workload_exhausted or self.horizon.compute_progress(self.step_count, self.time_s) >= 1
        if is_run_done:
            drained_metrics = self._drain()
            if drained_metrics is not None:
                metrics = metrics + drained_metrics
            self.close()
        return Step(observation, applied_action, reward, metrics, is_run_done)

    def inject(self, step: int | None = None, **fault: Any) -> None:
        """Schedule a fault in the current run, or in the next run if the backend is not running.

        Args:
            step: The step at which the fault begins, counted from 1. The default of None means the next step.
            **fault: The keys of an entry in the rig's `[[faults]]`, except `at_s`.

        Raises:
            InputError: If `step` is not the number of a future step, or `fault` is invalid or contains `at_s`.
            FaultsUnsupported: If this backend cannot inject faults.
        """
        next_step_number = self.step_count + 1 if self._running else 1
        if step is not None and not (isinstance(step, int) and step >= next_step_number):
            raise InputError(f"inject() got step={step!r}; expected a future step, from {next_step_number} on")
        if "at_s" in fault:
            raise InputError("inject() does not accept at_s; pass step instead")
        typed_fault: Any = options.convert(fault | {"at_s": 0}, self.rig.domain.fault, "inject()")
        self._check_fault(typed_fault)
        self._faults_by_step[step or next_step_number].append(typed_fault)

    def close(self) -> None:
        """End the run: call `make_safe`, and release the system's resources. Do nothing if no run is in progress."""
        if self._running:
            self._running = False
            self._faults_by_step.clear()
            try:
                self.make_safe()
            finally:
                self._stop()

    @property
    def last_injected_step(self) -> int:
        """The highest step number at which a fault from `inject` is due to start, or 0 if no such fault is pending."""
        return max(self._faults_by_step, default=0)

    @property
    def last_scheduled_change_s(self) -> float:
        """The time of the rig's last scheduled change, such as a fault, in seconds from the start of the run.

        The default is 0. A subclass whose rig can schedule changes overrides this property.
        """
        return 0.0

    @property
    def fraction_done(self) -> float:
        """The completed fraction of a finite workload, from 0 to 1.

        The default is 0, which means unknown. A subclass that can measure its progress overrides this property.
        """
        return 0.0

    def diagnose(self) -> list[str]:
        """Check whether the rig can run on this backend, without starting a run.

        The default checks nothing. A subclass overrides this method to add its checks to `hwctl doctor`.

        Returns:
            One error message per problem, each including its fix. The list is empty if no problem was found.
        """
        return []

    def emit_event(self, time_s: float, event_type: str, **details: Any) -> None:
        """Pass an event to the `on_event` callback of the run's context.

        Args:
            time_s: The time of the event in seconds, on the backend's clock.
            event_type: The event's `kind`, such as "fault".
            **details: JSON-serialisable values that describe the event.
        """
        self._context.on_event(Event(time_s, event_type, details))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def make_safe(self) -> None:
        """Put the system in its safe state, in which it can be left without an agent controlling it.

        A subclass must implement this method. `step` calls it after an invalid action, and `close` calls it before
        `_stop`.
        """

    @abstractmethod
    def _start(self, seeds: Seeds) -> Observation:
        """Acquire the system's resources, such as devices or connections, and initialise the system for a new run.

        A subclass must implement this method. `reset` calls it after resetting `time_s` and the workload.

        Args:
            seeds: The run's seeds. A simulator draws its random numbers from `seeds.system`.

        Returns:
            The first observation.
        """

    @abstractmethod
    def _apply(self, action: Action | None) -> Action:
        """Validate `action`, and put it into effect for the next step.

        A subclass must implement this method. `step` calls it before `_advance`.

        Args:
            action: The agent's action, or None to keep the previous action in effect.

        Returns:
            The action as applied, after any normalisation.

        Raises:
            ActionError: If `action` is invalid.
        """

    @abstractmethod
    def _advance(self) -> tuple[Observation, float, Tally]:
        """Run the system for one step, and set `time_s` to the end of that step.

        A subclass must implement this method. `step` calls it after applying the action and injecting due faults.

        Returns:
            The next observation, the reward and the step's metrics.
        """

    @abstractmethod
    def _drain(self) -> Tally | None:
        """Wait for the work in progress at the end of a run, so that the metrics include slow tasks.

        A subclass must implement this method. `step` calls it once, after the last `_advance` and before `close`.

        Returns:
            The metrics to add to those of the last step, or None if there are none.
        """

    def _check_fault(self, fault: Any) -> None:
        """Validate `fault` before `inject` schedules it.

        The default rejects every fault. An override must return normally only if `_inject_fault` can start `fault`.

        Args:
            fault: An instance of the domain's fault type.

        Raises:
            FaultsUnsupported: If the backend cannot inject faults.
            InputError: If `fault` does not fit the rig, for example because it names an unknown node.
        """
        raise FaultsUnsupported(f"faults cannot be injected into {type(self).__name__}")

    def _inject_fault(self, fault: Any) -> None:
        """Start a fault that `inject` scheduled. The default implementation does nothing.

        A subclass that supports fault injection overrides this method and `_check_fault`.

        Args:
            fault: An instance of the domain's fault type, with `at_s` set to the current time.
        """

    def _stop(self) -> None:
        """Release the resources that `_start` acquired. The default implementation does nothing.

        `close` calls this method. `reset` also calls it if `_start` raises an exception, so an override must handle a
        partly started system.
        """
