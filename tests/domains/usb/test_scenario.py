import pytest

import hwctl
from tests.support.usb_rigs import make_endpoint, make_usb_rig

IN_ENDPOINT = make_endpoint("in", 0x81)


@pytest.mark.parametrize(
    ("endpoints", "tables", "message"),
    [
        ([make_endpoint("in", 0x80)], {}, r"devices\[0\].endpoints\[0\]: address is 0x80"),
        ([make_endpoint("in", 0x81, 512)], {}, 'system.speed = "full" allows 8 or 16'),
        ([IN_ENDPOINT, make_endpoint("in", 0x82)], {}, 'duplicate endpoint name "in"'),
        ([IN_ENDPOINT, make_endpoint("again", 0x81)], {}, 'duplicate address "0x81"'),
        ([IN_ENDPOINT | {"continuous": True}], {}, "with a rate_bytes_per_s"),
        ([IN_ENDPOINT | {"deadline": 1}], {}, 'did you mean "deadline_s"'),
        ([IN_ENDPOINT | {"min_share": 0.6}, make_endpoint("out", 2, min_share=0.6)], {}, "more time than the bus has"),
        ([IN_ENDPOINT], {"device": {"id": "1209"}}, "expected VID:PID"),
        (
            [IN_ENDPOINT],
            {"device": {"start": [{"endpoint": "in", "data": "00"}]}},
            r'start\[0\]: unknown OUT endpoint "in"',
        ),
        ([IN_ENDPOINT], {"device": {"stop": [{"request": 1, "data": "0"}]}}, "bytes in hexadecimal"),
        ([IN_ENDPOINT], {"device": {"stop": [{"value": 1}]}}, "either a request, or an endpoint"),
        ([IN_ENDPOINT], {"workload": {"inn": {}}}, 'unknown endpoint "inn"'),
        ([IN_ENDPOINT], {"faults": [{"unplug": "in", "at_s": 1}]}, 'unknown device "in"'),
    ],
)
def test_invalid_rig_is_rejected_with_specific_message(endpoints, tables, message):
    with pytest.raises(hwctl.InputError, match=message):
        make_usb_rig(*endpoints, **tables)
