import math

import pytest

import hwctl
from hwctl.core.budget import Budget, BudgetStage


@pytest.mark.parametrize("limits", [{}, {"steps": 0}, {"steps": -1}, {"seconds": -1}, {"seconds": math.nan}])
def test_budget_without_positive_limit_is_rejected(limits):
    with pytest.raises(hwctl.InputError, match="needs positive steps or seconds"):
        Budget(**limits)


@pytest.mark.parametrize(
    ("start", "end", "expected_fraction"), [(0, 1, 0.5), (0.25, 0.75, 0.5), (0.75, 0.75, 0), (0.5, 0.5, 1), (0, 0, 1)]
)
def test_stage_fraction_at_half_of_parent_budget(start, end, expected_fraction):
    budget = Budget(steps=10)
    budget.spent_steps = 5
    assert BudgetStage(budget, start, end).fraction == expected_fraction
