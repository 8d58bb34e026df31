import pytest

import hwctl
from hwctl.core.results.downsampling import downsample_run


def test_downsample_run_preserves_totals_and_bounds_size():
    run = hwctl.run("usb", agent="fcfs", steps=5000, out="run")
    downsampled_run = downsample_run(run)
    assert downsampled_run.total.metrics.summary() == pytest.approx(run.metrics)
    assert len(downsampled_run.aggregated_steps) == 79
    assert len({record.span for record in downsampled_run.aggregated_steps[:-1]}) == 1
    assert len(downsampled_run.sampled_steps) == 2500
