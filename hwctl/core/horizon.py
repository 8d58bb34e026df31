"""The length of a run, and the parsing of durations."""

import re
from typing import Annotated

from msgspec import Meta

from hwctl.core.errors import InputError
from hwctl.core.options import Options, PositiveSeconds

_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = rf"(?P<amount>\d+\.?\d*|\.\d+) *(?P<unit>{'|'.join(_SECONDS_PER_UNIT)})?"


class Horizon(Options, frozen=True, omit_defaults=True):
    """The length of a run, as a number of steps or as a duration. With neither, the run has no limit.

    Args:
        steps: The number of steps after which the run ends, at least 1. The default of None sets no step limit.
        duration_s: The time after which the run ends, in seconds on the backend's clock. The default of None sets no
            time limit.

    Raises:
        ValueError: If both `steps` and `duration_s` are given.
    """

    steps: Annotated[int, Meta(ge=1, description="an integer, at least 1")] | None = None
    """The number of steps after which the run ends."""
    duration_s: PositiveSeconds | None = None
    """The time in seconds on the backend's clock after which the run ends."""

    def __post_init__(self) -> None:
        if self.steps and self.duration_s:
            raise ValueError("specify a number of steps or a duration, not both")

    def compute_progress(self, steps: int, time_s: float) -> float:
        """Compute the completed fraction of a run.

        Args:
            steps: The number of completed steps.
            time_s: The time since the start of the run, in seconds on the backend's clock.

        Returns:
            A fraction that reaches 1 when the run must end, and stays 0 if the run has no limit.
        """
        if self.duration_s:
            return min(time_s / self.duration_s * (1 + 1e-12), 1)  # the factor absorbs rounding errors in `time_s`
        return steps / self.steps if self.steps else 0


def parse_duration(duration: str | float) -> float:
    """Convert a `duration` such as 90, "90s", "1.5m" or "2h" to seconds, or raise InputError for malformed text."""
    if not isinstance(duration, str):
        return duration
    if match := re.fullmatch(_DURATION_PATTERN, duration.strip().lower()):
        return float(match["amount"]) * _SECONDS_PER_UNIT[match["unit"] or "s"]
    raise InputError(f'the duration is "{duration}"; expected a number with ms, s, m, h or d, such as 90s, or forever')
