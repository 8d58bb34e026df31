"""The exceptions that hwctl reports to users, and helpers that build their messages."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import override

_MAX_COMPARED_NAMES = 1000
_MAX_LISTED_NAMES = 12


class HwctlError(Exception):
    """The base class of hwctl's errors. The command line prints the message without a traceback."""

    exit_status = 1
    """The exit status of a command that fails with this error."""


class InputError(HwctlError, ValueError):
    """The error raised for an invalid file, option or name from the user."""

    exit_status = 2
    """The exit status of a command that fails with this error."""


class FileError(InputError):
    """An error for invalid content in a file. Its message is "PATH: REASON", and both parts are also attributes."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    @override
    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class OutputExistsError(InputError):
    """The error raised when writing an output would overwrite an existing file.

    Args:
        path: The existing file.
        force_option: The option that the message suggests for overwriting the file, such as `--force`.
        is_simulated: Whether the new content comes from a simulator. If true, the message warns that simulated data
            would replace the file.
    """

    def __init__(self, path: Path, force_option: str = "--force", is_simulated: bool = False) -> None:
        super().__init__(path, force_option, is_simulated)
        self.path = path
        self.force_option = force_option
        self.is_simulated = is_simulated

    def __str__(self) -> str:
        message = f"{self.path} exists; choose another file, or use {self.force_option} to replace it"
        return f"{message} with simulated data" if self.is_simulated else message


class FaultsUnsupported(InputError):
    """The error raised when a fault is injected into a backend that does not support fault injection."""


class ActionError(HwctlError, ValueError):
    """The error raised for an agent's action that is malformed, or that the system cannot execute."""


class AgentError(HwctlError):
    """A failure in an agent. If the agent raised an exception, that exception is the `__cause__`."""


class BackendError(HwctlError):
    """The error raised when a backend cannot reach or control its system."""


@contextmanager
def collect_errors(error_messages: list[str]) -> Iterator[None]:
    """Suppress any HwctlError from the block, and append the lines of its message to `error_messages`."""
    try:
        yield
    except HwctlError as error:
        error_messages.extend(str(error).splitlines())


def check_known(location: object, noun: str, name: str, known_names: Collection[str]) -> None:
    """Raise InputError if `name` is not in `known_names`. The message starts `LOCATION: unknown NOUN "NAME"`."""
    if name not in known_names:
        raise InputError(f'{location}: unknown {noun} "{name}"; {format_suggestion(name, known_names)}')


def check_unique(noun: str, located_names: Iterable[tuple[str, str]], hint: str = "") -> None:
    """Check that no name occurs twice.

    Args:
        noun: The term for a name in the error message, such as "id".
        located_names: Pairs of a location, such as "nodes.csv row 2", and the name at that location.
        hint: Advice to append to the error message.

    Raises:
        InputError: If a name occurs twice.
    """
    first_locations: dict[str, str] = {}
    for location, name in located_names:
        if name in first_locations:
            message = f'{location}: duplicate {noun} "{name}", first given at {first_locations[name]}'
            raise InputError(f"{message}; {hint}" if hint else message)
        first_locations[name] = location


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a hint to append to an error message about the unknown `name`.

    - If one of the first 1,000 `known_names` is similar to `name`, the hint is `did you mean "NAME"?`.
    - If `known_names` is empty, the hint is "none is expected here".
    - Otherwise, the hint lists the first 12 of `known_names`.
    """
    candidate_names = list(known_names)
    names_by_lowercase = {
        candidate_name.lower(): candidate_name for candidate_name in candidate_names[:_MAX_COMPARED_NAMES]
    }
    if close_matches := get_close_matches(name.lower(), names_by_lowercase, n=1):
        return f'did you mean "{names_by_lowercase[close_matches[0]]}"?'
    if not candidate_names:
        return "none is expected here"
    names_text = ", ".join(candidate_names[:_MAX_LISTED_NAMES])
    if len(candidate_names) > _MAX_LISTED_NAMES:
        names_text += ", ..."
    return f"expected one of {names_text}"
