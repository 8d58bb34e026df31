import math

import numpy as np
import pytest

import hwctl
from hwctl.domains.edge import Plan
from tests.support.edge_rigs import make_cluster, make_edge_rig

LINE_CLUSTER = make_cluster({"a": (10, 5), "b": (10, 5), "c": (10, 5)}, [("a", "b", 0.1), ("b", "c", 0.1)])


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan({"a": {"c": 0.1}}), "not its neighbour"),
        (Plan({"a": {"a": 0.1}}), "not its neighbour"),
        (Plan({"x": {"a": 0.1}}), "not a node's id"),
        (Plan({"a": {"b": -0.1}}), "from 0 to 1"),
        (Plan({"a": {"b": math.nan}}), "from 0 to 1"),
        (Plan({"b": {"a": 0.5, "c": 0.3}}, {"b": 0.4}), "forwards or sheds 120.0%"),
        ({"a": {"b": 0.1}}, "is a Plan"),
    ],
)
def test_invalid_plan_keeps_previous_plan_without_shedding(plan, message):
    with hwctl.open_backend(make_edge_rig(LINE_CLUSTER)) as backend:
        backend.reset()
        backend.step(Plan({"a": {"b": np.float32(0.25)}}, {"c": 0.5}))
        with pytest.raises(hwctl.ActionError, match=message):
            backend.step(plan)
        assert backend.step().action == Plan({"a": {"b": 0.25}})


def test_lost_node_is_removed_from_plan():
    plan = Plan({"b": {"a": 0.5, "c": 0.25}})
    with hwctl.open_backend(make_edge_rig(LINE_CLUSTER, {"faults": [{"node": "a", "at_s": 1}]})) as backend:
        backend.reset()
        assert backend.step(plan).observation.up == [False, True, True]
        step = backend.step(plan)
    assert step.action == Plan({"b": {"c": 0.25}})
    assert step.metrics.served[0] == 0
