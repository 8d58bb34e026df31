import math
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwctl
from hwctl.domains.usb.frames import FrameBudget
from hwctl.domains.usb.host.quotas import QuotaConverter


def test_paper_scenario_has_6450_states_and_unique_optimum():
    frame_budget = FrameBudget(hwctl.load_rig("usb-paper").system)
    feasible_states = [
        transaction_counts
        for transaction_counts in product(range(60), range(40), range(25))
        if math.sumprod(transaction_counts, frame_budget.transaction_bytes) <= frame_budget.schedulable_bytes
    ]
    optimal_states = [state for state in feasible_states if math.sumprod(state, (16, 32, 64)) >= 1232]
    assert len(feasible_states) == 6450
    assert optimal_states == [(1, 0, 19)]


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.permutations(range(4)), st.integers(0, 4))
def test_quotas_preserve_order_and_include_minimum_shares(weights, order, mix_length):
    frame_budget = FrameBudget(hwctl.load_rig("usb").system)
    transaction_mix = []
    for endpoint_index in order[:mix_length]:
        frame_fraction = weights[endpoint_index] / max(sum(weights), 1)
        transaction_mix.append(
            (
                frame_budget.endpoints[endpoint_index].name,
                frame_fraction * 1497 / frame_budget.transaction_bytes[endpoint_index],
            )
        )
    quotas = QuotaConverter(frame_budget).to_quotas(transaction_mix)
    bus_bytes_by_endpoint = {
        endpoint_index: packet_count * frame_budget.transaction_bytes[endpoint_index]
        for endpoint_index, packet_count in quotas.items()
    }
    assert list(quotas)[:mix_length] == order[:mix_length]
    assert sum(bus_bytes_by_endpoint.values()) <= frame_budget.schedulable_bytes
    for endpoint_index, endpoint in enumerate(frame_budget.endpoints):
        assert bus_bytes_by_endpoint[endpoint_index] >= endpoint.min_share * frame_budget.schedulable_bytes


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ([("samples", 20)], "1,540 bytes of a frame"),
        ([("sample", 1)], 'did you mean "samples"'),
        ([("samples", 1), ("samples", 1)], "twice"),
        ([("samples", math.nan)], "expected zero or more"),
        (["samples"], "is a list of"),
    ],
)
def test_invalid_mix_is_rejected(mix, message):
    converter = QuotaConverter(FrameBudget(hwctl.load_rig("usb").system))
    with pytest.raises(hwctl.ActionError, match=message):
        converter.to_quotas(mix)
