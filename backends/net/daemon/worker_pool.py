"""The worker processes of a daemon. A worker that hangs or dies fails only the task that it was executing."""

import logging
import math
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import zmq

from hwctl.backends.net.config import normalise_handlers
from hwctl.backends.net.daemon.node import Node
from hwctl.backends.net.daemon.task_queue import Job
from hwctl.backends.net.daemon.worker import HEADER_BYTES, encode_frame
from hwctl.backends.net.protocol import messages
from hwctl.backends.net.protocol.errors import HandlerError, TaskError, TaskTimeout, WorkerDied
from hwctl.backends.net.protocol.messages import RetryStatus
from hwctl.core.errors import FileError

log = logging.getLogger(__name__)
LOAD_TIMEOUT_S = 600.0
"""The time that a new worker has to load the handlers."""
MIN_RESTART_DELAY_S = 0.5
"""The delay before the second consecutive restart of a crashed worker. It then doubles, until a task finishes."""
MAX_RESTART_DELAY_S = 30.0
# Prefetching sends further tasks to a busy worker. It applies only after a handler that is fast and has small results.
_PREFETCH_MAX_TASKS = 64
_PREFETCH_MAX_BYTES = 64_000
_PREFETCH_MAX_SERVICE_S = 0.005
_EXTERNAL_KILL_SIGNALS = (signal.SIGKILL, signal.SIGTERM)
_WORKER_MODULE = "hwctl.backends.net.daemon.worker"
_READ_BUFFER = memoryview(bytearray(128 * 1024))
"""The buffer for `recv_into`. `recv` would allocate and shrink a buffer on each call, which fragments the heap."""
_POLLIN = int(zmq.POLLIN)
_POLLOUT = int(zmq.POLLOUT)


class _WorkerProcess:
    """The daemon's handle to one worker process, which holds a non-blocking socket and the worker's unfinished jobs."""

    def __init__(self, poller: zmq.Poller, working_directory: Path, node_id: str, now_s: float) -> None:
        self.jobs: deque[Job] = deque()
        """The running job, followed by the prefetched jobs."""
        self.is_ready = False
        self.busy_since_s = now_s
        """The start time of the running job or, until the worker is ready, of the process."""
        self.send_buffer = bytearray()
        self._receive_buffer = bytearray()
        self._poller = poller
        self._is_write_blocked = False
        self._socket, child_socket = socket.socketpair()
        # The worker is killed when the write end of this pipe closes.
        liveness_read_fd, self._liveness_write_fd = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", _WORKER_MODULE, str(child_socket.fileno()), str(liveness_read_fd)],
            pass_fds=(child_socket.fileno(), liveness_read_fd),
            stdin=subprocess.DEVNULL,
            cwd=working_directory,
            env=os.environ | {"HWCTL_NODE": node_id},
            start_new_session=True,
        )
        child_socket.close()
        os.close(liveness_read_fd)
        self._socket.setblocking(False)
        self.fd = self._socket.fileno()
        poller.register(self.fd, _POLLIN)

    def flush(self) -> None:
        """Send as much of `send_buffer` as possible without blocking.

        If data remains, register for `POLLOUT`, so that the poll returns when the socket can accept more.
        """
        with suppress(BlockingIOError, ConnectionError):  # `read_responses` detects a dead process.
            sent_byte_count = self._socket.send(self.send_buffer)
            del self.send_buffer[:sent_byte_count]
        is_write_blocked = bool(self.send_buffer)
        if is_write_blocked != self._is_write_blocked:
            self._is_write_blocked = is_write_blocked
            self._poller.register(self.fd, _POLLIN | _POLLOUT if is_write_blocked else _POLLIN)

    def read_responses(self) -> Iterator[tuple[str | None, bytes]]:
        """Read from the worker's socket without blocking, and decode the complete frames.

        Yields:
            An (error message or None, encoded result) pair for each frame.

        Raises:
            ConnectionError: The worker has exited.
        """
        try:
            received_byte_count = self._socket.recv_into(_READ_BUFFER)
        except BlockingIOError:
            return
        if not received_byte_count:
            raise ConnectionError
        receive_buffer = self._receive_buffer
        receive_buffer += _READ_BUFFER[:received_byte_count]
        while True:
            frame_end_offset = HEADER_BYTES + int.from_bytes(receive_buffer[:HEADER_BYTES])
            if len(receive_buffer) < frame_end_offset:
                return
            yield messages.decode(receive_buffer[HEADER_BYTES:frame_end_offset])
            del receive_buffer[:frame_end_offset]

    def kill(self) -> int:
        """Kill the worker's process group, and close its socket. Return the worker's exit code."""
        self._poller.unregister(self.fd)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return_code = self._process.wait()
        self._socket.close()
        os.close(self._liveness_write_fd)
        return return_code


