"""The messages from a shadow process to its parent, each sent as one line of JSON."""

from msgspec import Struct, field

from hwctl.core.results.action_diff import Disagreement


class ReadyMessage(Struct, frozen=True, tag="Ready"):
    """The notification that the shadow agent has been built."""

    option_names: list[str] = field(name="options")
    """The names of the options that the shadow agent accepts."""


class DisagreementMessage(Struct, frozen=True, tag="Disagrees"):
    """The notification that the shadow agent's action differed from the applied action."""

    disagreement: Disagreement = field(name="at")


class FailureMessage(Struct, frozen=True, tag="Failed"):
    """The notification that the shadow process is exiting because of an error."""

    error: str
    is_input_error: bool = field(name="bad_input")
    """Whether the error is an InputError, such as an unknown agent name."""


ShadowMessage = ReadyMessage | DisagreementMessage | FailureMessage
