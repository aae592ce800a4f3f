"""Rates worked out by hand. tests/oracle compares each scheduler with fairseq's."""

import pytest

from tests.support.commands import curve
from tests.train.jobs import train

TRIANGULAR = "triangular --max-lr 0.024 --lr-period-updates 4 --lr-shrink 0.5"
# In thousandths, after each update. An epoch has 5.
RATES = {
    "tri_stage --warmup-steps 2 --hold-steps 1 --decay-steps 2 --init-lr-scale 0.5 "
    "--final-lr-scale 0.25": [6, 8, 8, 4, 2, 2, 2, 2],
    "tri_stage --phase-ratio 0.5,0.25,0.25 --init-lr-scale 0 --final-lr-scale 0.25": (
        [2, 4, 6, 8, 8, 8, 4, 2]
    ),
    TRIANGULAR: [16, 24, 16, 8, 10, 12, 10, 8],
    f"{TRIANGULAR} --shrink-min": [16, 24, 16, 4, 8, 12, 8, 2],
    "step --warmup-updates 1 --lr-decay-period 2 --lr-decay 0.5 --min-lr 0.0015": (
        [8, 8, 4, 4, 2, 2, 1.5, 1.5]
    ),
    "manual --epoch2lr '{2: 0.003}'": [8, 8, 8, 8, 8, 3, 3, 3],
    """manual --epoch2lr '{1: 0.001}' --update2lr '{"2-5": 0.005, "3,7": 0.002}'""": (
        [1, 5, 2, 5, 5, 5, 2, 2]
    ),
}


@pytest.mark.parametrize("flags", RATES)
def test_the_learning_rate_follows_its_schedule(data, tmp_path, flags):
    train(data, tmp_path, f"--lr 0.008 --max-update 8 --disable-validation --lr-scheduler {flags}")
    assert [1000 * rate for rate in curve(tmp_path, "lr")] == pytest.approx(RATES[flags])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tri_stage", "how long its stages are"),
        ("tri_stage --phase-ratio 0.5,0.5,0.5 --max-update 9", "add up to 1"),
        ("tri_stage --phase-ratio 0.5,0.5,0 --hold-steps 3", "and --hold-steps exclude"),
        ("tri_stage --hold-steps 3 --warmup-updates 2", "tri_stage has --warmup-steps"),
        ("triangular --max-lr 0.001", "--max-lr above --lr"),
        ("cosine --max-lr 1 --max-update 9", "give the highest learning rate as --lr"),
        ("manual", "needs --epoch2lr or --update2lr"),
        ("""manual --epoch2lr '{"one": 0.1}'""", "cannot read the entry 'one'"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(tmp_path, flags, message):
    assert message in train("data", tmp_path, f"--lr-scheduler {flags}", status=2).err
