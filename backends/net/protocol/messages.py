"""The messages between clients, controllers and daemons, and their encoding.

A connection starts with a handshake frame, which has the same format in every protocol version. Each later frame is a
MessagePack pair of a sequence number and a list of messages. Sequence numbers start at 0 on each connection.
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, Literal

import msgspec

from hwctl.backends.net.protocol.errors import NodeLost, Overloaded, TaskError

PROTOCOL_VERSION = 2
MAX_PAYLOAD_BYTES = 32_000_000
MAX_FRAME_BYTES = MAX_PAYLOAD_BYTES + 1_000_000
BATCH_BYTES = 64_000
"""The size at which a batch of messages is complete, and is sent as one frame."""
TASK_OVERHEAD_BYTES = 400
"""The approximate memory that a queued task uses in addition to its payload."""
MAX_ERROR_LENGTH = 2000
"""The number of characters to which an error message is truncated."""
_MESSAGE_OVERHEAD_BYTES = 100
NodeState = Literal["ready", "loading", "draining"]


class RetryStatus(IntEnum):
    """The conditions under which a failed task may be retried."""

    FINAL = 0
    """The task must not be retried."""
    NOT_EXECUTED = 1
    """The task was not executed, so it can be sent to another node without consuming a retry."""
    POSSIBLY_EXECUTED = 2
    """The task may have been executed, so another attempt consumes a retry."""


class _Message(msgspec.Struct, array_like=True, tag=True, frozen=True, gc=False):
    pass


class Ping(_Message, frozen=True, gc=False):
    """A request that the daemon answers with a `Pong`, so that the sender can measure the round-trip time."""

    sent_s: float | None = None
    """The time on the sender's clock."""


class Pong(_Message, frozen=True, gc=False):
    """A daemon's heartbeat, which reports its state and its handlers.

    A daemon sends a `Pong` in reply to each `Ping`. It also sends one periodically without a request, because on a slow
    link a ping can be delayed behind queued tasks.
    """

    state: NodeState
    handlers: dict[str, float | None]
    """The mean recent service time in seconds by handler name, or None if it has not been measured."""
    sent_s: float | None = None
    """The `sent_s` of the ping, or None in a periodic heartbeat."""
    failing_handlers: tuple[str, ...] = ()
    """The handlers that raise repeatedly. They should receive only tasks that no other node can accept."""

    def can_serve(self, handler: str | None) -> bool:
        """Return whether the daemon is ready and has `handler`, and that handler is not in `failing_handlers`."""
        return self.state == "ready" and handler in self.handlers and handler not in self.failing_handlers


class LargeFrameNotice(_Message, tag="Expect", frozen=True, gc=False):
    """A notice that the next frame is large, so that the client extends its heartbeat timeout during the transfer."""

    size_bytes: int


class Close(_Message, tag="Bye", frozen=True, gc=False):
    """A notice that the server ignores all further frames on this connection."""

    reason: str


class Task(_Message, frozen=True, gc=False):
    """A request to call the handler named `handler` with `payload`."""

    id: int
    handler: str
    payload: bytes
    retries: int = 0
    """The number of times that the task may be executed again."""
    accept_if_not_ready: bool = False
    """Whether the receiver must accept the task even while it is loading or the handler is failing."""
    target: str = ""
    """In a mesh, the device that is to execute the task."""
    hops: int = 0
    """In a mesh, the number of links that the task has crossed."""


class Cancel(_Message, frozen=True, gc=False):
    """A request to cancel the task `id`. The task still receives exactly one response."""

    id: int


class Gossip(_Message, frozen=True, gc=False):
    """A message in which a node shares state with a peer. It gets no response. The domain defines `payload`."""

    payload: bytes


class Probe(_Message, frozen=True, gc=False):
    """A request that is timed to measure a link's delay or throughput. The receiver sends an empty `Result` at once."""

    id: int
    payload: bytes = b""


class Command(_Message, frozen=True, gc=False):
    """A controller's request to a daemon, such as to install a plan or send a report. The domain defines `payload`."""

    id: int
    payload: bytes


class Result(_Message, frozen=True, gc=False):
    """The response to a successful request. `id` is the request's id."""

    id: int
    payload: bytes
    processing_s: float = 0.0
    """The time that a forwarded task spent at the peer. The rest of the round-trip time is link delay."""


