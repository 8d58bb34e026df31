"""The entry point of the shadow subprocess.

Standard input carries three pickles: the parent's `sys.path`, the agent's specification, and the run directory. The
parent closes it when the run ends. Standard output carries the messages in `hwctl.execution.shadow.messages`.
"""

import dataclasses
import os
import pickle
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import IO

from hwctl.core.config.rig import Rig
from hwctl.core.errors import HwctlError, InputError
from hwctl.core.factory import AgentFactory, AgentLike, create_agent_factories
from hwctl.core.results.metadata import SHADOW_FILE, STEPS_FILE, read_run_metadata
from hwctl.core.results.reader import get_step_record_type
from hwctl.core.support import codec, files, jsonl
from hwctl.core.support.parent_monitor import exit_with_parent
from hwctl.core.support.signals import install_termination_handlers
from hwctl.execution.replay import ReplayComparator
from hwctl.execution.shadow.messages import DisagreementMessage, FailureMessage, ReadyMessage, ShadowMessage
from hwctl.execution.shadow.process import CATCH_UP_TIMEOUT_S

_MAX_DISAGREEMENT_MESSAGES = 3
_SAVE_INTERVAL_S = 1.0
_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2


def main() -> None:
    """Run the shadow agent until the run ends, and report any HwctlError or OSError to the parent process."""
    install_termination_handlers()
    exit_with_parent(os.getppid(), partial(sleep, 2 * CATCH_UP_TIMEOUT_S))  # It first processes the remaining steps.
    with open(os.dup(_STDOUT_FD), "wb", buffering=0) as parent_pipe:  # noqa: PTH123
        os.dup2(_STDERR_FD, _STDOUT_FD)  # Keep the agent's own output out of the message stream.
        try:
            _run_shadow(parent_pipe)
        except (HwctlError, OSError) as error:
            _send_message(parent_pipe, FailureMessage(str(error), isinstance(error, InputError)))
        except KeyboardInterrupt, EOFError:  # The run has ended, or never started.
            pass


def _run_shadow(parent_pipe: IO[bytes]) -> None:
    """Build the shadow agent, and compare its actions with the run's steps as they are appended to `steps.jsonl`.

    The rig, agent and run directory are read from standard input. `parent_pipe` receives a `ReadyMessage`, and then the
    first `_MAX_DISAGREEMENT_MESSAGES` disagreements. While steps arrive, the result is saved to `shadow.json` every
    `_SAVE_INTERVAL_S`. It is saved again at the end.
    """
    sys.path[:] = pickle.load(sys.stdin.buffer)
    rig, agent_name, agent_spec, seed = pickle.load(sys.stdin.buffer)
    agent_factory = _create_shadow_factory(rig, agent_spec)
    comparator = ReplayComparator(agent_name, agent_factory.build(rig, seed), rig)
    _send_message(parent_pipe, ReadyMessage(list(agent_factory.options.__struct_fields__)))

    run_directory: Path = pickle.load(sys.stdin.buffer)
    run_id = read_run_metadata(run_directory).run_id
    run_ended = threading.Event()
    threading.Thread(target=_wait_for_run_end, args=(run_ended,), daemon=True).start()
    next_save_time_s = 0.0
    disagreement_message_count = 0
    try:
        for step_record in jsonl.read_lines(
            run_directory / STEPS_FILE, get_step_record_type(rig.domain), run_ended.is_set
        ):
            disagreement = comparator.compare_step(step_record)
            if disagreement and disagreement_message_count < _MAX_DISAGREEMENT_MESSAGES:
                disagreement_message_count += 1
                _send_message(parent_pipe, DisagreementMessage(disagreement))
            if monotonic() > next_save_time_s:
                _save_result(comparator, run_directory, run_id)
                next_save_time_s = monotonic() + _SAVE_INTERVAL_S
    finally:
        _save_result(comparator, run_directory, run_id)


def _create_shadow_factory(rig: Rig, agent_spec: AgentLike) -> AgentFactory:
    """Create the shadow agent's factory, ignoring any `agent.*` override that is not one of its options."""
    [default_factory] = create_agent_factories(dataclasses.replace(rig, agent_settings={}), [agent_spec])
    option_names = default_factory.options.__struct_fields__
    accepted_overrides = {key: value for key, value in rig.agent_settings.items() if key in option_names}
    [factory] = create_agent_factories(dataclasses.replace(rig, agent_settings=accepted_overrides), [agent_spec])
    return factory


def _save_result(comparator: ReplayComparator, run_directory: Path, run_id: str | None) -> None:
    # The shadow outlives a killed run, which another command may then replace.
    if read_run_metadata(run_directory).run_id == run_id:
        files.write_atomic(run_directory / SHADOW_FILE, codec.encode_pretty(comparator.build_result()))


def _wait_for_run_end(run_ended: threading.Event) -> None:
    """Set `run_ended` when standard input closes."""
    os.read(_STDIN_FD, 1)
    run_ended.set()


def _send_message(parent_pipe: IO[bytes], message: ShadowMessage) -> None:
    with suppress(BrokenPipeError):
        parent_pipe.write(codec.encode(message) + b"\n")


main()
