import pytest

import hwctl
from hwctl.core.horizon import parse_duration


def test_parse_duration_converts_units():
    assert [parse_duration(text) for text in ("90", "250ms", "1.5m", "2 H", "1d")] == [90, 0.25, 90, 7200, 86400]


def test_parse_duration_rejects_negative_value():
    with pytest.raises(hwctl.InputError, match="such as 90s"):
        parse_duration("-1s")
