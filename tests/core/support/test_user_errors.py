import sys

import pytest

import hwctl
from hwctl.core.support.user_errors import UserCodeGuard

GUARD = UserCodeGuard(hwctl.AgentError, "it failed", passthrough=(OSError,))


@pytest.mark.parametrize(
    ("user_code", "name"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: sys.exit(3), "SystemExit")]
)
def test_guard_names_exception_and_location(user_code, name):
    with pytest.raises(hwctl.AgentError, match=rf"^it failed: {name}: .*\(test_user_errors.py line \d+\)$"), GUARD:
        user_code()


@pytest.mark.parametrize("error_class", [OSError, KeyboardInterrupt])
def test_guard_leaves_passthrough_and_interrupt_unchanged(error_class):
    with pytest.raises(error_class), GUARD:
        raise error_class
