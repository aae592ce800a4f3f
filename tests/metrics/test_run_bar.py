"""The estimate of the time that is left, on a clock that the test moves."""

import pytest

from seqtrain.metrics.run_bar import TimeLeft


@pytest.mark.parametrize(("interval", "validation"), [(250, 10), (20, 10), (50, 100), (5000, 0)])
def test_the_estimate_is_right_within_a_quarter_from_a_tenth_of_the_run(interval, validation):
    now, estimates = 0, []
    left = TimeLeft(1000, lambda: now)
    for step in range(1, 1001):
        now += 60 if step == 1 else 1  # The first step compiles.
        left.count_step()
        estimates.append((now, left.seconds()))
        if step % interval == 0:
            now += validation
            left.count_validation()
            left.count_validation()  # A second report of one validation changes nothing.
    end = now + 2 * validation
    assert estimates[0][1] is None
    for then, estimate in estimates[100:]:
        assert estimate == pytest.approx(end - then, rel=0.25, abs=1)
