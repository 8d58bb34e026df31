"""The workload that carries the user's data: sinks for IN endpoints, and sources for OUT endpoints."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any, Self, override

from hwctl.core.backend import OutputMode
from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError, OutputExistsError, format_suggestion
from hwctl.core.workload import Workload
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.host.sinks import QueuedSink, Sink
from hwctl.domains.usb.host.sources import MessageSource, QueuedMessageSource
from hwctl.domains.usb.types import Endpoint

FilePath = str | os.PathLike[str]
_PREFETCH_WINDOWS = 8


class Pipes(Workload):
    """A USB workload that carries the user's data: from IN endpoints to sinks, and from sources to OUT endpoints.

    Passing it to a run overrides the files in the rig's `[workload]` table. With sources and no sinks, a run lasts
    until all of the data has been sent. On a real bus, each sink and each source has its own thread. The arguments are
    validated when a run starts.

    Args:
        sinks: The destination of each IN endpoint's data, by endpoint name. A sink is the path of a capture file, or a
            callable that receives the data of each transfer. There are none by default.
        sources: The data for each OUT endpoint, by endpoint name. A path, an open binary file or bytes is sent as one
            message. Any other iterable yields one message per item. There are none by default.
        max_queue_bytes: The limit on the bytes that wait to be written to one sink, 64 MB by default. The run fails if
            a sink exceeds the limit. It applies only on a real bus.
    """

    def __init__(
        self,
        sinks: Mapping[str, FilePath | Callable[[bytes], object]] | None = None,
        sources: Mapping[str, FilePath | bytes | Iterable[bytes]] | None = None,
        max_queue_bytes: int = 64_000_000,
    ) -> None:
        self._sink_targets = {
            endpoint_name: _normalise_pipe(sink_target) for endpoint_name, sink_target in (sinks or {}).items()
        }
        self._source_contents = {
            endpoint_name: _normalise_pipe(source_content) for endpoint_name, source_content in (sources or {}).items()
        }
        self._max_queue_bytes = max_queue_bytes
        self.sinks: dict[str, Sink] = {}
        """The sinks that `open` has created, by endpoint name."""
        self.sources: dict[str, MessageSource] = {}
        """The sources that `open` has created, by endpoint name."""

    @classmethod
    def from_rig(cls, rig: Rig) -> Self:
        """Create a workload that reads or writes each `file` that a rig's `[workload]` table names.

        Args:
            rig: A USB rig. Relative paths are resolved against its directory.

        Returns:
            Pipes with a sink for each IN endpoint that has a `file`, and a source for each such OUT endpoint.
        """
        paths_by_endpoint = {
            endpoint_name: rig.path.parent / Path(endpoint_workload.file).expanduser()
            for endpoint_name, endpoint_workload in rig.workload.items()
            if endpoint_workload.file
        }
        in_endpoint_names = {endpoint.name for endpoint in rig.system.endpoints if endpoint.is_in}
        sink_paths = {
            endpoint_name: path
            for endpoint_name, path in paths_by_endpoint.items()
            if endpoint_name in in_endpoint_names
        }
        source_paths = {
            endpoint_name: path
            for endpoint_name, path in paths_by_endpoint.items()
            if endpoint_name not in in_endpoint_names
        }
        return cls(sink_paths, source_paths)

    @property
    @override
    def finite(self) -> bool:
        """Whether there are sources and no sinks, so that a run ends when all of the data has been sent."""
        return bool(self._source_contents) and not self._sink_targets

    @property
    @override
    def exhausted(self) -> bool:
        """Whether all data of every source has been sent. It is always False if there are sinks, or no sources."""
        return self.finite and all(source.exhausted for source in self.sources.values())

    @property
    def capture_paths(self) -> dict[str, Path]:
        """The file to which each IN endpoint's data is written, by name. Character devices are excluded."""
        sink_paths_by_endpoint = {
            endpoint_name: sink_target
            for endpoint_name, sink_target in self._sink_targets.items()
            if isinstance(sink_target, Path)
        }
        return {
            endpoint_name: path for endpoint_name, path in sink_paths_by_endpoint.items() if not path.is_char_device()
        }

    def validate(self, frame_budget: FrameBudget, rig_path: Path, output_mode: OutputMode, is_simulated: bool) -> None:
        """Check the sinks and sources against the bus and the file system. The backend calls this before a run.

        Args:
            frame_budget: The bus description. Each sink and source must name one of `frame_budget.endpoints`.
            rig_path: The path of the rig file, which is rejected as a capture file.
            output_mode: The policy for capture files. "new" rejects an existing file that is not empty, "replace"
                accepts it, and "discard" skips the checks of capture files.
            is_simulated: Whether the backend is a simulator. It affects only the error for an existing capture file.

        Raises:
            InputError: A sink or source has the wrong endpoint or type, an earlier run consumed a source, a file is
                unusable or shared by two endpoints, or a capture file exists and `output_mode` is "new".
        """
        for endpoint_name, sink_target in self._sink_targets.items():
            self._validate_sink(endpoint_name, sink_target, frame_budget.endpoints)
        for endpoint_name, source_content in self._source_contents.items():
            self._validate_source(endpoint_name, source_content, frame_budget.endpoints)
        self._validate_paths(rig_path, output_mode, is_simulated)

    def open(self, frame_budget: FrameBudget, output_mode: OutputMode, use_threads: bool, resources: ExitStack) -> None:
        """Open the sinks and sources, and store them in `self.sinks` and `self.sources`.

        The backend calls this at the start of a run.

        Args:
            frame_budget: The bus's endpoints and capacity. Each source reads ahead as many bytes as its endpoint can
                transfer in `_PREFETCH_WINDOWS` steps.
            output_mode: With "discard", the sinks drop all data. With "new" or "replace", they write it to their
                targets.
            use_threads: Whether each sink and source does its I/O on a background thread, as a real bus requires.
            resources: The `ExitStack` on which each sink and source is registered, to be closed at the end of the run.

        Raises:
            OSError: A capture file cannot be opened.
        """
        for endpoint in frame_budget.endpoints:
            endpoint_name = endpoint.name
            if endpoint_name in self._sink_targets:
                sink_target = _discard_data if output_mode == "discard" else self._sink_targets[endpoint_name]
                sink = (
                    QueuedSink(endpoint_name, sink_target, self._max_queue_bytes)
                    if use_threads
                    else Sink(endpoint_name, sink_target)
                )
                self.sinks[endpoint_name] = resources.enter_context(closing(sink))
            elif endpoint_name in self._source_contents:
                prefetch_bytes = (
                    _PREFETCH_WINDOWS * frame_budget.window_s * frame_budget.compute_max_bytes_per_s(endpoint)
                )
                source_class = QueuedMessageSource if use_threads else MessageSource
                source = source_class(endpoint, self._source_contents[endpoint_name], prefetch_bytes)
                self.sources[endpoint_name] = resources.enter_context(closing(source))

    def activate_sinks(self) -> None:
        """Truncate the capture files and start accepting data. The backend calls this once the devices have started."""
        for sink in self.sinks.values():
            sink.activate()

    def raise_if_sink_failed(self) -> None:
        """Raise `SinkFailed` if any sink has failed. This detects a failure even if the endpoint sends no more data.

        Raises:
            SinkFailed: A sink has failed.
        """
        for sink in self.sinks.values():
            sink.raise_if_failed()

    def has_pipe(self, endpoint_name: str) -> bool:
        """Return whether this workload has a sink or a source for an endpoint.

        Args:
            endpoint_name: The endpoint's name in the rig.

        Returns:
            True if the endpoint has a sink or a source.
        """
        return endpoint_name in self._sink_targets or endpoint_name in self._source_contents

    def _validate_sink(self, endpoint_name: str, sink_target: object, endpoints: list[Endpoint]) -> None:
        in_endpoint_names = [endpoint.name for endpoint in endpoints if endpoint.is_in]
        if endpoint_name not in in_endpoint_names:
            suggestion = format_suggestion(endpoint_name, in_endpoint_names)
            raise InputError(f'a sink needs an IN endpoint, and "{endpoint_name}" is not one; {suggestion}')
        if not isinstance(sink_target, Path) and not callable(sink_target):
            raise InputError(f'the sink of "{endpoint_name}" must be a file or callable')
        if iscoroutinefunction(sink_target):
            raise InputError(
                f'the sink of "{endpoint_name}" is async, and would never be awaited; pass a synchronous function'
            )

    def _validate_source(self, endpoint_name: str, source_content: object, endpoints: list[Endpoint]) -> None:
        out_endpoint_names = [endpoint.name for endpoint in endpoints if not endpoint.is_in]
        if endpoint_name not in out_endpoint_names:
            suggestion = format_suggestion(endpoint_name, out_endpoint_names)
            raise InputError(f'a source needs an OUT endpoint, and "{endpoint_name}" is not one; {suggestion}')
        if not isinstance(source_content, Path | Iterable):
            raise InputError(f'the source of "{endpoint_name}" must be a file or iterable')
        if isinstance(source_content, Iterator) and endpoint_name in self.sources:
            raise InputError(
                f'the source of "{endpoint_name}" was consumed by an earlier run; pass a list, or create new Pipes'
            )

    def _validate_paths(self, rig_path: Path, output_mode: OutputMode, is_simulated: bool) -> None:
        source_paths = [path for path in self._source_contents.values() if isinstance(path, Path)]
        sink_paths = [] if output_mode == "discard" else list(self.capture_paths.values())
        for path in source_paths:
            if path.is_dir() or not os.access(path, os.R_OK):
                raise InputError(f"{path}: No such file, or it cannot be read")
        for path in sink_paths:
            if [other_path.resolve() for other_path in source_paths + sink_paths].count(path.resolve()) > 1:
                raise InputError(f"{path} is the file of two endpoints")
            if path.resolve() == rig_path.resolve():
                raise InputError(f"{path} is the rig itself, and cannot be a capture file")
            if path.is_dir() or not path.parent.is_dir():
                raise InputError(f"{path} cannot be a capture file: it is a directory, or its directory is missing")
            if output_mode == "new" and path.is_file() and path.stat().st_size:
                raise OutputExistsError(path, is_simulated=is_simulated)


def _discard_data(data: bytes) -> None:
    pass


def _normalise_pipe(pipe: Any) -> Any:
    """Normalise a sink or source: wrap bytes in a list, convert a path-like to a `Path`, and leave others unchanged."""
    if isinstance(pipe, bytes | bytearray | memoryview):
        return [pipe]
    if isinstance(pipe, str | os.PathLike):
        return Path(pipe).expanduser()
    return pipe
