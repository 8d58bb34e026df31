"""The parent process's handle to a shadow agent's subprocess. It never blocks between the steps of a run."""

import dataclasses
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cloudpickle
import msgspec
import psutil
from msgspec.structs import asdict, replace

from hwctl.core.backend import Event
from hwctl.core.config.rig import Rig
from hwctl.core.errors import InputError
from hwctl.core.factory import AgentLike, get_spec_name
from hwctl.core.results.action_diff import ReplayResult
from hwctl.core.results.metadata import SHADOW_FILE
from hwctl.core.results.reader import read_shadow_result
from hwctl.core.support import codec, files
from hwctl.execution.shadow.messages import DisagreementMessage, FailureMessage, ReadyMessage, ShadowMessage

LOAD_TIMEOUT_S = 30.0
"""The time that a run waits for its shadow to load, so that invalid input is reported before hardware is used."""
CATCH_UP_TIMEOUT_S = 10.0
"""The time that the shadow gets to process the remaining steps after the run has ended."""
_SHUTDOWN_TIMEOUT_S = 2.0
_LOWEST_PRIORITY = getattr(psutil, "IDLE_PRIORITY_CLASS", 19)
"""The idle priority class on Windows, and the highest nice value elsewhere."""


class ShadowProcess:
    """A handle to the subprocess that runs a shadow agent. The constructor starts it, and `close` stops it.

    A shadow agent receives the observations of a live run. Its actions are compared with the run's, but never applied.

    Args:
        rig: The run's rig.
        agent: The shadow agent.
        seed: The run's seed.
        on_event: A callback that receives the shadow's first disagreements and its failure, on a background thread.

    Raises:
        InputError: `agent` or `rig` cannot be pickled.
    """

    def __init__(self, rig: Rig, agent: AgentLike, seed: int, on_event: Callable[[Event], None] | None) -> None:
        self.option_names: list[str] = []
        """The names of the options that the shadow agent accepts. Empty until the agent has loaded."""
        self._agent_name = get_spec_name(agent)
        self._on_event = on_event or (lambda event: None)
        self._failure: FailureMessage | None = None
        self._run_directory: Path | None = None
        self._load_finished = threading.Event()
        try:
            pickled_agent_spec = cloudpickle.dumps(
                (dataclasses.replace(rig, backend_options={}), self._agent_name, agent, seed)
            )
        except Exception as error:
            raise InputError(f"the shadow {self._agent_name} cannot be pickled for its subprocess: {error}") from None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __package__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"},
            start_new_session=True,
        )
        self._reader_thread = threading.Thread(target=self._read_messages, name="hwctl-shadow", daemon=True)
        self._reader_thread.start()
        self._send_bytes(cloudpickle.dumps(sys.path) + pickled_agent_spec)

    def wait_until_loaded(self) -> None:
        """Wait up to LOAD_TIMEOUT_S for the agent to load, and then give the subprocess the lowest priority.

        Raises:
            InputError: The shadow agent, its options or its checkpoint is invalid.
        """
        self._load_finished.wait(LOAD_TIMEOUT_S)
        if self._failure and self._failure.is_input_error:
            raise InputError(self._failure.error)
        with suppress(psutil.Error):
            psutil.Process(self._process.pid).nice(_LOWEST_PRIORITY)

    def send_run_directory(self, run_directory: Path) -> None:
        """Make the subprocess start reading steps from `run_directory`."""
        self._run_directory = run_directory.absolute()
        self._send_bytes(cloudpickle.dumps(self._run_directory))

    def close(self) -> None:
        """Stop the subprocess. If it was sent a run directory, write its final result and any error there."""
        exit_error_message = self._stop_process()
        if self._run_directory:
            replay_result = read_shadow_result(self._run_directory) or ReplayResult(self._agent_name)
            replay_result = replace(replay_result, error=self._failure.error if self._failure else exit_error_message)
            files.write_atomic(self._run_directory / SHADOW_FILE, codec.encode_pretty(replay_result))

    def _stop_process(self) -> str | None:
        """Stop the subprocess. If it was sent a run directory, it first gets up to CATCH_UP_TIMEOUT_S to finish.

        Returns:
            An error message, or None if the subprocess exited normally.
        """
        assert self._process.stdin
        error_message = None
        try:
            with suppress(OSError):
                self._process.stdin.close()
            exit_status = self._process.wait(CATCH_UP_TIMEOUT_S if self._run_directory else 0)
            if exit_status:
                error_message = f"its process exited with status {exit_status}"
        except subprocess.TimeoutExpired:
            error_message = (
                f"it had not caught up {CATCH_UP_TIMEOUT_S:g} s after the run ended; "
                "use `hwctl replay` to compare every step"
            )
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_TIMEOUT_S)
        finally:
            self._process.kill()
            self._process.wait()
            self._reader_thread.join(_SHUTDOWN_TIMEOUT_S)
        return error_message

    def _send_bytes(self, payload: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError):  # The subprocess has exited, which `close` reports.
            self._process.stdin.write(payload)
            self._process.stdin.flush()

    def _read_messages(self) -> None:
        """Handle the subprocess's messages until EOF. The first message, or EOF, unblocks `wait_until_loaded`."""
        assert self._process.stdout
        decoder = msgspec.json.Decoder(ShadowMessage)
        with self._process.stdout as message_stream:
            for line in message_stream:
                self._handle_message(decoder.decode(line))
                self._load_finished.set()
        self._load_finished.set()

    def _handle_message(self, message: ShadowMessage) -> None:
        match message:
            case ReadyMessage():
                self.option_names = message.option_names
            case DisagreementMessage(disagreement=disagreement):
                details = {key: value for key, value in asdict(disagreement).items() if key not in ("time_s", "size")}
                self._on_event(Event(disagreement.time_s, "the shadow disagrees", details))
            case FailureMessage():
                self._failure = message
                if not message.is_input_error:
                    self._on_event(Event(0.0, "the shadow has failed", {"cause": message.error}))
