"""The exceptions that the future of a failed task raises."""

from hwctl.core.errors import HwctlError


class TaskError(HwctlError):
    """The base class of the errors that the future of a failed task raises."""


class HandlerError(TaskError):
    """An error for a task whose handler raised an exception, returned an invalid result or exists on no node."""


class TaskTimeout(TaskError):
    """An error for a task that exceeded its own `timeout_s` or the `timeout_s` of its handler.

    If the handler's timeout expired, the daemon replaces the worker process. The task may have been executed.
    """


class WorkerDied(TaskError):
    """An error for a task whose worker process terminated, or failed to load the handlers.

    The task may have been executed.
    """


class Overloaded(TaskError):
    """An error for a task that was rejected because of overload, and was therefore not executed.

    There are three causes:

    - The controller's plan sheds load.
    - A node's queue has reached its `max_wait_s` or `max_queue_bytes` limit.
    - Too many tasks are outstanding on a connection, so its flow control window is full.
    """


class NodeLost(TaskError):
    """An error for a task that no node accepted, or whose node disconnected when the task had no retries left.

    The task may have been executed. `Client` also raises this error if it cannot connect to any node.
    """


class Cancelled(TaskError):
    """The error type in the protocol's response to a cancelled task. The user's future raises `CancelledError`."""


ERRORS_BY_NAME = {error_class.__name__: error_class for error_class in TaskError.__subclasses__()}
