"""The record of a trainer's logs."""

import numpy as np

from psclient.observe.training import Curve, TrainingRecord


def test_a_curve_stays_small_and_covers_the_whole_run_evenly():
    curve = Curve()
    for second in range(20_000):
        curve.add(second, -second)
    times = [at for at, _ in curve.points]
    assert 100 < len(times) <= 300 and max(np.diff(times)) < 400
    assert (curve.points[0], curve.points[-1]) == ((0, 0), (19_999, -19_999))


def test_only_logs_that_are_one_number_are_plotted():
    record = TrainingRecord()
    record.note_logs({"a": 1, "b": np.array(2.5), "c": np.ones(3), "d": "4", "e": np.array("x")})
    assert {name: curve.points[0][1] for name, curve in record.curves.items()} == {"a": 1, "b": 2.5}