class Failure(_Message, frozen=True, gc=False):
    """The response to a failed request. `id` is the request's id."""

    id: int
    error_type: str
    """The name of `TaskError` or of one of its subclasses."""
    message: str
    retry_status: RetryStatus = RetryStatus.FINAL


Request = Ping | Task | Cancel | Command | Gossip | Probe
"""A message from the client end of a connection."""
Response = Result | Failure
"""The outcome of a task, command or probe."""
Reply = Pong | LargeFrameNotice | Close | Response
"""A message from the server end of a connection."""


def _convert_numpy_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it contains a value of type {type(value).__name__}")
    return value.tolist()


encode = msgspec.msgpack.Encoder(enc_hook=_convert_numpy_value).encode
decode = msgspec.msgpack.Decoder().decode
decode_requests = msgspec.msgpack.Decoder(tuple[int, list[Request]]).decode
decode_replies = msgspec.msgpack.Decoder(tuple[int, list[Reply]]).decode
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""The exceptions that decoding a malformed message can raise."""


def encode_handshake() -> bytes:
    """Return the first frame of a connection, which states `PROTOCOL_VERSION`."""
    return b"hwctl protocol %d" % PROTOCOL_VERSION


def parse_handshake(frame: bytes | memoryview) -> int | None:
    """Return the protocol version that `frame` states, or None if `frame` is not a handshake."""
    match = re.fullmatch(rb"hwctl protocol (\d{1,9})", frame)
    return int(match[1]) if match else None


def make_failure(
    request_id: int, error_class: type[TaskError], message: str, retry_status: RetryStatus = RetryStatus.FINAL
) -> Failure:
    """Return a `Failure` response for a request. The message is truncated to `MAX_ERROR_LENGTH` characters."""
    encodable_message = message[:MAX_ERROR_LENGTH].encode(errors="replace").decode()
    return Failure(request_id, error_class.__name__, encodable_message, retry_status)


def mark_possibly_executed(failure: Failure) -> Failure:
    """Return `failure`, converted if necessary to show that an earlier attempt may have executed the task.

    The error type `Overloaded` and the retry status `NOT_EXECUTED` both mean that a task never ran. A failure with
    either one is converted to a `NodeLost` failure. Its retry status becomes `POSSIBLY_EXECUTED` unless it was `FINAL`.
    Any other failure is returned unchanged.
    """
    if failure.error_type != Overloaded.__name__ and failure.retry_status != RetryStatus.NOT_EXECUTED:
        return failure
    retry_status = RetryStatus.FINAL if failure.retry_status == RetryStatus.FINAL else RetryStatus.POSSIBLY_EXECUTED
    error_message = f"the task's first node was lost, and the retry failed: {failure.message}"
    return Failure(failure.id, NodeLost.__name__, error_message, retry_status)


def encode_payload(value: Any, description: str) -> bytes:
    """Encode a user's payload or result. Daemons forward it without decoding it.

    Args:
        value: The value to encode. A NumPy value is converted with `tolist`.
        description: The name of the value in error messages, such as "payload".

    Returns:
        The MessagePack encoding of `value`.

    Raises:
        TypeError: `value` is not serialisable.
        ValueError: The encoding exceeds `MAX_PAYLOAD_BYTES`.
    """
    try:
        payload = encode(value)
    except TypeError as error:
        raise TypeError(
            f"the {description} must be serialisable data, such as bytes, strings, numbers, lists or dicts: {error}"
        ) from None
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"the {description} is {len(payload):,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,}")
    return payload


def iter_batches(messages: list[Any]) -> Iterator[tuple[list[Any], int]]:
    """Split `messages` into batches of about `BATCH_BYTES`, and yield each batch with its approximate size."""
    # Small messages share a frame, because encryption and system calls have a fixed cost per frame.
    start_index = 0
    batch_size_bytes = 0
    for end_index, message in enumerate(messages, 1):
        content = getattr(message, "payload", None) or getattr(message, "message", "")
        batch_size_bytes += _MESSAGE_OVERHEAD_BYTES + len(content)
        if batch_size_bytes >= BATCH_BYTES or end_index == len(messages):
            yield messages[start_index:end_index], batch_size_bytes
            start_index = end_index
            batch_size_bytes = 0
