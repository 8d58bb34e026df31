"""The result type of the checks that `hwctl doctor` runs."""

from typing import Literal

from msgspec import Struct


class Diagnostic(Struct, frozen=True):
    """The result of one check by `hwctl doctor`."""

    subject: str
    """The component that was checked, such as "packages" or "backend zmq"."""
    verdict: Literal["ok", "lacking", "problem"]
    """The severity. "lacking" is a warning: an optional component is missing, and the rig does not need it."""
    detail: str
    """A description of the result. For a failed check, it usually includes the fix."""
