"""Limits on the length of training, in steps or in wall-clock time."""

from time import monotonic
from typing import override

from hwctl.core.errors import InputError


class Budget:
    """A training limit, as a number of steps or as wall-clock time since construction.

    Args:
        steps: The number of environment steps to train for. With the default of None, `seconds` is the limit.
        seconds: The wall-clock time to train for, in seconds. It is ignored unless `steps` is None.

    Raises:
        InputError: If `steps` is given and is not positive, or if `steps` is None and `seconds` is not positive.
    """

    def __init__(self, steps: int | None = None, seconds: float = 0) -> None:
        active_limit = seconds if steps is None else steps
        if not active_limit > 0:
            raise InputError(f"a Budget needs positive steps or seconds; got steps={steps} and seconds={seconds}")
        self.steps = steps
        """The step limit, or None if the budget is a time."""
        self.seconds = seconds
        """The time limit in seconds, which applies if `steps` is None."""
        self.spent_steps = 0
        """The number of steps so far. The caller of the training algorithm increments it after each round."""
        self._started_s = monotonic()

    @property
    def spent_s(self) -> float:
        """The seconds elapsed since the budget was created."""
        return monotonic() - self._started_s

    @property
    def fraction(self) -> float:
        """The spent fraction of the budget, from 0 to 1."""
        if self.steps:
            return min(self.spent_steps / self.steps, 1.0)
        return min(self.spent_s / self.seconds, 1.0)


class BudgetStage(Budget):
    """A view of one stage of the budget `parent`. The view's `fraction` rises from 0 to 1 during that stage.

    Args:
        parent: The budget of the complete training.
        start: The value of `parent.fraction` at which the stage begins.
        end: The value of `parent.fraction` at which the stage ends.
    """

    def __init__(self, parent: Budget, start: float, end: float) -> None:
        super().__init__(parent.steps, parent.seconds)
        self._parent = parent
        self._start_fraction = start
        self._end_fraction = end

    @property
    @override
    def fraction(self) -> float:
        parent_fraction = self._parent.fraction
        if parent_fraction >= self._end_fraction:
            return 1.0
        if parent_fraction <= self._start_fraction:
            return 0.0
        return (parent_fraction - self._start_fraction) / (self._end_fraction - self._start_fraction)