class WorkerPool:
    """The worker processes that execute a node's queued jobs. A worker that dies or times out is replaced.

    Args:
        node: The node that supplies the jobs and receives their results.
        poller: The poller with which to register the workers' sockets.
        config_path: The daemon's config file, which is named in the error if the handlers cannot be loaded.
        directory: The working directory of the workers.
    """

    def __init__(self, node: Node, poller: zmq.Poller, config_path: Path, directory: Path) -> None:
        self._node = node
        self._poller = poller
        self._config_path = config_path
        self._directory = directory
        self._handlers = normalise_handlers(node.config.handlers)
        self._workers: list[_WorkerProcess] = []
        self._restart_due_s = 0.0
        self._restart_delay_s = 0.0
        self._has_loaded_handlers = False
        # With several workers, a prefetched task could wait behind a slow one while another worker is idle.
        self._max_jobs_per_worker = _PREFETCH_MAX_TASKS if node.config.workers == 1 else 1
        self._fast_handler_names: set[str] = set()
        """The handlers whose last task was within the prefetch limits. Only their tasks are followed by a prefetch."""

    def process_events(self, ready_sockets: Mapping[object, int], now_s: float) -> None:
        """Pass the workers' responses to the node, remove dead or timed-out workers, and start missing workers.

        No worker is started during the restart delay, or while the node is draining.
        """
        for worker in self._workers.copy():
            try:
                if worker.fd in ready_sockets:
                    self._handle_responses(worker, now_s)
            except ConnectionError:
                self._remove_worker(worker, WorkerDied, None, now_s)
                continue
            busy_s = now_s - worker.busy_since_s
            if not worker.is_ready and worker in self._workers and busy_s > LOAD_TIMEOUT_S:
                self._remove_worker(worker, WorkerDied, f"the handlers did not load within {LOAD_TIMEOUT_S:g} s", now_s)
            elif worker.jobs and busy_s > self._get_timeout_s(worker):
                reason = f"no response within timeout_s = {self._get_timeout_s(worker):g} s"
                self._remove_worker(worker, TaskTimeout, reason, now_s)
        config = self._node.config
        while len(self._workers) < config.workers and now_s >= self._restart_due_s and self._node.state != "draining":
            worker = _WorkerProcess(self._poller, self._directory, config.id, now_s)
            self._workers.append(worker)
            worker.send_buffer += encode_frame(self._handlers)

    def dispatch_jobs(self, now_s: float) -> float:
        """Send waiting jobs to the ready workers.

        Returns:
            The earliest monotonic time at which a running job will time out, or infinity if no job is running.
        """
        next_deadline_s = math.inf
        for worker in self._workers:
            while worker.is_ready and (not worker.jobs or self._can_prefetch(worker)):
                job = self._node.task_queue.pop_next_job()
                if job is None:
                    break
                if not worker.jobs:
                    worker.busy_since_s = now_s
                worker.jobs.append(job)
                worker.send_buffer += encode_frame((job.task.handler, job.task.payload))
            if worker.send_buffer:
                worker.flush()
            if worker.jobs:
                next_deadline_s = min(next_deadline_s, worker.busy_since_s + self._get_timeout_s(worker))
        return next_deadline_s

    def close(self) -> None:
        """Kill all workers."""
        while self._workers:
            self._workers.pop().kill()

    def _can_prefetch(self, worker: _WorkerProcess) -> bool:
        has_capacity = len(worker.jobs) < self._max_jobs_per_worker and len(worker.send_buffer) < _PREFETCH_MAX_BYTES
        return has_capacity and worker.jobs[-1].task.handler in self._fast_handler_names

    def _get_timeout_s(self, worker: _WorkerProcess) -> float:
        running_job = worker.jobs[0]
        return self._handlers[running_job.task.handler].timeout_s

    def _handle_responses(self, worker: _WorkerProcess, now_s: float) -> None:
        responses = list(worker.read_responses())
        for error_message, encoded_result in responses:
            if not worker.is_ready:
                self._handle_load_response(worker, error_message, now_s)
                continue
            job = worker.jobs.popleft()
            # Responses that arrive together are assumed to have had equal service times.
            service_s = (now_s - worker.busy_since_s) / len(responses)
            if len(encoded_result) < _PREFETCH_MAX_BYTES and service_s < _PREFETCH_MAX_SERVICE_S:
                self._fast_handler_names.add(job.task.handler)
            else:
                self._fast_handler_names.discard(job.task.handler)
            self._restart_delay_s = 0.0
            if error_message is None:
                self._node.on_task_finished(job, messages.Result(job.task.id, encoded_result), service_s, now_s)
            else:
                self._node.on_task_finished(job, self._make_failure(job, HandlerError, error_message), None, now_s)
        if responses:
            worker.busy_since_s = now_s

    def _handle_load_response(self, worker: _WorkerProcess, error_message: str | None, now_s: float) -> None:
        if error_message is not None:
            self._remove_worker(worker, WorkerDied, error_message, now_s)
            return
        log.info("a worker is ready, after %.1f s", now_s - worker.busy_since_s)
        worker.is_ready = True
        self._has_loaded_handlers = True
        self._node.on_workers_changed(True, now_s)

    def _remove_worker(
        self, worker: _WorkerProcess, error_class: type[TaskError], reason: str | None, now_s: float
    ) -> None:
        """Kill a worker, schedule its replacement, fail its running job and requeue its prefetched jobs.

        The jobs that remain in the node's queue also fail if all of these conditions hold:

        - The worker had not finished loading the handlers.
        - The worker was not killed by an external SIGKILL or SIGTERM.
        - No other worker is ready.

        Args:
            worker: The worker to remove.
            error_class: The error with which to fail the running job.
            reason: The error message for the failed jobs. Pass None if the process has already exited, to derive the
                message from its exit code.
            now_s: The current monotonic time, in seconds.

        Raises:
            FileError: No worker has ever loaded the handlers, and this one was not killed externally.
        """
        self._workers.remove(worker)
        return_code = worker.kill()
        # A task that crashed its worker would also crash the next, so only an external kill allows a retry.
        was_killed_externally = reason is None and -return_code in _EXTERNAL_KILL_SIGNALS
        retry_status = RetryStatus.POSSIBLY_EXECUTED if was_killed_externally else RetryStatus.FINAL
        reason = reason or f"the worker died ({_describe_return_code(return_code)})"
        if not self._has_loaded_handlers and not was_killed_externally:
            raise FileError(self._config_path, f"handlers: {reason}")

        log.warning("replacing a worker in %g s: %s", self._restart_delay_s, reason)
        self._restart_due_s = now_s + self._restart_delay_s
        if error_class is not TaskTimeout:
            self._restart_delay_s = min(max(2 * self._restart_delay_s, MIN_RESTART_DELAY_S), MAX_RESTART_DELAY_S)

        node = self._node
        running_job = worker.jobs.popleft() if worker.jobs else None
        node.task_queue.waiting.extendleft(reversed(worker.jobs))
        worker.jobs.clear()
        is_any_worker_ready = any(other_worker.is_ready for other_worker in self._workers)
        node.on_workers_changed(is_any_worker_ready, now_s)
        if running_job:
            failure = self._make_failure(running_job, error_class, reason, retry_status)
            node.on_task_finished(running_job, failure, None, now_s)
        if not was_killed_externally and not worker.is_ready and not is_any_worker_ready:
            # No other node can execute the jobs that are still queued, and the next worker may also fail to load.
            for job in node.task_queue.pop_matching_jobs(lambda job: True):
                node.on_task_finished(job, self._make_failure(job, error_class, reason), None, now_s)

    def _make_failure(
        self, job: Job, error_class: type[TaskError], reason: str, retry_status: RetryStatus = RetryStatus.FINAL
    ) -> messages.Failure:
        error_message = f'"{job.task.handler}" on node "{self._node.config.id}": {reason}'
        return messages.make_failure(job.task.id, error_class, error_message, retry_status)


def _describe_return_code(return_code: int) -> str:
    if return_code >= 0:
        return f"exit status {return_code}"
    return f"signal {-return_code}, {signal.strsignal(-return_code)}"
